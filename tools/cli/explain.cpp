#include <fmt/format.h>

#include "tools/cli/command.h"

namespace recfuse::cli {
namespace {

class ExplainCommand final : public Command {
 public:
  explicit ExplainCommand(CLI::App& app) : Command(app) {
    app.add_option("model", model_, "A TorchScript or .pt2 file")->required();
    app.add_flag("--steps", steps_,
                 "Also print the calls, the IR and the steps of each row program");
    addInputs();
    addRewriteOptions();
  }

 private:
  int run() override {
    const ModelFile model = load(model_);
    const Report report = optimize(model.module, rewriteOptions(model.module)).report;
    Json result = toJson(report);
    if (steps_) result["programs"] = report.programs;
    show(result, print);
    return 0;
  }

  static void print(const Json& report) {
    constexpr size_t kPlaces = 3;
    constexpr size_t kGuardLines = 12;
    printRemarks(report, kPlaces);
    printLayers(report);
    const Json& guard = report["guard"];
    if (!guard.empty()) fmt::print("\nA request takes the fast path if\n");
    for (size_t i = 0; i < std::min(guard.size(), kGuardLines); ++i)
      fmt::print("  {:.150}\n", guard[i].get<std::string>());
    if (guard.size() > kGuardLines)
      fmt::print("  and {} more (see --json)\n", guard.size() - kGuardLines);
    fmt::print("\n");
    printNodeCounts(report);
    for (size_t number = 0; const Json& program : report.value("programs", Json::array()))
      fmt::print("\n== row program {}\n{}", number++, program.get<std::string>());
  }

  std::string model_;
  bool steps_ = false;
};

}  // namespace

std::unique_ptr<Command> addExplain(CLI::App& app) {
  return std::make_unique<ExplainCommand>(*app.add_subcommand(
      "explain", "Show what optimize would fuse (+) and leave alone (-), and why"));
}

}  // namespace recfuse::cli
