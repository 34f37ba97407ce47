// The kernel of recfuse::row_program.
#include <ATen/ops/empty.h>

#include "ops/core/model_cache.h"
#include "ops/core/op_family.h"
#include "ops/rows/cpu/executor.h"
#include "ops/rows/cpu/step_timer.h"
#include "ops/rows/fallbacks.h"
#include "ops/rows/import/op_table.h"
#include "ops/rows/ir/evaluate.h"
#include "ops/rows/program_cache.h"
#include "ops/rows/results.h"

namespace recfuse::rows {
namespace {

// To tell a fault of the importer or of a pass from one of the steps.
bool evaluatesInAten() {
  static const bool evaluates = [] {
    const char* asked = std::getenv("RECFUSE_ROWS");  // NOLINT(concurrency-mt-unsafe)
    const std::string_view way = asked != nullptr ? asked : "";
    TORCH_CHECK(way.empty() || way == "evaluate", "recfuse: RECFUSE_ROWS=", way,
                " is unknown. It may only be evaluate.");
    return !way.empty();
  }();
  return evaluates;
}

class RowKernel final : public FusedKernel {
 public:
  explicit RowKernel(RowsPlan plan) : shared_(std::make_shared<RowsPlan>(std::move(plan))) {
    for (const Source& source : plan_.sources) integers_.emplace_back(source.integers);
  }

  size_t outputCount() const override { return plan_.outputs.size(); }

  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    const auto leave = [&](std::string_view reason) {
      countInProcess(reason);
      return outputs.leaveToTorch(reason);
    };
    if (c10::get_default_dtype() != c10::kFloat) return leave("the default dtype is not float32");
    ProgramCache* cache = cacheIn(arguments[0].toListRef());
    if (cache == nullptr) return leave("it has no cache for its weights");
    const auto values = sourcesIn(arguments);
    Binding binding;
    const auto [ready, whyNot] = cache->get(values, binding);
    if (ready == nullptr) return leave(whyNot);
    const Program& program = *ready->program;
    if (const Obstacle obstacle = binding.prepare(program.signature)) return leave(obstacle);
    const ResultTensors results(program, binding, outputs);
    if (evaluatesInAten()) {
      try {
        for (size_t i = 0; const at::Tensor& result : evaluate(program, binding, values))
          results.byAxes(i++).copy_(result);
        return true;
      } catch (const Declined& reason) {
        return leave(reason.what());
      }
    }
    StepTimer* timer = StepTimer::current();
    StepTimes* times = timer != nullptr ? &timer->timesFor({ready, &ready->schedule}) : nullptr;
    if (const Obstacle obstacle =
            execute({program, ready->schedule, binding, ready->packData, results.places(),
                     cache->itemCodes(), plan_.approximates, times}))
      return leave(obstacle);
    results.finish();
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    const auto make = [](const OpCall& call, const std::function<c10::IValue(size_t)>& entry) {
      try {
        const torch::jit::Operator& op = operatorOf(call);
        torch::jit::Stack stack;
        for (const c10::Argument& formal : op.schema().arguments())
          stack.push_back(
              valueOfOperand(call.operands[stack.size()], formal.type(), c10::kCPU, entry));
        return invoke(op, std::move(stack), call.results);
      } catch (const c10::Error& error) {
        TORCH_CHECK(call.feature.empty(), "recfuse::row_program: feature ", call.feature, ": ",
                    error.msg());
        throw;
      }
    };
    auto values = c10::fmap(sourcesIn(arguments), [](const c10::IValue* value) { return *value; });
    return c10::fmap(plan_.follow(std::move(values), make),
                     [](const c10::IValue& result) { return result.toTensor(); });
  }

 private:
  c10::SmallVector<const c10::IValue*, 64> sourcesIn(const Arguments& arguments) const {
    using Items = c10::ArrayRef<c10::IValue>;
    const Items weights = arguments[0].toListRef();
    const Items others =
        arguments[3].isTuple() ? arguments[3].toTupleRef().elements().asArrayRef() : Items();
    // By Source::Kind.
    const std::array lists{weights, weights, arguments[1].toListRef(), arguments[2].toListRef(),
                           others,  others,  Items(integers_),         weights};
    c10::SmallVector<const c10::IValue*, 64> values;
    values.resize_for_overwrite(plan_.sources.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const Source& source = plan_.sources[i];
      const bool isOwn = source.kind == Source::Kind::Integers;
      const Items items = lists[static_cast<size_t>(source.kind)];
      TORCH_CHECK(isOwn || source.index < items.size(),
                  "recfuse::row_program: too few arguments for the plan");
      values[i] = &items[isOwn ? i : source.index];
    }
    return values;
  }

  // A model's first weight holds a cache too, for the programs that pack nothing. A caller that is
  // no model has none.
  ProgramCache* cacheIn(c10::ArrayRef<c10::IValue> weights) const {
    ModelCache* cache =
        plan_.cache < weights.size() ? ModelCache::of(weights[plan_.cache].toTensor()) : nullptr;
    return cache != nullptr   ? &cache->partFor<ProgramCache>(id_, shared_)
           : plan_.cache == 0 ? &own_
                              : nullptr;
  }

  static inline std::atomic<uint64_t> nextId = 0;

  std::shared_ptr<const RowsPlan> shared_;
  const RowsPlan& plan_ = *shared_;
  std::vector<c10::IValue> integers_;
  uint64_t id_ = nextId++;
  mutable ProgramCache own_{shared_};
};

// This call is one of the model's weight steps, so an update of those weights replaces the cache.
at::Tensor makeRowCache(at::TensorList weights) {
  TORCH_CHECK(!weights.empty(), "recfuse::row_cache: there are no weights");
  return weights[0].is_cpu() ? ModelCache::makeTensor(c10::kByte)
                             : at::empty({0}, at::dtype(c10::kByte).device(weights[0].device()));
}

}  // namespace

const OpFamily kRowProgram(
    {.name = "row_program",
     .parameters = "Tensor[] weights, Tensor[] request, Tensor[] inputs, Any others",
     .parse = parseKernel<RowKernel, RowsPlan>});

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  library.def("row_cache(Tensor[] weights) -> Tensor", makeRowCache);
}

// For the test that runs each of them.
TORCH_LIBRARY_FRAGMENT(recfuse_tools, library) { library.def("row_ops", opsInTable); }

}  // namespace recfuse::rows
