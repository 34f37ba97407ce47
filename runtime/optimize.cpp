// A rewrite, and then the choice of each layer's precision, by running the samples.
#include "passes/optimize.h"

#include <fmt/format.h>

#include <unordered_set>

#include "ops/rows/cpu/precision_trial.h"
#include "passes/analysis/module_state.h"
#include "passes/module/state_copier.h"
#include "passes/rewrite_module.h"
#include "runtime/blank_requests.h"
#include "runtime/compare/changes.h"

namespace recfuse {
namespace {

using LayerSet = std::set<size_t>;

void checkOptions(const OptimizeOptions& options) {
  const bool rounds = options.precision != Precision::Float32;
  if (options.tolerance && !(*options.tolerance >= 0 && std::isfinite(*options.tolerance)))
    throw Error(fmt::format("the tolerance is {}. It must be a finite number, and not negative.",
                            *options.tolerance));
  if (options.tolerance && !rounds)
    throw Error(
        "a tolerance needs a precision. Give int8 or bfloat16, or leave the tolerance out.");
  if (rounds && (options.exact || options.stockOps)) {
    throw Error(fmt::format("{} cannot multiply in {}. Leave one of the two options out.",
                            options.exact ? "an exact rewrite" : "a rewrite with stock ops",
                            nameOf(options.precision)));
  }
}

// Why rounding the layer saves no time on these inputs. Null if it does.
const char* whyNoGain(const rows::InputCounts& counts) {
  if (counts.outliers * 16 > counts.all)
    return "too many of its inputs are far larger than the others";
  return counts.nonzero * 8 < counts.all ? "skipping its zeros is faster" : nullptr;
}

// Runs the samples through a rewrite, with some of its layers rounded.
class Trials {
 public:
  Trials(const jit::Module& original, const jit::Module& rewritten, const OptimizeOptions& options)
      : rewritten_(rewritten), samples_(options.samples) {
    noteShared(original._ivalue());
    references_ = run({.generalPath = true});
  }

  Judgement judge(const LayerSet& layers, Tolerance& tolerance) {
    trial_.emplace(layers);
    return judgeChanges(pairUp(references_, run({})), tolerance);
  }
  // In the last trial.
  rows::InputCounts countsOf(size_t layer) const { return *trial_.value().countsOf(layer); }

 private:
  static const void* identityOf(const IValue& value) {
    if (!value.isTensor()) return value.internalToPointer();
    return value.toTensor().has_storage() ? value.toTensor().storage().unsafeGetStorageImpl()
                                          : nullptr;
  }
  // A rewrite shares with its original just what no method writes to.
  void noteShared(const IValue& value) {
    if (value.isTensor() || value.isObject()) shared_.insert(identityOf(value));
    forEachChild(value, [&](const IValue& child) { noteShared(child); });
  }
  // Each copy starts from the first state, and packs its weights anew.
  std::vector<Outcome> run(const RunOptions& options) const {
    const auto copy = [&] {
      return StateCopier([&](const IValue& value) { return shared_.contains(identityOf(value)); })
          .copy(rewritten_._ivalue())
          .toModule();
    };
    return Runner(copy, [&](const jit::Module&) { return samples_; }, c10::kCPU).run(options);
  }

  const jit::Module& rewritten_;
  const std::vector<Request>& samples_;
  std::unordered_set<const void*> shared_;
  std::vector<Outcome> references_;
  std::optional<rows::PrecisionTrial> trial_;
};

// Adds to `kept` the layers that must stay in float32. Empty if the rewrite breaks the tolerance
// even when all do.
std::optional<Changes> chooseLayers(Trials& trials, const std::vector<Layer>& layers,
                                    Tolerance& tolerance, std::map<size_t, std::string>& kept) {
  LayerSet wanted;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers[i].precision != Precision::Float32) wanted.insert(i);
  }
  Judgement best = trials.judge(wanted, tolerance);
  for (const size_t layer : wanted) {
    if (const char* reason = whyNoGain(trials.countsOf(layer))) kept[layer] = reason;
  }
  if (std::erase_if(wanted, [&](size_t layer) { return kept.contains(layer); }) > 0)
    best = trials.judge(wanted, tolerance);
  if (best.differences.empty()) return best.changes;
  best = trials.judge({}, tolerance);
  if (!best.differences.empty()) return std::nullopt;

