#include <fmt/format.h>

#include "tools/cli/command.h"
#include "tools/deploy/libraries.h"
#include "tools/deploy/triton_folder.h"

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
    CLI::Option* triton =
        app.add_option("--triton", folder_,
                       "Also add a version to a Triton model folder; needs --inputs")
            ->type_name("REPOSITORY/NAME");
    addInputs();
    addDevice();
    const auto addNumber = [&](const char* name, std::optional<int>& number, int least,
                               const char* help) {
      app.add_option(name, number, help)
          ->check(CLI::Range(least, INT32_MAX))
          ->type_name("N")
          ->needs(triton);
    };
    addNumber("--model-version", version_, 1,
              "The version to write or replace; by default the next");
    addNumber("--instances", settings_.instances, 1, "How many requests Triton runs at once");
    addNumber("--threads", settings_.threads, 1, "Threads within one request");
    addNumber("--max-batch", settings_.maxBatch, 0,
              "Let Triton join requests up to N rows, if that is provably right");
    app.add_flag("--share-weights,!--no-share-weights", settings_.sharesWeights,
                 "One copy of the weights for all instances")
        ->needs(triton);
    app.add_flag("--packed,!--no-packed", settings_.packs,
                 "Take one tensor for each dtype, and write pack.py for clients")
        ->needs(triton);
  }

 private:
  int run() override {
    const ModelFile model = load(model_);
    Json result = environmentFor(torchScriptFile(model_), libraries());
    if (!folder_.empty()) {
      const int64_t version = version_ ? *version_ : nextVersionIn(folder_);
      refuseToReplaceInputs(folder_ / std::to_string(version) / "model.pt", {model_});
      refuseToReplaceInputs(folder_ / "config.pbtxt", {model_});
      // CLI11 sets a flag that is not given, too.
      if (app().count("--share-weights") == 0) settings_.sharesWeights.reset();
      if (app().count("--packed") == 0) settings_.packs.reset();
      if (app().count("--device") > 0) settings_.device = device();
      const Deployed deployed =
          writeTritonFolder(folder_, version, model, someRequestsFor(model.module), settings_);
      result["version"] = version;
      result["wrapper"] = deployed.adaptations;
      result["notes"] = deployed.notes;
    }
    show(result, print);
    return 0;
  }

  // Only the variables go to standard output, so that a shell can take it whole.
  static void print(const Json& result) {
    for (const Json& adaptation : result.value("wrapper", Json::array()))
      fmt::print(stderr, "recfuse: a wrapper {}\n", adaptation.get<std::string>());
    for (const Json& note : result.value("notes", Json::array()))
      fmt::print(stderr, "recfuse: {}\n", note.get<std::string>());
    if (result.value("version", 1) > 1)
      fmt::print(stderr, "recfuse: wrote version {}\n", result["version"].get<int64_t>());
    // A shell adds its own path. `env $(...)` expands nothing, and the loader passes over that
    // text.
    fmt::print("LD_LIBRARY_PATH={}:${{LD_LIBRARY_PATH:-/dev/null}}\nLD_PRELOAD={}\n",
               withInherited(result, "LD_LIBRARY_PATH"), withInherited(result, "LD_PRELOAD"));
  }

  // What needs quotes is left out, since `env $(...)` would split it.
  static std::string withInherited(const Json& result, const char* name) {
    std::string ours = asShellWord(result[name]);
    const char* inherited = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    if (inherited == nullptr || *inherited == 0 || asShellWord(inherited) != inherited) return ours;
    return ours + (ours.empty() ? "" : ":") + inherited;
  }

  std::string model_;
  fs::path folder_;
  std::optional<int> version_;
  TritonSettings settings_;
};

}  // namespace

std::unique_ptr<Command> addDeploy(CLI::App& app) {
  return std::make_unique<DeployCommand>(*app.add_subcommand(
      "deploy", "Print the libraries that a server must preload, and write a Triton model folder"));
}

}  // namespace recfuse::cli
