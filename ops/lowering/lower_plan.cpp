#include "ops/lowering/lower_plan.h"

#include "ops/lowering/lowering.h"

namespace recfuse::rows {
namespace {

Program lowerWith(Lowering& lowering, const RowsPlan& plan, const std::vector<c10::IValue>& given) {
  std::vector<Tracked> values;
  for (const Source& source : plan.sources)
    values.push_back(lowering.addSource(source, given.at(values.size())));
  for (const OpCall& call : plan.calls) {
    try {
      for (Tracked& result : lowering.call(call, [&](size_t entry) { return values.at(entry); }))
        values.push_back(std::move(result));
    } catch (const Declined& reason) {
      throw Declined(fmt::format("in {}, {}", call.op, reason.what()));
    }
  }
  for (const size_t output : plan.outputs) lowering.addOutput(values.at(output));
  return lowering.finish();
}

template <class Test>
int64_t countProducts(const Program& program, const Test& test) {
  int64_t count = 0;
  for (const Stage* stage : {&program.once, &program.batch})
    stage->forEachStep(
        [&](const Step& step) { count += step.action == Action::Multiply && test(step) ? 1 : 0; });
  return count;
}

}  // namespace

Program lowerPlan(const RowsPlan& plan, const std::vector<c10::IValue>& values) {
  constexpr size_t kMostAttempts = 4;
  const TwinModes modes;
  LoweringOptions options{plan.computesOnce, plan.skipsPadding};
  Lowering plain(options);
  Program best = lowerWith(plain, plan, values);
  require(best.packs.empty() || plan.cache > 0, "it has no cache for its weights");

  // Nothing marks a size of the request as a history. It is one, if the calls still lower then, and
  // products run along it.
  const auto runsAlongAxis = [](const Step& step) { return step.domain.hasSteps(); };
  size_t attempts = 0;
  for (const int64_t size : plain.longSizes) {
    const auto spansSize = [&](const Step& step) { return step.groups % size == 0; };
    if (countProducts(best, spansSize) == 0 || ++attempts > kMostAttempts) continue;
    options.historySizes.push_back(size);
    try {
      Lowering lowering(options);
      Program program = lowerWith(lowering, plan, values);
      require(countProducts(program, runsAlongAxis) > countProducts(best, runsAlongAxis),
              "it gains nothing");
      best = std::move(program);
    } catch (const std::exception& failure) {
      if (dynamic_cast<const Declined*>(&failure) != nullptr)
        best.whyNoHistory =
            fmt::format("{} steps or fields, padded or not: {}", size, failure.what());
      options.historySizes.pop_back();
    }
  }
  return best;
}

}  // namespace recfuse::rows
