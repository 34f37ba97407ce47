// A row program never reads across its batch. So the proof is that the fast path holds nothing else
// that computes, and that neither it nor its guard asks how large the batch is.
#include "runtime/batching.h"

#include <fmt/format.h>

#include "ops/request/request_plan.h"
#include "ops/rows/compile.h"
#include "ops/weights/staged_weights.h"
#include "passes/ir/graph.h"
#include "runtime/fast_path.h"

namespace recfuse {
namespace {

using rows::require;

// Whether the condition holds for all batches of two or more, if for one of them.
bool ignoresBatchSize(const Condition& condition, const RequestPlan& guard) {
  using Kind = Measure::Kind;
  size_t growing = 0;
  for (const auto& [index, coefficient] : condition.sum.terms) {
    const Measure& measure = guard.measures[index];
    if (measure.kind > Kind::Scalar) return false;
    const bool grows =
        measure.kind == Kind::Numel || (measure.kind == Kind::Size && measure.parameter == 0);
    if (grows && coefficient < 0 && condition.relation != Relation::Zero) return false;
    growing += grows ? 1 : 0;
  }
  const int64_t constant = condition.sum.constant;
  return growing == 0 || (growing == condition.sum.terms.size() &&
                          (condition.relation == Relation::Zero ? constant == 0 : constant >= -1));
}

void checkProgram(Node* node, const std::vector<at::Tensor>& weights) {
  const auto plan = planOf<rows::RowsPlan>(node);
  using Kind = rows::Source::Kind;
  const auto values = c10::fmap(plan.sources, [&](const rows::Source& source) -> IValue {
    if (source.isWeight()) return weights.at(source.index);
    require(source.kind == Kind::Integers || !source.sample.isNone(),
            "a row program has no sample of one of its inputs");
    return source.kind == Kind::Integers ? source.integers : source.sample;
  });
  const rows::Program program = rows::compile(plan, values).program;
  const rows::Signature& signature = program.signature;
  require(signature.jaggeds.empty(), "it takes jagged inputs");
  std::set<int> batches;
  for (const rows::ExpectedTensor& tensor : signature.tensors) {
    const rows::Source& source = plan.sources[tensor.source];
    if (source.isWeight() || source.kind == Kind::Integers) continue;
    require(!tensor.sizes.empty() && tensor.sizes[0].isBatch, "an input is shared by all rows");
    batches.insert(tensor.sizes[0].variable);
  }
  const auto isBatch = [&](const rows::Axis& axis) { return batches.contains(axis.variable); };
  constexpr const char* kCounts = "it computes with the size of the batch";
  for (const int batch : batches)
    require(signature.variables[batch].least <= 2 && signature.variables[batch].most >= INT32_MAX,
            kCounts);
  for (const auto& [source, value] : signature.numbers) {
    Node* maker = node->inputs().back()->node()->input(plan.sources[source].index)->node();
    require(isBatch(value) ||
                (maker->kind() == c10::aten::size && constantInt(argument(maker, "dim")) > 0),
            kCounts);
  }
  for (const rows::Formula& formula : signature.formulas)
    require(std::ranges::none_of(formula.terms, isBatch, &rows::Formula::Term::size), kCounts);
  for (const rows::Value& value : program.values) {
    const auto* size = value.as<rows::op::SizeOf>();
    require(size == nullptr || !isBatch(size->size), kCounts);
    require(!value.is<rows::op::Positions>() || !value.hasBatch(), kCounts);
  }
  for (const rows::Output& output : program.outputs) {
    const rows::Axes& axes = program[output.value].axes;
    require(!output.dimensions.empty() && output.dimensions[0].count > 0 &&
                isBatch(axes[output.dimensions[0].first]),
            "a result does not have the batch first");
  }
}

bool keepsRowsApart(Node* node) {
  static const Names kPassOn{
      "prim::Constant",      "prim::DictConstruct",  "prim::GetAttr",
      "prim::ListConstruct", "prim::ListUnpack",     "prim::TupleConstruct",
      "prim::TupleIndex",    "prim::TupleUnpack",    "prim::unchecked_cast",
      "aten::__getitem__",   "recfuse::dict_values", "recfuse::current_weights",
      "aten::contiguous",    "aten::flatten",        "aten::reshape",
      "aten::squeeze",       "aten::unsqueeze",      "aten::view",
      "aten::size"};
  const bool cuts = node->kind() == c10::aten::select || node->kind() == c10::aten::slice;
  return kPassOn.contains(nameOf(node)) || isGuard(node) ||
         (cuts && isTensor(node->input(0)) && constantInt(node->input(1)) > 0);
}

}  // namespace

std::optional<std::string> objectionToBatching(const jit::Module& module) {
  const std::vector<at::Tensor> weights = StagedWeights(module).entries();
  if (weights.empty()) return "it was not rewritten with recfuse's ops";
  const std::shared_ptr<Graph> graph = fastPathOf(module, /*cpuOnly=*/true);
  try {
    for (Node* node : allNodes(graph->block())) {
      if (isOp(node, "recfuse::request_matches")) {
        const auto guard = planOf<RequestPlan>(node);
        for (const Condition& condition : guard.conditions)
          require(ignoresBatchSize(condition, guard),
                  "its fast path depends on the size of the batch, or on jagged inputs");
      } else if (isFused(node, "row_program")) {
        checkProgram(node, weights);
      } else if (!keepsRowsApart(node)) {
        return fmt::format("{} is outside its row programs", nameOf(node));
      }
    }
  } catch (const rows::Declined& reason) {
    return reason.what();
  }
  return std::nullopt;
}

}  // namespace recfuse