  // First those that do the least harm for the work that they save.
  std::multimap<double, size_t> order;
  const auto keep = [&](size_t layer, const Judgement& judged) {
    kept[layer] = "with it, " + judged.differences[0];
  };
  for (const size_t layer : wanted) {
    const Judgement alone = trials.judge({layer}, tolerance);
    const auto work = static_cast<double>(trials.countsOf(layer).all * layers[layer].outputs + 1);
    alone.differences.empty() ? void(order.emplace(alone.strain / work, layer))
                              : keep(layer, alone);
  }
  LayerSet chosen;
  for (const auto& [harm, layer] : order) {
    chosen.insert(layer);
    const Judgement judged = trials.judge(chosen, tolerance);
    if (judged.differences.empty()) {
      best = judged;
    } else {
      keep(layer, judged);
      chosen.erase(layer);
    }
  }
  return best.changes;
}

void remarkOnPrecision(Report& report, Precision precision, const Changes& changes) {
  const auto add = [&](bool applied, std::string message) {
    report.remarks.push_back({"precision", applied, std::move(message)});
  };
  const auto rounded = std::ranges::count(report.layers, precision, &Layer::precision);
  add(rounded > 0, fmt::format("{} of {} layers multiply in {}", rounded, report.layers.size(),
                               nameOf(precision)));
  report.changes = changes;
  if (report.layers.empty()) return;
  if (changes.rows == 0) {
    add(false, "no sample runs, so nothing has checked the accuracy");
  } else if (changes.rows < Changes::kFewRows) {
    add(false,
        fmt::format("the samples have {} rows, too few to judge the accuracy. Give at least {}",
                    changes.rows, Changes::kFewRows));
  }
}

Optimized rewriteAndRound(const jit::Module& module, const OptimizeOptions& options) {
  Rounding rounding{options.precision};
  Optimized result = rewriteModule(module, options, rounding);
  if (options.precision == Precision::Float32) return result;
  if (result.report.layers.empty()) {
    remarkOnPrecision(result.report, options.precision, {});
    return result;
  }
  if (options.onStep) options.onStep("trying the precision on the samples");
  Tolerance tolerance{options.precision, options.tolerance};
  std::optional<Changes> changes;
  {
    Trials trials(module, result.module, options);
    changes = chooseLayers(trials, result.report.layers, tolerance, rounding.kept);
  }
  if (!changes) {
    result = rewriteModule(module, options, {});
    result.report.changes.emplace();
    result.report.remarks.push_back(
        {"precision", false,
         "no layer is rounded: even in float32, the row programs would break the tolerance"});
    return result;
  }
  if (!rounding.kept.empty()) result = rewriteModule(module, options, rounding);
  setTolerance(result.module, tolerance);
  remarkOnPrecision(result.report, options.precision, *changes);
  return result;
}

}  // namespace

Precision parsePrecision(std::string_view name) {
  for (const Precision precision : {Precision::Float32, Precision::Bfloat16, Precision::Int8}) {
    if (name == nameOf(precision)) return precision;
  }
  throw Error(fmt::format(
      "there is no precision '{}'. The precisions are: float32, bfloat16, int8.", name));
}

Optimized optimize(const jit::Module& module, const OptimizeOptions& options) {
  checkOptions(options);
  Optimized result = rewriteAndRound(module, options);
  if (result.module._ivalue() != module._ivalue()) saveBlanks(result.module, options.samples);
  return result;
}

}  // namespace recfuse
