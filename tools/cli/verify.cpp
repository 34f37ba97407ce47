#include "tools/inspect/verify.h"

#include "tools/cli/command.h"

namespace recfuse::cli {
namespace {

class VerifyCommand final : public Command {
 public:
  explicit VerifyCommand(CLI::App& app) : Command(app) {
    app.add_option("first", first_, "A TorchScript file")->required();
    app.add_option("second", second_, "The one to compare it with")->required();
    app.add_flag("--exact", exact_, "Allow no rounding difference");
    addInputs(true);
    addDevice();
  }

 private:
  int run() override {
    const ModelFile first = load(first_, device());
    const ModelFile second = load(second_, device());
    // Loading for the second too says so if they do not fit it.
    requestsFor(second.module);
    showProgress("verifying");
    const std::vector<Request> requests = requestsFor(first.module);
    const Json verdict = compareOutcomes(runAll(first.module, requests, device()),
                                         runAll(second.module, requests, device()), exact_);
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
