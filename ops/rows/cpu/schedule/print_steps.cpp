#include <ATen/core/functional.h>

#include "ops/rows/cpu/schedule/schedule.h"
#include "ops/rows/ir/print.h"

namespace recfuse::rows {
namespace {

std::string placeOf(const Schedule& schedule, int registerId, int64_t column) {
  const Register& own = schedule.registers[registerId];
  constexpr std::array kHomes{"r", "s", "out", "literal", "pack", "n", "positions"};
  const int64_t number = own.home == Register::Home::Arena ? registerId : own.index;
  return fmt::format("{}{}{}", kHomes.at(static_cast<size_t>(own.home)), number,
                     column > 0 ? fmt::format("+{}", column) : "");
}

std::string describe(const Schedule& schedule, const Action& action) {
  return std::visit(
      c10::overloaded(
          [](const step::Map& own) { return std::string(nameOf(own.operation)); },
          [](const step::Convert&) { return std::string("convert"); },
          [](const step::Copy& own) {
            return std::string(own.lengths.empty() ? "gather" : "copy");
          },
          [](const step::ReduceGroups& own) {
            return fmt::format("reduce {} over {} groups", nameOf(own.operation), own.depth);
          },
          [](const step::ReduceAdjacent& own) {
            return fmt::format("reduce {} over {} adjacent", nameOf(own.operation), own.depth);
          },
          [](const step::ReduceRuns& own) {
            return fmt::format("reduce {} over {}runs", nameOf(own.operation),
                               own.part ? "some " : "");
          },
          [](const op::MapIds& own) {
            return fmt::format("{} s{}", own.kind == IdMap::At ? "entry of" : "search in",
                               own.source);
          },
          [](const step::Softmax&) { return std::string("softmax"); },
          [](const step::LayerNorm&) { return std::string("layer_norm"); },
          [](const step::Guard& own) {
            return fmt::format("itself, expected within {:g}", own.limit);
          },
          [](const step::Check&) { return std::string("itself, checked"); },
          [](const step::Unpack&) { return std::string("unpack"); },
          [](const step::Take& own) { return fmt::format("take {}", own.count); },
          [](const step::Scatter& own) { return fmt::format("scatter {}", own.value); },
          [](const step::Attend& own) { return fmt::format("attend at depth {}", own.depth); },
          [](const step::Recur& own) { return std::string(own.isLstm ? "lstm" : "gru"); },
          [](const step::Best& own) { return fmt::format("best of {}", own.op.itemCount); },
          [](const step::Spread&) { return std::string("spread"); },
          [](const step::Lookup& own) { return fmt::format("look up in s{}", own.table.source); },
          [](const op::Pad& own) { return fmt::format("pad from s{}", own.table.source); },
          [](const op::Pool& own) {
            return fmt::format("pool {} from s{}", nameOf(own.pooling), own.table.source);
          },
          [&](const step::Multiply& own) {
            return fmt::format(
                "multiply by {} of depth {}{}{}{}{}{}",
                nameOf(std::get<WeightMatrix>(schedule.packs[own.pack])), own.depth - own.factors,
                own.factors > 0 ? ", with factors" : "",
                own.rounded != kNone
                    ? suffixFor(std::get<RoundedMatrix>(schedule.packs[own.rounded]).precision)
                    : "",
                own.normalization != kNone ? ", batch_norm" : "", own.relu ? ", relu" : "",
                own.neededIf ? ", masked" : "");
          },
          [](const step::MultiplyWithin& own) {
            return fmt::format("multiply {} matrices of depth {}", own.matrices, own.depth);
          }),
      action);
}

}  // namespace

std::string toText(const Schedule& schedule, const Step& step) {
  const auto operands = c10::fmap(step.operands, [&](const Reference& operand) {
    return placeOf(schedule, operand.registerId, operand.offsets.at(0));
  });
  return fmt::format("{}: {}[{}{} x {}] = {}{}{}",
                     placeOf(schedule, step.result, step.resultColumn),
                     nameOf(schedule.registers[step.result].type),
                     step.domain.hasHistory() ? fmt::format("t{}, ", step.domain.history) : "",
                     step.groups, step.width, describe(schedule, step.action),
                     operands.empty() ? "" : ": ", fmt::join(operands, ", "));
}

std::string toText(const Schedule& schedule) {
  std::string text;
  for (const auto& [variable, size] : schedule.laidOutFor)
    text += fmt::format("laid out for n{} = {}\n", variable, size);
  for (const Stage& stage : schedule.stages) {
    std::string steps;
    for (const Step& step : stage.before) steps += "  " + toText(schedule, step) + "\n";
    if (!stage.along.empty()) steps += "  for as many rows as have room for their runs:\n";
    for (const Step& step : stage.along) steps += "    " + toText(schedule, step) + "\n";
    for (const Step& step : stage.after) steps += "  " + toText(schedule, step) + "\n";
    if (steps.empty()) continue;
    text += stage.batch == kNone
                ? "once:\n"
                : fmt::format("for each {} rows of batch{}:\n", stage.tileRows, stage.batch);
    text += steps;
  }
  return text;
}

}  // namespace recfuse::rows
