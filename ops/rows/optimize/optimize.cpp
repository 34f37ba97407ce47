#include "ops/rows/optimize/optimize.h"

#include <ranges>

namespace recfuse::rows {
namespace {

template <class... Kinds>
bool holds(const Program& program) {
  return std::ranges::any_of(program.values, [](const Value& each) { return each.is<Kinds...>(); });
}

}  // namespace

std::set<int> packedBy(const Program& program) {
  std::set<int> sources;
  for (const Value& value : program.values) {
    if (const auto* product = value.as<op::Product>())
      std::ranges::copy(product->matrix.sources(), std::inserter(sources, sources.end()));
    if (const auto* recur = value.as<op::Recur>()) sources.insert(recur->matrix.source);
    if (const auto* norm = value.as<op::BatchNorm>()) {
      const Statistics& own = norm->statistics;
      sources.insert({own.weight, own.bias, own.mean, own.variance});
    }
  }
  return sources;
}

Program pruned(const Program& program) {
  std::vector<bool> isLive(program.size());
  for (const Output& output : program.outputs) isLive[output.value] = true;
  for (ValueId id = program.size() - 1; id >= 0; --id) {
    if (!isLive[id] && !program[id].mayRaise()) continue;
    isLive[id] = true;
    for (const ValueId input : program[id].operands()) isLive[input] = true;
  }
  Program result{program.signature, {}, program.histories, program.outputs};
  std::vector<ValueId> moved(program.size(), kNone);
  // A model may make its mask after the products that it hides.
  const std::function<ValueId(ValueId)> place = [&](ValueId id) {
    if (moved[id] != kNone) return moved[id];
    Value value = program[id];
    for (ValueId& input : value.inputs) input = place(input);
    return moved[id] = result.add(std::move(value));
  };
  for (ValueId id = 0; id < program.size(); ++id) {
    if (isLive[id]) place(id);
  }
  for (Output& output : result.outputs) output.value = moved[output.value];
  for (History& history : result.histories) {
    for (Change& change : history.changes)
      change.value = change.value == kNone ? kNone : moved[change.value];
  }
  return result;
}

Program rebuilt(const Program& program,
                const std::function<ValueId(Program&, Value, ValueId)>& make) {
  Program result{program.signature, {}, {}, program.outputs};
  std::vector<ValueId> moved;
  for (Value value : program.values) {
    for (ValueId& input : value.inputs) input = moved[input];
    moved.push_back(make(result, std::move(value), static_cast<ValueId>(moved.size())));
  }
  for (Output& output : result.outputs)
    output.value = result.repeat(moved[output.value], program[output.value].axes);
  return result;
}

OptimizedProgram optimize(Program program, const OptimizeSettings& settings) {
  OptimizedProgram result{.packable = packedBy(program)};
  const auto take = [&](const Program& next) {
    program = pruned(next);
    verify(program);
  };
  std::set<int> reliedOn;
  take(program);
  take(simplifyViews(program));
  if (settings.computesOnce) take(simplifyViews(sinkRepeats(program)));
  if (settings.skipsPadding && holds<op::Pad>(program)) take(resizePads(program));
  if (holds<op::Contract>(program)) take(fuseAttention(program, settings, reliedOn));
  if (holds<op::Best>(program)) take(fuseScoring(program, settings));
  if (settings.computesOnce && !settings.approximates)
    take(mergeProducts(program, settings, reliedOn));
  if (settings.skipsPadding && holds<op::Take, op::Attend, op::Recur>(program))
    take(simplifyViews(pruned(pushTakes(program, result.takenProducts))));
  if (settings.computesOnce) take(splitProducts(program, settings));
  if (holds<op::Attend, op::Recur, op::Best>(program)) take(separateReads(program));
  take(fuseIntoProducts(program));
  result.whyNoHistory = findHistories(program, settings);
  if (settings.skipsPadding) {
    result.whyNoWindow = skipHidden(program, settings, reliedOn);
    maskProducts(program);
  }
  take(program);
  if (settings.computesOnce && !program.histories.empty()) {
    foldFactors(program, settings);
    take(program);
  }

  for (const Value& value : program.values) {
    const auto* best = value.as<op::Best>();
    if (best == nullptr || !best->items) continue;
    result.scored.insert(best->items->source);
    result.packable.erase(best->items->source);
  }
  result.packable.merge(packedBy(program));
  result.packable.merge(reliedOn);
  result.program = std::move(program);
  return result;
}

}  // namespace recfuse::rows
