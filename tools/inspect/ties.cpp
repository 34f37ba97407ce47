#include "tools/inspect/ties.h"

#include <ATen/ops/where.h>

#include "passes/rules/rule.h"

namespace recfuse {
namespace {

// Scores this close show that a suggestion is meant for the call. It takes far less to tie.
constexpr double kSimilarScores = 0.05;

struct Ranking {
  at::Tensor scores;
  // A view of the op's result, of the rank of the scores.
  at::Tensor ids;
  int64_t dim;

  at::Tensor scoresAt(const at::Tensor& places) const {
    return scores.gather(dim, places).to(at::kDouble);
  }
  // Equal infinities tie.
  at::Tensor lead(const at::Tensor& first, const at::Tensor& second) const {
    const at::Tensor a = scoresAt(first);
    const at::Tensor b = scoresAt(second);
    return a.sub(b).masked_fill_(a.eq(b), 0);
  }
  at::Tensor repeatsIn(const at::Tensor& places) const {
    const at::Tensor sorted = std::get<0>(places.sort(dim));
    return sorted.slice(dim, 1).eq(sorted.slice(dim, 0, -1)).any(dim, /*keepdim=*/true);
  }
};

std::optional<Ranking> runRanking(const OpHandler& run, const c10::OperatorHandle& op,
                                  jit::Stack& stack) {
  const jit::Stack arguments = hasTrait(op, kRanks) ? stack : jit::Stack();
  run(op, stack);
  if (arguments.empty() || !stack.back().isTensor()) return std::nullopt;
  const at::Tensor& scores = arguments[0].toTensor();
  const at::Tensor& ids = stack.back().toTensor();
  // Without a dimension, max returns a score and no place.
  if (ids.scalar_type() != at::kLong || ids.numel() == 0 || scores.dim() == 0 || ids.is_meta() ||
      !op.schema().argumentIndexWithName("dim"))
    return std::nullopt;
  const IValue dim = argument(op, arguments, "dim");
  if (!dim.isInt()) return Ranking{scores.flatten(), ids.view(1), 0};
  const int64_t along = c10::maybe_wrap_dim(dim.toInt(), scores.dim());
  return Ranking{scores, ids.dim() < scores.dim() ? ids.unsqueeze(along) : ids, along};
}

void runPlainly(const c10::OperatorHandle& op, jit::Stack& stack) { op.callBoxed(stack); }

// The one whose scores are nearest to those of the call's own picks, if most are near.
at::Tensor bestFit(const Ranking& ranking, const std::vector<at::Tensor>& suggestions) {
  const at::Tensor reach = ranking.scoresAt(ranking.ids).abs().mul_(kSimilarScores);
  at::Tensor best;
  std::pair<int64_t, int64_t> most{ranking.ids.numel() / 2, INT64_MAX};
  for (const at::Tensor& each : suggestions) {
    if (each.numel() != ranking.ids.numel() || each.min().item<int64_t>() < 0 ||
        each.max().item<int64_t>() >= ranking.scores.size(ranking.dim))
      continue;
    const at::Tensor ids = each.to(ranking.ids.options()).reshape(ranking.ids.sizes());
    const std::pair fit{ranking.lead(ranking.ids, ids).abs_().le(reach).sum().item<int64_t>(),
                        ids.eq(ranking.ids).sum().item<int64_t>()};
    if (fit <= most) continue;
    best = ids;
    most = fit;
  }
  return best;
}

}  // namespace

void Ties::guess(const at::Tensor& ids) {
  if (ids.defined() && c10::isIntegralType(ids.scalar_type(), false) &&
      ids.layout() == c10::kStrided && !ids.is_meta())
    guesses_.push_back(ids.clone());
}

OpHandler Ties::listening() {
  return [this](const c10::OperatorHandle& op, jit::Stack& stack) {
    if (const auto ranking = runRanking(runPlainly, op, stack))
      overheard_.push_back(ranking->ids.clone());
  };
}

OpHandler Ties::recording() {
  choices_.clear();
  return [this, hasParted = false](const c10::OperatorHandle& op, jit::Stack& stack) mutable {
    const auto ranking = runRanking(runPlainly, op, stack);
    if (!ranking) return;
    std::optional<Choice>& choice = choices_.emplace_back();
    at::Tensor suggested = bestFit(*ranking, overheard_);
    // Once the models have picked other ids, they may go on to rank other things.
    const bool isCertain = suggested.defined() && !hasParted;
    if (!suggested.defined()) suggested = bestFit(*ranking, guesses_);
    hasParted = hasParted || !suggested.defined() || !suggested.equal(ranking->ids);
    if (!suggested.defined()) return;
    const at::Tensor lead = ranking->lead(ranking->ids, suggested);
    choice = {ranking->ids.clone(),          suggested, lead, lead.eq(0),
              ranking->repeatsIn(suggested), isCertain};
  };
}

OpHandler Ties::steering(OpHandler noisy) {
  return [this, noisy = std::move(noisy), next = size_t{0}](const c10::OperatorHandle& op,
                                                            jit::Stack& stack) mutable {
    const auto ranking = runRanking(noisy, op, stack);
    if (!ranking || next >= choices_.size()) return;
    const std::optional<Choice>& choice = choices_[next++];
    if (!choice || choice->own.sizes() != ranking->ids.sizes() ||
        choice->own.maximum(choice->suggested).max().item<int64_t>() >=
            ranking->scores.size(ranking->dim))
      return;
    const at::Tensor noise =
        ranking->lead(choice->own, choice->suggested).sub_(choice->lead).abs_();
    choice->tied.logical_or_(noise.ge(choice->lead.abs()));
    ranking->ids.copy_(at::where(choice->repeats, choice->own,
                                 at::where(choice->tied, choice->suggested,
                                           choice->isCertain ? choice->own : ranking->ids)));
  };
}

}  // namespace recfuse
