#include "passes/fusions/rows/region_plan.h"

namespace recfuse {
namespace {

struct Tally {
  int64_t once = 0;   // steps for the whole request, in a program that has a batch
  int64_t split = 0;  // products that take in a share with fewer rows
  int64_t alongAxis = 0;
  int64_t masked = 0;
  bool findsRuns = false;
  bool spansSteps = false;
};

Tally tallyOf(const rows::Program& program) {
  Tally tally;
  const bool hasBatch = program.rowWork + program.stepWork > 0;
  for (const rows::Stage* stage : {&program.once, &program.batch}) {
    stage->forEachStep([&](const rows::Step& step) {
      const bool multiplies = step.action == rows::Action::Multiply;
      const bool isPart = multiplies && !program.packs[step.pack].terms.empty();
      tally.once +=
          hasBatch && !step.domain.batch && (multiplies || step.table.source >= 0) ? 1 : 0;
      tally.split += isPart && !(step.domain.batch && step.domain.hasSteps()) &&
                             (!step.domain.batch || !program.axes.empty())
                         ? 1
                         : 0;
      tally.alongAxis += step.domain.hasSteps() ? 1 : 0;
      tally.masked += step.mask.registerId >= 0 ? 1 : 0;
    });
    for (const rows::Boundary& boundary : stage->boundaries)
      (boundary.kind == rows::Boundary::Kind::Everywhere ? tally.spansSteps : tally.findsRuns) =
          true;
  }
  return tally;
}

}  // namespace

void describeRegion(const Region& region, const RegionPlan& planned, const rows::Program& program,
                    Rewriter& rewriter) {
  Remarks& remarks = rewriter.remarks;
  const auto lookups = std::ranges::count_if(planned.calls, isLookup);
  const auto products = std::ranges::count_if(planned.calls, isProduct);
  const auto firstOf = [&](bool (*test)(const Node*)) {
    const auto found = std::ranges::find_if(planned.calls, test);
    return found != planned.calls.end() ? *found : region.computing[0];
  };
  const Tally tally = tallyOf(program);
  if (tally.once + tally.split > 0) remarks.beginPass(kComputeOnce);
  if (tally.once > 0)
    remarks.applied(firstOf(isProduct),
                    "computed once for each request: {} lookups and products of repeated rows",
                    tally.once);
  if (tally.split > 0)
    remarks.applied(firstOf(isProduct), "computed once: the repeated columns of {} products",
                    tally.split);
  remarks.beginPass(kSkipPadding);
  if (tally.findsRuns && !tally.spansSteps)
    remarks.applied(
        firstOf(isProduct),
        "skipped padding: {} steps run on a history's real rows, and on one for its padding",
        tally.alongAxis);
  if (tally.masked > 0)
    remarks.applied(firstOf(isProduct), "{} products skip the rows that a mask replaces",
                    tally.masked);
  if (tally.spansSteps && planned.plan.skipsPadding)
    remarks.declined(firstOf(isProduct),
                     "padding is computed: a value depends on the position in the history");
  if (!program.whyNoHistory.empty() && planned.plan.skipsPadding)
    remarks.declined(firstOf(isProduct), "products run on all {}", program.whyNoHistory);

  remarks.beginPass(kFuseDense);
  if (products > 0)
    remarks.applied(firstOf(isProduct), "fused {} products into a row program", products);
  remarks.beginPass(kFuseRows);
  remarks.applied(firstOf(isLookup),
                  "fused {} calls, {} of them lookups, into a row program with {} outputs",
                  planned.calls.size(), lookups, planned.outputs.size());
  for (const auto& [node, reason] : region.cuts)
    remarks.declined(node, "{} ends a row program: {}", nameOf(node), reason);
}

}  // namespace recfuse
