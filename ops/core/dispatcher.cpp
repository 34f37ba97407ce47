#include "ops/core/dispatcher.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>

#include "ops/cpu/simd.h"
#include "ops/regroup/regroup.h"

namespace recfuse {
namespace {

constexpr size_t kCachedPlans = 1024;

bool anyNeedsGradient(const c10::IValue& value) {
  if (value.isTensor()) return needsGradient(value.toTensor());
  return value.isTensorList() && std::ranges::any_of(value.toListRef(), anyNeedsGradient);
}

enum class Backend : uint8_t { Device, Meta, Autograd };

class BoxedOp final : public c10::OperatorKernel {
 public:
  BoxedOp(const OpFamily& family, Backend backend) : family_(family), backend_(backend) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const auto values = torch::jit::last(*stack, count);
    if (backend_ == Backend::Autograd && std::ranges::none_of(values, anyNeedsGradient)) {
      const at::AutoDispatchBelowADInplaceOrView below;
      return op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    std::vector<at::Tensor> results = run(values[0].toStringRef(), argumentsOn(*stack, count - 1));
    torch::jit::drop(*stack, count);
    stack->emplace_back(std::move(results));
  }

 private:
  std::vector<at::Tensor> run(const std::string& plan, const Arguments& arguments) const {
    if (backend_ == Backend::Autograd && &family_ == &kRegroup) {
      if (auto results = regroupWithGradient(plan, TensorSpan(arguments[0]))) return *results;
    }
    const auto kernel = cachedKernel(family_, plan);
    if (backend_ == Backend::Device) return runToList(*kernel, arguments);
    return backend_ == Backend::Meta ? kernel->runMeta(arguments) : kernel->runReference(arguments);
  }

  const OpFamily& family_;
  Backend backend_;
};

using Keys = std::vector<std::vector<std::string>>;
using Widths = std::vector<std::vector<int64_t>>;

std::string regroupPlan(const Keys& keys, const Widths& widths, const Keys& groups,
                        std::optional<c10::ScalarType> dtype) {
  ColumnPlan plan = planForKeys(keys, widths, groups);
  for (ColumnSource& source : plan.sources) source.cast = dtype;
  return encodePlan(plan);
}

// Appends nested lists of strings and integers so that different lists give different bytes.
void appendContent(std::string& bytes, const c10::IValue& value) {
  const auto appendInteger = [&](int64_t number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof(number));
  };
  if (value.isInt()) return appendInteger(value.toInt());
  if (value.isString()) {
    appendInteger(std::ssize(value.toStringRef()));
    bytes += value.toStringRef();
    return;
  }
  appendInteger(std::ssize(value.toListRef()));
  for (const c10::IValue& item : value.toListRef()) appendContent(bytes, item);
}

// As fbgemm::regroup_keyed_tensor, for keys that are known only at run time.
void regroupByKeys(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  static ContentCache<RegroupKernel> kernels(kCachedPlans);
  const auto values = torch::jit::last(*stack, 4);
  std::string content;
  for (const c10::IValue& value : values.slice(1)) appendContent(content, value);
  const auto kernel = kernels.get(content, [&] {
    ColumnPlan plan =
        planForKeys(values[1].to<Keys>(), values[2].to<Widths>(), values[3].to<Keys>());
    plan.fbgemmRules = true;
    for (ColumnSource& source : plan.sources) source.exactWidth = false;
    return std::make_shared<RegroupKernel>(std::move(plan));
  });
  const c10::IValue noRepeats;
  Arguments arguments;
  arguments.add(values[0]);
  arguments.add(noRepeats);
  std::vector<at::Tensor> results = runToList(*kernel, arguments);
  torch::jit::drop(*stack, 4);
  stack->emplace_back(std::move(results));
}

}  // namespace

std::shared_ptr<const FusedKernel> cachedKernel(const OpFamily& family, std::string_view plan) {
  static const auto caches = [] {
    std::unordered_map<const OpFamily*, std::unique_ptr<ContentCache<FusedKernel>>> all;
    for (const OpFamily* each : opFamilies()) {
      all[each] = std::make_unique<ContentCache<FusedKernel>>(kCachedPlans);
    }
    return all;
  }();
  return caches.at(&family)->get(plan, [&] { return family.parse(plan); });
}

Arguments argumentsOn(const torch::jit::Stack& stack, size_t count) {
  Arguments arguments;
  for (const c10::IValue& value : torch::jit::last(stack, count)) arguments.add(value);
  return arguments;
}

std::vector<at::Tensor> runToList(const FusedKernel& kernel, const Arguments& arguments) {
  c10::SmallVector<c10::IValue, 4> slots(kernel.outputCount());
  Outputs outputs(slots.data());
  kernel.run(arguments, outputs);
  std::vector<at::Tensor> results;
  results.reserve(slots.size());
  for (c10::IValue& slot : slots) results.push_back(std::move(slot).toTensor());
  return results;
}

TORCH_LIBRARY(recfuse, library) {
  using c10::DispatchKey;
  for (const OpFamily* family : opFamilies()) {
    const std::string schema =
        std::string(family->name) + "(str plan, " + family->parameters + ") -> Tensor[]";
    library.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::PURE_FUNCTION),
                {at::Tag::pt2_compliant_tag});
    for (const auto& [key, backend] : {std::pair{DispatchKey::CPU, Backend::Device},
                                       {DispatchKey::CUDA, Backend::Device},
                                       {DispatchKey::Meta, Backend::Meta},
                                       {DispatchKey::Autograd, Backend::Autograd}}) {
      auto kernel =
          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedOp>(*family, backend));
      library.impl(family->name, torch::dispatch(key, std::move(kernel)));
    }
  }
  library.def(torch::schema("regroup_by_keys(Tensor[] inputs, str[][] keys, int[][] widths, "
                            "str[][] groups) -> Tensor[]",
                            c10::AliasAnalysisKind::PURE_FUNCTION),
              torch::CppFunction::makeFromBoxedFunction<regroupByKeys>());
  library.def(
      "regroup_plan(str[][] keys, int[][] widths, str[][] groups, ScalarType? dtype=None) -> str",
      regroupPlan);
  library.def("simd() -> str", [] { return std::string(cpu::simd().name); });
}

}  // namespace recfuse
