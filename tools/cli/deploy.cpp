#include <fmt/format.h>

#include "tools/cli/command.h"
#include "tools/deploy/libraries.h"
#include "tools/deploy/triton.h"

namespace recfuse::cli {
namespace {

namespace fs = std::filesystem;

std::string asShellWord(const std::string& text) {
  const auto isPlain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-+./:@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(text, isPlain)) return text;
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return word + "'";
}

class DeployCommand final : public Command {
 public:
  explicit DeployCommand(CLI::App& app) : Command(app) {
    app.add_option("model", model_, "The model to serve")->required();
    app.add_option("--triton", folder_, "Also write a Triton model folder; needs --inputs")
        ->type_name("REPOSITORY/NAME");
    addInputs();
    addDevice();
  }

 private:
  int run() override {
    const ModelFile model = load(model_);
    Json result = environmentFor(torchScriptFile(model_), libraries());
    if (!folder_.empty()) result["wrapper"] = writeTritonFolder(model);
    show(result, print);
    return 0;
  }

  // Returns what the wrapper does.
  std::vector<std::string> writeTritonFolder(const ModelFile& model) const {
    const fs::path modelFile = folder_ / "1" / "model.pt";
    const fs::path configFile = folder_ / "config.pbtxt";
    refuseToReplaceInputs(modelFile, {model_});
    refuseToReplaceInputs(configFile, {model_});
    const TritonModel fitted = fitForTriton(model.module, someRequestsFor(model.module), device());
    const std::string config = tritonConfig(fitted, device());
    std::error_code error;
    fs::create_directories(modelFile.parent_path(), error);
    if (error)
      throw Error(fmt::format("{}: cannot be made: {}.", folder_.string(), error.message()));
    // The small file is written once the large one is known to be good.
    saveModel({fitted.module, model.extraFiles}, modelFile, [&](const fs::path& draft) {
      loadModel(draft);
      saveText(config, configFile);
    });
    return fitted.adaptations;
  }

  // Only the variables go to standard output, so that a shell can take it whole.
  static void print(const Json& result) {
    for (const Json& adaptation : result.value("wrapper", Json::array()))
      fmt::print(stderr, "recfuse: a wrapper {}\n", adaptation.get<std::string>());
    for (const char* name : {"LD_LIBRARY_PATH", "LD_PRELOAD"})
      fmt::print("{}={}\n", name, asShellWord(result[name]));
  }

  std::string model_;
  fs::path folder_;
};

}  // namespace

std::unique_ptr<Command> addDeploy(CLI::App& app) {
  return std::make_unique<DeployCommand>(*app.add_subcommand(
      "deploy", "Print the libraries that a server must preload, and write a Triton model folder"));
}

}  // namespace recfuse::cli
