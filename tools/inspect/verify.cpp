#include "tools/inspect/verify.h"

#include <fmt/format.h>

#include "passes/rules/rule.h"
#include "runtime/compare/changes.h"
#include "tools/inspect/doubts.h"
#include "tools/inspect/other_rounding.h"
#include "tools/inspect/ties.h"

namespace recfuse {
namespace {

// A right model needs a few of these runs, and only a wrong one all.
constexpr uint64_t kNoisyRuns = 32;
// The first ones count as far as the loudest of all is likely to, which saves the others.
constexpr uint64_t kEarlyRuns = 4;
constexpr double kEarlyReach = 1.5;

bool areIdentical(const std::vector<Outcome>& a, const std::vector<Outcome>& b) {
  const Pairing pairing = pairUp(a, b);
  return pairing.differences.empty() && Doubts(pairing.pairs).empty();
}

double largestFloatDifference(const std::vector<Pair>& pairs) {
  double largest = 0;
  for (const Pair& pair : pairs) {
    if (!pair.first.isDouble() &&
        !(pair.first.isTensor() && pair.first.toTensor().is_floating_point()))
      continue;
    const at::Tensor a = elementsOf(pair.first);
    const at::Tensor b = elementsOf(pair.second);
    if (a.equal(b)) continue;
    largest = std::max(
        largest,
        a.to(at::kDouble).sub(b.to(at::kDouble)).abs_().nan_to_num_(0, 0).max().item<double>());
  }
  return largest;
}

// Finds out how far the first model's own rounding moves each element, by running it again.
class RoundingJudge {
 public:
  RoundingJudge(Runner& first, Runner& second, const std::vector<Outcome>& firsts,
                const std::vector<Outcome>& seconds)
      : first_(first),
        second_(second),
        firsts_(firsts),
        seconds_(seconds),
        roundings_(firsts.size()),
        ties_(firsts.size()) {}

  // Returns those that remain.
  std::vector<std::string> judge(Doubts doubts) {
    count_ = doubts.requestCount();
    const std::vector<Outcome> precise = runPrecisely();
    const std::vector<Outcome> reference = runFirst([&](size_t i) { return ties_[i].recording(); });
    // Our ops hide their steps. So if the first model has them, its original judges both.
    const bool judgesBoth = first_.isRewritten();
    if (!areIdentical(reference, judgesBoth ? runFirst({}) : firsts_)) {
      doubts.allowUsualTolerances();
      return doubts.describe();
    }
    if (!judgesBoth) return remaining(std::move(doubts), reference, precise);
    for (const std::vector<Outcome>* outcomes : {&firsts_, &seconds_}) {
      const Pairing pairing = pairUp(reference, *outcomes);
      if (!pairing.differences.empty() ||
          !remaining(Doubts(pairing.pairs), reference, precise).empty())
        return doubts.describe();
    }
    return {};
  }

 private:
  std::vector<Outcome> runFirst(std::function<OpHandler(size_t)> handlerFor) {
    return first_.run({.generalPath = true, .count = count_, .handlerFor = std::move(handlerFor)});
  }

  // If it meets an op that ranks, it also finds what the second model picked.
  std::vector<Outcome> runPrecisely() {
    bool ranks = false;
    std::vector<Outcome> outcomes = runFirst([&](size_t i) {
      return [&ranks, precise = roundings_[i].precise()](const c10::OperatorHandle& op,
                                                         jit::Stack& stack) {
        precise(op, stack);
        ranks = ranks || (hasTrait(op, kRanks) && op.schema().argumentIndexWithName("dim"));
      };
    });
    if (!ranks) return outcomes;
    second_.run({.count = count_, .handlerFor = [&](size_t i) { return ties_[i].listening(); }});
    // An op of ours may rank out of sight.
    for (const Pair& pair : pairUp(firsts_, seconds_).pairs) {
      if (pair.second.isTensor()) ties_[pair.request].guess(pair.second.toTensor());
    }
    return outcomes;
  }

  std::vector<std::string> remaining(Doubts doubts, const std::vector<Outcome>& reference,
                                     const std::vector<Outcome>& precise) {
    doubts.allowLastBits();
    doubts.allowPrecise(pairUp(reference, precise).pairs);
    for (uint64_t run = 0; run < kNoisyRuns && !doubts.empty(); ++run) {
      count_ = doubts.requestCount();
      const std::vector<Outcome> noisy =
          runFirst([&](size_t i) { return ties_[i].steering(roundings_[i].noisy(run)); });
      doubts.allowNoise(pairUp(reference, noisy).pairs, run < kEarlyRuns ? kEarlyReach : 1);
    }
    return doubts.describe();
  }

  Runner& first_;
  Runner& second_;
  const std::vector<Outcome>& firsts_;
  const std::vector<Outcome>& seconds_;
  // By request.
  std::vector<OtherRounding> roundings_;
  std::vector<Ties> ties_;
  // The requests that are run. Those after the last one in doubt need not be.
  size_t count_ = 0;
};

void refuseIfAllRaised(const std::vector<std::string>& errors, size_t requests,
                       c10::Device device) {
  if (errors.empty() || errors.size() < requests) return;
  if (device.is_cpu() && errors[0].find("PlacementType::DEVICE") != std::string::npos) {
    throw NeedsGpu(
        "the model's quantized tables were placed on a GPU, so it cannot run on the CPU. Verify "
        "it with the device cuda.");
  }
  throw Error(
      fmt::format("every request raises in both models, so nothing was verified. The first: {}. "
                  "Give requests that the model accepts.",
                  errors[0]));
}

}  // namespace

Json compareModels(const ModelMaker& makeFirst, const ModelMaker& makeSecond,
                   const RequestMaker& requests, c10::Device device, bool exact) {
  Runner first(makeFirst, requests, device);
  Runner second(makeSecond, requests, device);
  const std::vector<Outcome> firsts = first.run();
  const std::vector<Outcome> seconds = second.run();
  const auto mayRound = [](const Runner& model) { return model.isRewritten() && !model.isExact(); };
  exact = exact || ((first.isExact() || second.isExact()) && !mayRound(first) && !mayRound(second));

  Pairing pairing = pairUp(firsts, seconds);
  refuseIfAllRaised(pairing.errors, firsts.size(), device);
  std::vector<std::string>& differences = pairing.differences;
  std::optional<Tolerance> tolerance = second.tolerance() ? second.tolerance() : first.tolerance();
  std::optional<Changes> changes;
  if (tolerance && !exact) {
    Judgement judged = judgeChanges(pairing, *tolerance);
    differences = std::move(judged.differences);
    changes = judged.changes;
  } else {
    Doubts doubts(pairing.pairs);
    if (!exact) doubts.allowLastBits();
    std::ranges::move(exact || doubts.empty()
                          ? doubts.describe()
                          : RoundingJudge(first, second, firsts, seconds).judge(std::move(doubts)),
                      std::back_inserter(differences));
  }
  Json verdict{
      {"ok", differences.empty()},
      {"exact", exact},
      {"requests", firsts.size()},
      {"raised_in_both", pairing.errors.size()},
      {"largest_rounding", differences.empty() ? largestFloatDifference(pairing.pairs) : 0.0},
      {"differences", differences}};
  if (changes) verdict["changes"] = toJson(*changes);
  return verdict;
}

}  // namespace recfuse
