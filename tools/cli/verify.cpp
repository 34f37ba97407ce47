#include "tools/inspect/verify.h"

#include "tools/cli/command.h"

namespace recfuse::cli {
namespace {

class VerifyCommand final : public Command {
 public:
  explicit VerifyCommand(CLI::App& app) : Command(app) {
    app.add_option("first", first_, "A TorchScript or .pt2 file")->required();
    app.add_option("second", second_, "The one to compare it with")->required();
    app.add_flag("--exact", exact_, "Allow no rounding difference");
    addInputs();
    addDevice();
  }

 private:
  int run() override {
    const auto loader = [&](const std::string& path) {
      return [&] {
        const ModelFile model = load(path, device());
        showProgress("verifying");
        return model.module;
      };
    };
    const Json verdict = compareModels(
        loader(first_), loader(second_),
        [&](const torch::jit::Module& module) { return someRequestsFor(module); }, device(),
        exact_);
    show(verdict, printVerdict);
    return verdict["ok"] == true ? 0 : kMismatch;
  }

  std::string first_;
  std::string second_;
  bool exact_ = false;
};

}  // namespace

std::unique_ptr<Command> addVerify(CLI::App& app) {
  return std::make_unique<VerifyCommand>(
      *app.add_subcommand("verify", "Compare the answers of two models"));
}

}  // namespace recfuse::cli
