// The kernel of recfuse::row_program. It keeps a program for each signature that it has met.
#include <atomic>
#include <mutex>

#include "ops/core/op_family.h"
#include "ops/lowering/lower_plan.h"
#include "ops/lowering/op_table.h"
#include "ops/rows/executor.h"
#include "ops/rows/row_cache.h"

namespace recfuse::rows {
namespace {

class RowKernel final : public FusedKernel {
 public:
  explicit RowKernel(RowsPlan plan) : plan_(std::move(plan)) {}

  size_t outputCount() const override { return plan_.outputs.size(); }

  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    if (c10::get_default_dtype() != c10::kFloat) return false;
    const SourceValues values(plan_, arguments);
    Binding binding;
    const size_t seen = count_.load(std::memory_order_acquire);
    const Program* program = find(0, seen, values, binding);
    if (program == nullptr) program = add(seen, values, binding);
    if (program == nullptr || !binding.readJaggeds(*program)) return false;
    binding.makeOutputs(*program, outputs);
    if (!execute(*program, binding)) return false;
    binding.finishOutputs(*program);
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    std::vector<c10::IValue> values = SourceValues(plan_, arguments).all();
    // Each value is freed after its last reader, as the interpreter would.
    std::vector<size_t> readers;
    const auto count = [&](size_t entry) {
      readers.resize(std::max(readers.size(), entry + 1));
      ++readers[entry];
    };
    for (const OpCall& call : plan_.calls) forEachEntry(call.operands, count);
    std::ranges::for_each(plan_.outputs, count);
    const auto take = [&](size_t entry) {
      return --readers[entry] == 0 ? std::move(values[entry]) : values[entry];
    };
    for (const OpCall& call : plan_.calls) {
      try {
        const torch::jit::Operator& op = operatorOf(call);
        torch::jit::Stack stack;
        for (const c10::Argument& formal : op.schema().arguments())
          stack.push_back(
              valueOfOperand(call.operands[stack.size()], formal.type(), c10::kCPU, take));
        for (c10::IValue& result : invoke(op, std::move(stack), call.results))
          values.push_back(std::move(result));
      } catch (const c10::Error& error) {
        TORCH_CHECK(call.feature.empty(), "recfuse::row_program: feature ", call.feature, ": ",
                    error.msg());
        throw;
      }
    }
    return c10::fmap(plan_.outputs, [&](size_t output) { return values[output].toTensor(); });
  }

 private:
  struct Variant {
    Program program;
    uint64_t id;
  };
  static constexpr size_t kMaxVariants = 256;

  const Program* find(size_t first, size_t end, const SourceValues& values,
                      Binding& binding) const {
    static const std::vector<at::Tensor> kNoPacks;
    for (size_t i = first; i < end; ++i) {
      const auto& [program, id] = *variants_[i];
      if (!binding.bind(program, values)) continue;
      binding.packs = plan_.cache == 0
                          ? &kNoPacks
                          : packsFor(values.weight(plan_.cache).toTensor(), program, id, values);
      if (binding.packs != nullptr) return &program;
    }
    return nullptr;
  }

  const Program* add(size_t seen, const SourceValues& values, Binding& binding) const {
    static std::atomic<uint64_t> nextId = 0;
    const std::scoped_lock lock(mutex_);
    const size_t count = count_.load();
    if (const Program* program = find(seen, count, values, binding)) return program;
    // Requests that cannot be lowered must not each pay for the attempt.
    constexpr size_t kFreeFailures = 64;
    if (count == kMaxVariants || (failures_ > kFreeFailures && ++misses_ % kFreeFailures != 0))
      return nullptr;
    try {
      variants_[count] = std::make_unique<Variant>(lowerPlan(plan_, values.all()), nextId++);
    } catch (const std::exception&) {
      ++failures_;
      return nullptr;
    }
    const Program* program = find(count, count + 1, values, binding);
    if (program != nullptr) count_.store(count + 1, std::memory_order_release);
    failures_ += program == nullptr ? 1 : 0;
    return program;
  }

  RowsPlan plan_;
  mutable std::mutex mutex_;
  mutable std::array<std::unique_ptr<const Variant>, kMaxVariants> variants_;
  mutable std::atomic<size_t> count_ = 0;
  mutable size_t failures_ = 0;
  mutable size_t misses_ = 0;
};

}  // namespace

const OpFamily kRowProgram(
    {.name = "row_program",
     .parameters = "Tensor[] weights, Tensor[] request, Tensor[] inputs, Any others",
     .parse = parseKernel<RowKernel, RowsPlan>});

}  // namespace recfuse::rows
