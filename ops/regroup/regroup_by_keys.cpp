// Regrouping by the names of features, for callers who have no plan yet.
#include <torch/library.h>

#include "ops/regroup/regroup.h"

namespace recfuse {
namespace {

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
  // Never destroyed, like the kernels of an OpFamily.
  static auto& kernels = *new ContentCache<RegroupKernel>(1024);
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
  std::vector<at::Tensor> results = kernel->runToList(arguments);
  torch::jit::drop(*stack, 4);
  stack->emplace_back(std::move(results));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  library.def(torch::schema("regroup_by_keys(Tensor[] inputs, str[][] keys, int[][] widths, "
                            "str[][] groups) -> Tensor[]",
                            c10::AliasAnalysisKind::PURE_FUNCTION),
              torch::CppFunction::makeFromBoxedFunction<regroupByKeys>());
  library.def(
      "regroup_plan(str[][] keys, int[][] widths, str[][] groups, ScalarType? dtype=None) -> str",
      regroupPlan);
}

}  // namespace recfuse
