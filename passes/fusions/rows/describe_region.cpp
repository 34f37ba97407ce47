#include "ops/rows/cpu/schedule/schedule.h"
#include "passes/fusions/rows/region_plan.h"

namespace recfuse {
namespace {

struct Tally {
  int64_t once = 0;    // lookups and products for the whole request, in a program that has a batch
  int64_t split = 0;   // products of the columns that have fewer rows than the others
  int64_t merged = 0;  // layers that an earlier one took in
  int64_t withFactors = 0;
  int64_t alongHistory = 0;
  int64_t masked = 0;
  int64_t attentions = 0;
  int64_t causal = 0;
  int64_t recurrences = 0;
  int64_t scoredItems = 0;
  int64_t windows = 0;
  bool findsRuns = false;
  bool changesEverywhere = false;
};

bool hasBatch(const rows::Value& value) { return value.hasBatch(); }

int64_t rowAxesOf(const rows::Value& value) {
  return value.rank() - std::ranges::count_if(value.axes, &rows::Axis::isInRow);
}

Tally tallyOf(const rows::Program& program) {
  Tally tally;
  const bool anyHasBatch = std::ranges::any_of(program.values, hasBatch);
  const int64_t mostRowAxes = rowAxesOf(std::ranges::max(program.values, {}, rowAxesOf));
  for (const rows::Value& value : program.values) {
    const auto* product = value.as<rows::op::Product>();
    tally.once +=
        anyHasBatch && !hasBatch(value) && (product != nullptr || value.readsTable()) ? 1 : 0;
    tally.alongHistory += rowAxesOf(value) > (hasBatch(value) ? 1 : 0) ? 1 : 0;
    const auto* attend = value.as<rows::op::Attend>();
    const auto* best = value.as<rows::op::Best>();
    tally.attentions += attend != nullptr ? 1 : 0;
    tally.causal += attend != nullptr && attend->hidesLater ? 1 : 0;
    tally.recurrences += value.is<rows::op::Recur>() ? 1 : 0;
    tally.scoredItems += best != nullptr && best->items ? best->itemCount : 0;
    if (product == nullptr) continue;
    tally.split += !product->matrix.terms.empty() && rowAxesOf(value) < mostRowAxes ? 1 : 0;
    tally.merged += std::ssize(product->matrix.then);
    tally.withFactors += product->hasFactors ? 1 : 0;
    tally.masked += product->neededIf ? 1 : 0;
  }
  for (const rows::History& history : program.histories) {
    if (history.windowedBatch != rows::kNone) {
      ++tally.windows;
      continue;
    }
    for (const rows::Change& change : history.changes)
      (change.kind == rows::Change::Kind::Everywhere ? tally.changesEverywhere : tally.findsRuns) =
          true;
  }
  return tally;
}

}  // namespace

void describeRegion(const Region& region, const RegionPlan& planned,
                    const rows::OptimizedProgram& optimized, Rewriter& rewriter) {
  const rows::Program& program = optimized.program;
  const std::string& whyNoHistory = optimized.whyNoHistory;
  rewriter.remarks.programs.push_back(
      fmt::format("# calls\n{}\n# IR\n{}\n# steps\n{}", planned.plan.toText(), toText(program),
                  toText(rows::makeSchedule(program, program.signature.example))));
  Remarks& remarks = rewriter.remarks;
  const auto lookups = std::ranges::count_if(planned.calls, isLookup);
  const auto products = std::ranges::count_if(planned.calls, isProduct);
  const auto firstOf = [&](bool (*test)(const Node*)) {
    const auto found = std::ranges::find_if(planned.calls, test);
    return found != planned.calls.end() ? *found : region.computing[0];
  };
  const Tally tally = tallyOf(program);
  if (tally.once + tally.split + tally.merged + tally.withFactors > 0)
    remarks.beginPass(kComputeOnce);
  if (tally.once > 0)
    remarks.applied(firstOf(isProduct),
                    "computed once for each request: {} lookups and products of repeated rows",
                    tally.once);
  if (tally.split > 0)
    remarks.applied(firstOf(isProduct), "computed once: the repeated columns of {} products",
                    tally.split);
  if (tally.merged > 0)
    remarks.applied(firstOf(isProduct),
                    "computed once: the weights of {} products times those before them",
                    tally.merged);
  if (tally.withFactors > 0)
    remarks.applied(
        firstOf(isProduct),
        "computed once for each history: the weights of {} products times their factors",
        tally.withFactors);
  remarks.beginPass(kSkipPadding);
  if (tally.findsRuns && !tally.changesEverywhere)
    remarks.applied(firstOf(isProduct),
                    "skipped padding: {} values are computed for a history's real positions, and "
                    "once for its padding",
                    tally.alongHistory);
  if (optimized.takenProducts > 0)
    remarks.applied(firstOf(isProduct),
                    "{} products and attentions are computed only for the positions that are read",
                    optimized.takenProducts);
  if (tally.windows > 0)
    remarks.applied(firstOf(isProduct),
                    "skipped what is hidden: only a window of {} histories is computed",
                    tally.windows);
  if (tally.causal > 0)
    remarks.applied(firstOf(isProduct), "{} attentions skip the keys after their query",
                    tally.causal);
  if (tally.masked > 0)
    remarks.applied(firstOf(isProduct), "{} products skip the rows that a mask replaces",
                    tally.masked);
  if (tally.changesEverywhere && planned.plan.skipsPadding)
    remarks.declined(firstOf(isProduct),
                     "padding is computed: a value depends on the position in the history{}{}",
                     optimized.whyNoWindow.empty() ? "" : ", and ", optimized.whyNoWindow);
  if (!whyNoHistory.empty() && planned.plan.skipsPadding)
    remarks.declined(firstOf(isProduct), "products run on all {}", whyNoHistory);

  remarks.beginPass(kFuseDense);
  if (products > 0)
    remarks.applied(firstOf(isProduct), "fused {} products into a row program", products);
  if (tally.attentions > 0)
    remarks.applied(firstOf(isProduct), "fused {} attentions, which write no matrix of scores",
                    tally.attentions);
  if (tally.recurrences > 0)
    remarks.applied(firstOf(isProduct), "fused {} recurrences", tally.recurrences);
  if (tally.scoredItems > 0)
    remarks.applied(firstOf(isProduct), "the best of {} items are chosen as they are scored",
                    tally.scoredItems);
  remarks.beginPass(kFuseRows);
  remarks.applied(firstOf(isLookup),
                  "fused {} calls, {} of them lookups, into a row program with {} outputs",
                  planned.calls.size(), lookups, planned.outputs.size());
  for (const auto& [node, reason] : region.cuts)
    remarks.declined(node, "{} ends a row program: {}", nameOf(node), reason);
}

}  // namespace recfuse
