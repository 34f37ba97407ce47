// Our own ops, so that a pass sees through what an earlier one made.
#include "passes/rules/fused_rules.h"

#include "ops/jagged/jagged_plan.h"
#include "ops/lookup/lookup_plan.h"
#include "passes/ir/constant_pool.h"
#include "passes/rules/rule.h"

namespace recfuse {

std::optional<Dtype> dtypeOfColumns(const Call& call, const ColumnPlan& plan,
                                    std::vector<Dtype> made, c10::ArrayRef<Value*> inputs) {
  if (plan.cast) return Dtype{plan.cast};
  if (made.size() + inputs.size() != plan.inputCount()) return std::nullopt;
  for (size_t i = 0; i < plan.sources.size(); ++i) {
    const ColumnSource& source = plan.sources[i];
    if (i == made.size()) {
      made.push_back(call.promoted(inputs.slice(0, source.parts)));
      inputs = inputs.slice(source.parts);
    }
    if (source.cast) made[i] = {source.cast};
  }
  return promote(made);
}

std::optional<Shape> shapeOfColumns(const Call& call, const ColumnPlan& plan,
                                    const LinearSum& rows) {
  if (call.resultIndex() >= plan.outputs.size()) return std::nullopt;
  return call.ranked({rows, number(widthOf(plan.outputs[call.resultIndex()]))});
}

namespace {

Shape shapeOfScan(const Call& call, const ScanSpec& scan, const Shape& lengths) {
  if (scan.kind != ScanKind::Complete) return lengths;
  if (lengths.sizes.empty()) return call.resized(lengths, {}, {});
  return call.resized(lengths, std::ssize(lengths.sizes) - 1, lengths.sizes.back() + number(1));
}

Dtype dtypeOfScan(const ScanSpec& scan, const Dtype& lengths) {
  const auto cast = scan.castAfter ? scan.castAfter : scan.castBefore;
  return cast ? Dtype{cast} : lengths;
}

// The scan that makes the result, and its lengths.
std::optional<std::pair<ScanSpec, Value*>> scanOfResult(const Call& call) {
  const auto plan = validPlanOf<OffsetsPlan>(call);
  const size_t index = call.resultIndex();
  if (!plan || index >= std::min(plan->scans.size(), itemsOf(call, 1).size())) return std::nullopt;
  return std::pair(plan->scans[index], itemsOf(call, 1)[index]);
}

std::optional<Shape> shapeOfOffsets(const Call& call) {
  const auto scan = scanOfResult(call);
  return scan ? std::optional(shapeOfScan(call, scan->first, call.facts.shape(scan->second)))
              : std::nullopt;
}

std::optional<Dtype> dtypeOfOffsets(const Call& call) {
  const auto scan = scanOfResult(call);
  return scan ? std::optional(dtypeOfScan(scan->first, call.facts.dtype(scan->second)))
              : std::nullopt;
}

std::optional<Shape> shapeOfRegroup(const Call& call) {
  const auto plan = validPlanOf<ColumnPlan>(call);
  const auto inputs = itemsOf(call, 1);
  if (!plan || inputs.empty() || call.facts.shape(inputs[0]).knownRank() != 2) return std::nullopt;
  const bool repeats = plan->sources[0].broadcast != Broadcast::None;
  return shapeOfColumns(call, *plan, repeats ? call.unknownSize(0) : call.facts.size(inputs[0], 0));
}

std::optional<Dtype> dtypeOfRegroup(const Call& call) {
  const auto plan = validPlanOf<ColumnPlan>(call);
  return plan ? dtypeOfColumns(call, *plan, {}, itemsOf(call, 1)) : std::nullopt;
}

// Its inputs are the plan, the order, and lists of lengths, values and weights.
std::optional<Shape> shapeOfPermuteJagged(const Call& call) {
  const auto plan = validPlanOf<JaggedPlan>(call);
  if (!plan) return std::nullopt;
  const bool isScan = plan->offsets && call.resultIndex() + 1 == plan->outputCount();
  if (call.resultIndex() > 0 && !isScan) return call.ranked({call.unknownSize(0)});
  Sizes sizes{call.shape(1).numel};
  if (plan->layout != JaggedLayout::Segments) {
    LinearSum count;
    for (Value* part : itemsOf(call, 2)) count = count + call.facts.shape(part).numel;
    const bool known = plan->keys > 0 && !itemsOf(call, 2).empty();
    sizes.push_back(known ? call.facts.quotient(count, plan->keys) : call.unknownSize(1));
    if (plan->flatLengths) sizes = {productOf(sizes).value_or(call.unknownSize(2))};
  }
  const Shape lengths = call.ranked(sizes);
  return isScan ? shapeOfScan(call, *plan->offsets, lengths) : lengths;
}

std::optional<Dtype> dtypeOfPermuteJagged(const Call& call) {
  const auto plan = validPlanOf<JaggedPlan>(call);
  if (!plan || call.resultIndex() >= plan->outputCount()) return std::nullopt;
  const bool isScan = plan->offsets && call.resultIndex() + 1 == plan->outputCount();
  const auto parts = itemsOf(call, isScan ? 2 : 2 + call.resultIndex());
  if (parts.empty()) return std::nullopt;
  return isScan ? dtypeOfScan(*plan->offsets, call.promoted(parts)) : call.promoted(parts);
}

// Its inputs are the plan, the data and the ranges. Its results are values, lengths and offsets.
std::optional<Shape> shapeOfGatherRanges(const Call& call) {
  if (call.resultIndex() == 0) return call.ranked({call.unknownSize(0)});
  Shape lengths = call.ranked({call.facts.size(call.input(2), 0)});
  if (call.resultIndex() == 1) return lengths;
  const auto plan = validPlanOf<RangesPlan>(call);
  return plan && plan->offsets ? std::optional(shapeOfScan(call, *plan->offsets, lengths))
                               : std::nullopt;
}

std::optional<Dtype> dtypeOfGatherRanges(const Call& call) {
  if (call.resultIndex() == 0) return call.dtype(1);
  const auto plan = validPlanOf<RangesPlan>(call);
  if (plan && call.resultIndex() == 1)
    return plan->lengthsCast ? Dtype{plan->lengthsCast} : call.dtype(2);
  return plan && plan->offsets ? std::optional(dtypeOfScan(*plan->offsets, call.dtype(2)))
                               : std::nullopt;
}

// Empty unless a pass made the node, whose tables are then the module's constants.
std::optional<LookupPlan> planOfLookup(const Call& call) {
  const bool made = ConstantPool::isList(call.input(1)) && !itemsOf(call, 2).empty();
  return made ? validPlanOf<LookupPlan>(call) : std::nullopt;
}

std::optional<Shape> shapeOfPooledLookup(const Call& call) {
  const auto plan = planOfLookup(call);
  if (!plan) return std::nullopt;
  const BagSource& first = plan->bags[0];
  const auto inputs = itemsOf(call, 2);
  if (first.bounds == Bounds::OnePerBag)
    return shapeOfColumns(call, plan->columns, call.facts.size(inputs[0], 0));
  const LinearSum bounds = call.facts.size(inputs[1], first.packedKeys > 0 ? 1 : 0);
  return shapeOfColumns(call, plan->columns,
                        bounds - number(first.bounds == Bounds::Offsets ? 1 : 0));
}

std::optional<Dtype> dtypeOfPooledLookup(const Call& call) {
  const auto plan = planOfLookup(call);
  if (!plan) return std::nullopt;
  auto dense = itemsOf(call, 2);
  for (const BagSource& source : plan->bags) dense = dense.slice(source.inputCount());
  const auto dtypeOfTable = [&](const LookupFeature& feature) {
    return Dtype{call.facts.pooledConstant(feature.table).scalar_type()};
  };
  return dtypeOfColumns(call, plan->columns, c10::fmap(plan->features, dtypeOfTable), dense);
}

const RuleRows kFusedRules{
    {fusedNames("offsets"),
     {.traits = kAnyFirstInput,
      .returns = noInput,
      .shape = shapeOfOffsets,
      .dtype = dtypeOfOffsets}},
    {fusedNames("regroup"),
     {.traits = kAnyFirstInput,
      .returns = noInput,
      .shape = shapeOfRegroup,
      .dtype = dtypeOfRegroup}},
    {fusedNames("permute_jagged"),
     {.traits = kAnyFirstInput,
      .returns = noInput,
      .shape = shapeOfPermuteJagged,
      .dtype = dtypeOfPermuteJagged}},
    {fusedNames("gather_ranges"),
     {.traits = kAnyFirstInput,
      .returns = noInput,
      .shape = shapeOfGatherRanges,
      .dtype = dtypeOfGatherRanges}},
    {fusedNames("pooled_lookup"),
     {.traits = kAnyFirstInput,
      .returns = noInput,
      .shape = shapeOfPooledLookup,
      .dtype = dtypeOfPooledLookup}},
    {fusedNames("grouped_lookups"), {.traits = kAnyFirstInput, .returns = noInput}},
    {fusedNames("row_program"), {.traits = kAnyFirstInput, .returns = noInput}},
    {{"recfuse::regroup_by_keys", "recfuse::regroup_plan", "recfuse::row_cache",
      "recfuse::request_matches", "recfuse::packed_gru", "recfuse::packed_lstm"},
     {.returns = noInput}},
    {{"recfuse::element_counts"},
     {.traits = kMeasures | kAnyFirstInput, .returns = noInput, .safe = always}},
    {{"recfuse::current_weights", "recfuse::dict_values"}, {}},
};

}  // namespace
}  // namespace recfuse
