// recfuse::quantized_lookup. It takes the plan, then tables, bags, warnings and others.
#include "ops/quantized/quantized_plan.h"
#include "passes/rules/fused_rules.h"
#include "passes/rules/rule.h"

namespace recfuse {
namespace {

std::optional<LinearSum> rowsOfFirstBatch(const Call& call, const QuantizedPlan& plan) {
  const TableBatch& batch = plan.batches[0];
  const auto bags = itemsOf(call, 2);
  const int64_t keys = batch.permute ? batch.permute->keys : std::ssize(batch.features);
  if (batch.pooling == Pooling::None || plan.columns.sources[0].broadcast != Broadcast::None ||
      bags.size() < batch.partCount() || keys == 0 || !batch.tiled.empty())
    return std::nullopt;
  LinearSum count = number(batch.scan ? 0 : -1);
  for (Value* part : bags.slice(batch.idParts, batch.boundParts))
    count = count + call.facts.shape(part).numel;
  if (!call.facts.assume(atLeast(count, number(0)))) return std::nullopt;
  return call.facts.quotient(count, keys);
}

std::optional<Shape> shapeOfQuantizedLookup(const Call& call) {
  const auto plan = validPlanOf<QuantizedPlan>(call);
  if (!plan) return std::nullopt;
  return shapeOfColumns(call, plan->columns,
                        rowsOfFirstBatch(call, *plan).value_or(call.unknownSize(0)));
}

std::optional<Dtype> dtypeOfQuantizedLookup(const Call& call) {
  const auto plan = validPlanOf<QuantizedPlan>(call);
  if (!plan) return std::nullopt;
  const auto dtypeOf = [](const TableBatch& batch) { return Dtype{batch.dtype}; };
  return dtypeOfColumns(call, plan->columns, c10::fmap(plan->batches, dtypeOf), itemsOf(call, 4));
}

std::optional<Shape> shapeOfTableRows(const Call& call) {
  return call.ranked({call.shape(1).numel, call.integer(2)});
}

std::optional<Dtype> dtypeOfTableRows(const Call& /*call*/) { return Dtype{c10::kFloat}; }

const RuleRows kQuantizedRules{{{"recfuse::table_rows"},
                                {.returns = noInput,
                                 .shape = shapeOfTableRows,
                                 .dtype = dtypeOfTableRows,
                                 .contiguous = always}},
                               {{"recfuse::clear_warning"}, {.traits = kRepairs}},
                               {fusedNames("quantized_lookup"),
                                {.traits = kRepairs | kAnyFirstInput,
                                 .returns = noInput,
                                 .shape = shapeOfQuantizedLookup,
                                 .dtype = dtypeOfQuantizedLookup}}};

}  // namespace
}  // namespace recfuse
