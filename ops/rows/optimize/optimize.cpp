#include "ops/rows/optimize/optimize.h"

#include <ranges>

namespace recfuse::rows {

Program pruned(const Program& program) {
  std::vector<bool> isLive(program.size());
  for (const Output& output : program.outputs) isLive[output.value] = true;
  for (ValueId id = program.size() - 1; id >= 0; --id) {
    if (!isLive[id] && !program[id].readsTable()) continue;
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
  std::set<int> packable;
  for (const Value& value : program.values) {
    if (const auto* product = value.as<op::Product>()) packable.insert(product->matrix.source);
    if (const auto* norm = value.as<op::BatchNorm>()) {
      const Statistics& own = norm->statistics;
      packable.insert({own.weight, own.bias, own.mean, own.variance});
    }
  }
  const auto take = [&](const Program& next) {
    program = pruned(next);
    verify(program);
  };
  take(program);
  take(simplifyViews(program));
  if (settings.computesOnce) {
    take(simplifyViews(sinkRepeats(program)));
    take(splitProducts(program, settings));
  }
  take(fuseIntoProducts(program));
  std::string whyNoHistory = findHistories(program, settings);
  if (settings.skipsPadding) maskProducts(program);
  take(program);
  return {std::move(program), std::move(whyNoHistory), std::move(packable)};
}

}  // namespace recfuse::rows
