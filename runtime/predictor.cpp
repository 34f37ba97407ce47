#include "runtime/predictor.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/passes/freeze_module.h>

#include <chrono>

#include "ops/core/tally.h"
#include "ops/weights/staged_weights.h"
#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "runtime/blank_requests.h"
#include "runtime/compare/tolerance.h"
#include "runtime/engines.h"
#include "runtime/fast_path.h"
#include "runtime/model_file.h"
#include "runtime/requests.h"
#include "runtime/update_lock.h"
#include "runtime/updates/weight_writes.h"

namespace recfuse {
namespace {

// Static Runtime plans its memory on the first call, and scored items get their codes on the third.
constexpr int kWarmUpCalls = 3;

jit::Module frozen(const jit::Module& module) {
  return module.hasattr("training") ? jit::freeze_module(inEvalMode(module)) : module;
}

}  // namespace

struct Predictor::Parts {
  // Returns a request that reached the fast path, with the module before it. Empty if none did.
  jit::Stack warmUp(const Request& blank, c10::Device device) const {
    // Zeros are in every table, but may be no valid length.
    for (const int filler : {0, 1}) {
      jit::Stack inputs = filledIn(blank, filler, device);
      inputs.insert(inputs.begin(), module._ivalue());
      if (warmUp(inputs)) return inputs;
    }
    return {};
  }

  bool warmUp(const jit::Stack& inputs) const {
    for (int call = 0; call < kWarmUpCalls; ++call) {
      if (!engines->warmUp(inputs)) return false;
    }
    return true;
  }

  const std::vector<Table>& tables() {
    if (!foundTables) foundTables = findTables(module);
    return *foundTables;
  }

  // Returns for how long it held requests back.
  std::chrono::duration<double> write(const std::vector<WeightUpdate>& updates) {
    StagedWeights staged(module);
    const std::vector<WeightWrite> writes =
        prepareWrites(module, updates, [&]() -> const auto& { return tables(); });
    for (const WeightWrite& each : writes) {
      if (const at::Tensor copy = staged.copyOf(each.target); copy.defined()) each.writeTo(copy);
    }
    staged.compute();
    const auto alone = lock.forUpdate();
    const auto start = std::chrono::steady_clock::now();
    for (const WeightWrite& each : writes) each.apply();
    staged.adopt();
    return std::chrono::steady_clock::now() - start;
  }

  Tally tally;
  jit::Module module;
  Report report;
  const c10::FunctionSchema* schema = nullptr;
  std::unique_ptr<Engines> engines;
  // A small request that runs after each update.
  jit::Stack warming;
  UpdateLock lock;
  std::mutex updating;
  std::optional<std::vector<Table>> foundTables;
};

Predictor::Predictor(const std::filesystem::path& path, const PredictorOptions& options)
    : Predictor(loadModel(path).module, options) {}

Predictor::Predictor(const jit::Module& module, const PredictorOptions& options)
    : parts_(std::make_unique<Parts>()) {
  if (!module.find_method("forward"))
    throw Error("the model has no forward method. Export a module that has one.");
  const PlainModes modes;
  Parts& parts = *parts_;
  parts.module = module;
  if (options.rewrite && !isRewritten(module)) {
    Optimized result = optimize(module, {.samples = options.samples,
                                         .precision = options.precision,
                                         .tolerance = options.tolerance});
    parts.module = result.module;
    parts.report = std::move(result.report);
  } else if (const Tolerance own = toleranceOf(module).value_or(Tolerance());
             (options.precision != Precision::Float32 && options.precision != own.precision) ||
             (options.tolerance && options.tolerance != own.given)) {
    throw Error(
        "a precision or a tolerance takes a rewrite of the original model. Give that, or leave "
        "them out.");
  }
  parts.module = movedTo(parts.module, options.device);
  std::optional<std::string> refusal;
  try {
    if (!isRewritten(parts.module)) parts.module = frozen(parts.module);
  } catch (const std::exception& failure) {
    refusal = "torch cannot freeze the model: " + briefMessage(failure);
  }
  if (!options.device.is_cpu()) refusal = "Static Runtime plans CPU memory only";
  parts.schema = &parts.module.get_method("forward").function().getSchema();
  parts.engines = std::make_unique<Engines>(parts.module, options.engine, refusal);
  const StagedWeights computed(parts.module);
  warmUp(options);
}

void Predictor::warmUp(const PredictorOptions& options) {
  Parts& parts = *parts_;
  std::vector<Request> blanks = savedBlanks(parts.module);
  const WarmUpKind kind =
      blanks.empty() && options.samples.empty() ? WarmUpKind::None : warmUpKindOf(parts.module);
  if (kind == WarmUpKind::None) return;
  for (const Request& sample : options.samples) {
    try {
      if (auto blank = blankOf(fitRequest(sample, parts.module)))
        blanks.push_back(std::move(*blank));
    } catch (const Error&) {
      continue;  // a request like it will say why
    }
  }
  at::Generator generator = at::globalContext().defaultGenerator(options.device);
  const auto restore = c10::make_scope_exit([&, state = generator.get_state()] {
    if (kind == WarmUpKind::DrawsRandom) generator.set_state(state);
  });
  const c10::InferenceMode inference;
  for (const Request& blank : blanks) {
    jit::Stack served = parts.warmUp(blank, options.device);
    if (parts.warming.empty() && kind == WarmUpKind::Harmless) parts.warming = std::move(served);
  }
  if (!parts.warming.empty()) parts.warmUp(parts.warming);
}

Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

c10::IValue Predictor::operator()(Request request) const {
  const c10::InferenceMode inference;
  const TallyScope counted(&parts_->tally);
  parts_->tally.addRequest();
  try {
    request.insert(request.begin(), parts_->module._ivalue());
    parts_->schema->checkAndNormalizeInputs<c10::Type>(request);
    const auto oneVersion = parts_->lock.forRequest();
    return parts_->engines->run(std::move(request));
  } catch (const std::exception& error) {
    parts_->tally.add(&Counters::errors, withoutNumbers(briefMessage(error)));
    throw;
  }
}

void Predictor::update(const std::vector<WeightUpdate>& updates) {
  Parts& parts = *parts_;
  const c10::InferenceMode inference;
  const std::scoped_lock oneAtATime(parts.updating);
  parts.tally.addUpdate(parts.write(updates).count());
  if (!parts.warming.empty()) parts.warmUp(parts.warming);
}

std::vector<TableInfo> Predictor::tables() const {
  const std::scoped_lock oneAtATime(parts_->updating);
  return {parts_->tables().begin(), parts_->tables().end()};
}

Counters Predictor::counters() const { return parts_->tally.read(); }

Counters countersOf(const jit::Module& module) {
  if (const auto counters = countersOfWeights(module)) return *counters;
  throw Error(
      "only a model that was rewritten with recfuse's ops counts, and no frozen copy of one. Use a "
      "Predictor.");
}

Engine Predictor::engine() const {
  return parts_->engines->isStatic() ? Engine::StaticRuntime : Engine::Interpreter;
}
const std::string& Predictor::engineNote() const { return parts_->engines->note(); }
const jit::Module& Predictor::module() const { return parts_->module; }
const Report& Predictor::report() const { return parts_->report; }

}  // namespace recfuse
