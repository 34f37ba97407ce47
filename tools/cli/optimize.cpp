#include <fmt/format.h>

#include "passes/module/state_copier.h"
#include "tools/cli/command.h"
#include "tools/cli/summary.h"
#include "tools/inspect/verify.h"

namespace recfuse::cli {
namespace {

struct Mismatch : std::exception {};

// Empty if this processor multiplies in float32 instead.
std::string kernelFor(Precision precision) {
  torch::jit::Stack stack{nameOf(precision)};
  c10::Dispatcher::singleton().findSchemaOrThrow("recfuse::product_kernel", "").callBoxed(stack);
  return stack[0].toStringRef();
}

class OptimizeCommand final : public Command {
 public:
  explicit OptimizeCommand(CLI::App& app) : Command(app) {
    app.add_option("model", model_, "A TorchScript or .pt2 file")->required();
    app.add_option("-o,--output", output_, "Where to write; may be a TorchScript input")
        ->required();
    app.add_option("--seconds", seconds_, "How long to time the result; 0 for not at all")
        ->capture_default_str()
        ->check(CLI::Range(0.0, 86400.0));
    addInputs();
    addDevice();
    addRewriteOptions();
  }

 private:
  int run() override {
    refuseToReplaceInputs(output_, {isExportedProgram(model_) ? model_ : ""});
    const ModelFile original = load(model_, device());
    const ModelFile onCpu = device().is_cpu() ? original : load(model_);
    const OptimizeOptions options = rewriteOptions(onCpu.module);
    const Optimized rewritten = optimize(onCpu.module, options);
    Json result = toJson(rewritten.report);
    if (toleranceOf(rewritten.module)) result["kernel"] = kernelFor(options.precision);

    const auto check = [&](const std::filesystem::path& draft) {
      showProgress("reloading");
      const ModelFile reloaded = loadModel(draft, device());
      if (options.samples.empty()) return;
      showProgress("verifying");
      // The first run moves the original's state on, so a later one needs the file again.
      bool isFresh = true;
      const auto first = [&] {
        return inEvalMode(std::exchange(isFresh, false)
                              ? original.module
                              : loadModel(torchScriptFile(model_), device()).module);
      };
      try {
        result["verify"] = compareModels(
            first, [&] { return inEvalMode(reloaded.module); },
            [&](const jit::Module&) { return options.samples; }, device(), options.exact);
      } catch (const NeedsGpu& reason) {
        result["verify"] = {{"skipped", reason.what()}};
      }
      if (!result["verify"].value("ok", true)) throw Mismatch();
    };
    showProgress("saving");
    try {
      saveModel({rewritten.module, original.extraFiles}, output_, check);
      result["output"] = output_;
    } catch (const Mismatch&) {
      result["output"] = nullptr;
    }
    if (seconds_ > 0 && result.contains("verify") && result["verify"].value("ok", false)) {
      showProgress("timing");
      const auto gainOver = [&](const jit::Module& other) {
        return measureGain(other, rewritten.module, options.samples,
                           {.device = device(), .seconds = seconds_, .withRemarks = false});
      };
      result["profile"] = gainOver(onCpu.module);
      if (toleranceOf(rewritten.module)) {
        OptimizeOptions plain = options;
        plain.precision = Precision::Float32;
        plain.tolerance.reset();
        result["over_float32"] = gainOver(optimize(onCpu.module, plain).module);
      }
    }
    show(result, print);
    return result["output"].is_null() ? kMismatch : 0;
  }

  static void print(const Json& result) {
    printNodeCounts(result);
    fmt::print("\n");
    printRemarks(result, 0);
    printLayers(result);
    fmt::print("\n");
    result.contains("verify") ? printVerdict(result["verify"])
                              : fmt::print("not verified: pass --inputs for that\n");
    if (result["output"].is_null()) {
      fmt::print("nothing was written. --skip can tell which pass is at fault.\n");
    } else {
      fmt::print("wrote {}\n", result["output"].get<std::string>());
      printSummary(result);
    }
  }

  std::string model_;
  std::string output_;
  double seconds_ = 0.5;
};

}  // namespace

std::unique_ptr<Command> addOptimize(CLI::App& app) {
  return std::make_unique<OptimizeCommand>(*app.add_subcommand(
      "optimize", "Rewrite a model, and with --inputs verify and time the result"));
}

}  // namespace recfuse::cli
