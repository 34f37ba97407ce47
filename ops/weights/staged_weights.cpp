#include "ops/weights/staged_weights.h"

#include <ATen/ops/empty.h>

#include "ops/core/model_cache.h"
#include "ops/weights/weight_steps.h"
#include "ops/weights/weights.h"

namespace recfuse {
namespace {

// What is made here outlives the update, and must serve callers in any mode.
struct OrdinaryTensors {
  c10::InferenceMode inference{false};
  c10::NoGradGuard noGradient;
};

bool liesIn(const at::Tensor& tensor, const c10::Storage& storage) {
  return tensor.defined() && tensor.has_storage() && tensor.storage().is_alias_of(storage);
}

at::Tensor movedTo(const c10::Storage& storage, const at::Tensor& tensor) {
  return at::empty({0}, tensor.options())
      .set_(storage, tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

}  // namespace

StagedWeights::StagedWeights(const torch::jit::Module& module)
    : module_(module), holder_(module.attr("recfuse_weights", {})) {
  if (holder_.isNone()) return;
  const TallyScope uncounted(nullptr);
  entries_ =
      Weights::in(holder_).current(*module_._ivalue(), holder_.toObjectRef()).toTensorVector();
  if (entries_[0].is_meta()) entries_.clear();
}

const c10::Storage* StagedWeights::copiedStorageOf(const at::Tensor& tensor) const {
  const auto found =
      std::ranges::find_if(copies_, [&](const auto& each) { return liesIn(tensor, each.first); });
  return found != copies_.end() ? &found->second : nullptr;
}

at::Tensor StagedWeights::copyOf(const at::Tensor& weight) {
  const OrdinaryTensors modes;
  if (const c10::Storage* copy = copiedStorageOf(weight)) return movedTo(*copy, weight);
  const auto sharesMemory = [&](const WeightSource& source) {
    return liesIn(entries_[source.entry], weight.storage());
  };
  if (entries_.empty() || std::ranges::none_of(Weights::in(holder_).plan().sources, sharesMemory))
    return {};
  const at::Tensor bytes =
      at::empty({0}, weight.options().dtype(c10::kByte)).set_(weight.storage());
  return movedTo(copies_.emplace_back(weight.storage(), bytes.clone().storage()).second, weight);
}

void StagedWeights::compute() {
  if (copies_.empty()) return;
  const OrdinaryTensors modes;
  ComputedAhead ahead{entries_, std::vector<bool>(entries_.size())};
  for (size_t i = 0; i < entries_.size(); ++i) {
    const c10::Storage* copy = copiedStorageOf(entries_[i]);
    ahead.wasCopied[i] = copy != nullptr;
    if (copy != nullptr) ahead.entries[i] = movedTo(*copy, entries_[i]);
  }
  try {
    runWeightSteps(Weights::in(holder_).plan(), ahead.wasCopied, entries_, ahead.entries);
  } catch (const c10::Error&) {
    return;  // adopt() meets it again, and warns
  }
  for (size_t i = 0; i < entries_.size(); ++i) {
    ModelCache* cache = ModelCache::of(ahead.entries[i]);
    if (cache != nullptr && cache != ModelCache::of(entries_[i])) cache->restore(ahead.entries);
  }
  for (at::Tensor& entry : ahead.entries) {
    if (std::ranges::any_of(copies_, [&](const auto& each) { return liesIn(entry, each.second); }))
      entry = at::Tensor();
  }
  ahead_ = std::move(ahead);
}

void StagedWeights::adopt() {
  if (holder_.isNone()) return;
  const TallyScope uncounted(nullptr);
  Weights::in(holder_).current(*module_._ivalue(), holder_.toObjectRef(),
                               ahead_ ? &*ahead_ : nullptr);
}

std::optional<Counters> countersOfWeights(const torch::jit::Module& module) {
  const c10::IValue holder = module.attr("recfuse_weights", {});
  return holder.isNone() ? std::nullopt : std::optional(Weights::in(holder).tally()->read());
}

}  // namespace recfuse
