#include "ops/weights/weights_snapshot.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include "ops/core/model_cache.h"
#include "ops/weights/digest.h"
#include "ops/weights/weight_steps.h"

namespace recfuse {

const c10::IValue& noWeights() {
  static const c10::IValue list(std::vector{at::empty({0}, c10::kMeta)});
  return list;
}

// Walks the plan's parts once. It goes on past an obstacle, so that the watch covers them all.
class WeightsSnapshot::Reader {
 public:
  Reader(const WeightsPlan& plan, WeightsSnapshot& snapshot, const WeightsSnapshot* earlier)
      : plan_(plan),
        snapshot_(snapshot),
        earlier_(earlier),
        entries_(snapshot.constants_.toTensorVector()),
        isSource_(plan.entryCount),
        isBound_(plan.entryCount),
        values_(plan.parts.size()) {
    TORCH_CHECK(entries_.size() == plan.entryCount && entries_[0].defined(),
                "recfuse: recfuse_constants was changed. Rewrite the model from its original.");
    for (const WeightSource& source : plan.sources) isSource_[source.entry] = true;
  }

  bool isFrozen() const { return isFrozen_; }

  void run(c10::ivalue::Object& module, const c10::ivalue::Object& holder,
           const ComputedAhead* ahead) {
    values_[0] = c10::intrusive_ptr<c10::ivalue::Object>::reclaim_copy(&module);
    // No code reads this attribute, so freezing removes it.
    isFrozen_ = !module.type()->hasAttribute("recfuse_constants");
    if (isFrozen_ && holder.slots().at(kHolderChanged).toBool())
      refuse("it was changed before it was frozen");
    for (size_t i = 1; i < values_.size(); ++i) readPart(i, plan_.parts[i]);
    stampUnboundEntries();
    if (!snapshot_.obstacle_.empty()) return;
    const std::vector<at::Tensor> before = earlier_ != nullptr && earlier_->obstacle_.empty()
                                               ? earlier_->tensors_.toTensorVector()
                                               : std::vector<at::Tensor>();
    if (entries_[0].is_cpu())
      entries_[0] = before.empty() || !before[0].is_cpu()
                        ? ModelCache::makeTensor(entries_[0].scalar_type())
                        : before[0];
    std::vector<bool> changed = changedSince(before);
    for (const auto& [entry, digest] : plan_.sources) {
      if (digest != kAnyDigest && changed[entry] && digestOfElements(entries_[entry]) != digest)
        return refuse("the integers in " + nameOfEntry(entry) + " are in the code, and changed");
    }
    if (before.empty()) ahead = nullptr;
    for (size_t i = 0; ahead != nullptr && i < changed.size(); ++i)
      changed[i] = changed[i] && !ahead->wasCopied[i];
    try {
      runWeightSteps(plan_, changed, ahead != nullptr ? ahead->entries : before, entries_);
    } catch (const c10::Error& failure) {
      return refuse(failure.msg());
    }
    snapshot_.tensors_ = entries_;
  }

 private:
  void refuse(const std::string& obstacle) {
    if (snapshot_.obstacle_.empty()) snapshot_.obstacle_ = obstacle;
  }

  std::string nameOfEntry(size_t entry) const {
    const auto part = std::ranges::find(plan_.parts, entry, &ModulePart::entry);
    return part != plan_.parts.end() ? plan_.pathOf(static_cast<size_t>(part - plan_.parts.begin()))
                                     : "a constant";
  }

  // torch counts no writes to a tensor that was made or loaded in inference mode. An ordinary
  // tensor on the same memory takes its place.
  c10::IValue withCountedWrites(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().is_inference() || value.toTensor().is_quantized() ||
        !value.toTensor().has_storage())
      return value;
    const at::Tensor& tensor = value.toTensor();
    auto& [kept, counted] = counted_[tensor.unsafeGetTensorImpl()];
    if (counted.defined()) return counted;
    kept = tensor;
    return counted = at::empty({0}, tensor.options())
                         .set_(tensor.storage(), tensor.storage_offset(), tensor.sizes(),
                               tensor.strides());
  }

  // Empty for what freezing has taken out of the module.
  std::optional<c10::IValue> find(const ModulePart& part) {
    const std::optional<c10::IValue>& parent = values_[part.parent];
    if (!parent) return std::nullopt;
    if (part.name.empty()) {
      const auto [items, added] = items_.try_emplace(part.parent);
      if (added) items->second = itemsIn(*parent);
      return part.position < items->second.size() ? items->second[part.position] : c10::IValue();
    }
    if (!parent->isObject()) return c10::IValue();
    c10::ivalue::Object& holder = parent->toObjectRef();
    const auto slot = slotOf(*holder.type(), part.name);
    if (!slot) return isFrozen_ ? std::nullopt : std::optional(c10::IValue());
    if (part.entry && isSource_[*part.entry]) {
      c10::IValue counted = withCountedWrites(holder.getSlot(*slot));
      if (!counted.isSameIdentity(holder.getSlot(*slot))) holder.setSlot(*slot, std::move(counted));
    }
    snapshot_.watch_.addSlot(holder, *slot);
    return holder.getSlot(*slot);
  }

  // torch searches the names one by one, and a module may have thousands.
  std::optional<size_t> slotOf(const c10::ClassType& type, const std::string& name) {
    const auto [slots, added] = slots_.try_emplace(&type);
    for (size_t i = 0; added && i < type.numAttributes(); ++i)
      slots->second.emplace(type.getAttributeName(i), i);
    const auto found = slots->second.find(name);
    return found != slots->second.end() ? std::optional(found->second) : std::nullopt;
  }

  void readPart(size_t index, const ModulePart& part) {
    std::optional<c10::IValue>& value = values_[index] = find(part);
    const bool binds = part.entry && !part.onlyShares;
    if (!value && binds) value = entries_[*part.entry];
    if (!value) return;
    if (part.itemsMayChange) snapshot_.watch_.addItems(*value);
    if (part.digest != kAnyDigest && digestOf(*value) != part.digest) {
      refuse(plan_.pathOf(index) +
             (value->isTensor() ? " has another dtype or shape" : " has another value"));
    }
    if (!value->isTensor() || !value->toTensor().defined() || !value->toTensor().has_storage())
      return;
    const at::Tensor& tensor = value->toTensor();
    if (!part.onlyShares && tensor.device() != entries_[0].device())
      refuse(plan_.pathOf(index) + " was moved. Load the model with map_location instead");
    if (binds) bind(index, *part.entry, tensor);
    if (part.entry) {
      stamp(*part.entry, tensor);
    } else {
      // Its sizes or its device may be in the code.
      snapshot_.watch_.addTensor({tensor, false});
    }
  }

  void bind(size_t part, size_t entry, const at::Tensor& tensor) {
    if (isBound_[entry]) {
      if (!tensor.is_alias_of(entries_[entry]) ||
          tensor.storage_offset() != entries_[entry].storage_offset())
        refuse(plan_.pathOf(part) + " is no longer the tensor " + nameOfEntry(entry));
      return;
    }
    isBound_[entry] = true;
    // The saved list follows, so that it frees the old tensor, and freezing finds the new one.
    if (!tensor.is_same(entries_[entry]))
      snapshot_.constants_.toTensorList().set(entry, entries_[entry] = tensor);
  }

  void stamp(size_t entry, const at::Tensor& tensor) {
    snapshot_.watch_.addTensor(
        snapshot_.stamps_.emplace_back(entry, TensorStamp(tensor, isSource_[entry])).second);
  }

  // The weights of a frozen model are in no attribute.
  void stampUnboundEntries() {
    for (const WeightSource& source : plan_.sources) {
      const at::Tensor& tensor = entries_[source.entry];
      if (!isBound_[source.entry] && tensor.defined() && tensor.has_storage())
        stamp(source.entry, tensor);
    }
  }

  std::vector<bool> changedSince(const std::vector<at::Tensor>& before) const {
    std::vector<bool> changed(entries_.size(), before.empty());
    if (before.empty()) return changed;
    for (size_t i = 0; i < entries_.size(); ++i) changed[i] = !entries_[i].is_same(before[i]);
    for (const auto& [entry, stamp] : earlier_->stamps_)
      changed[entry] = changed[entry] || !stamp.holds();
    return changed;
  }

  const WeightsPlan& plan_;
  WeightsSnapshot& snapshot_;
  const WeightsSnapshot* earlier_;
  bool isFrozen_ = false;
  std::vector<at::Tensor> entries_;
  std::vector<bool> isSource_;
  std::vector<bool> isBound_;
  std::vector<std::optional<c10::IValue>> values_;
  std::unordered_map<size_t, std::vector<c10::IValue>> items_;
  std::unordered_map<const void*, std::unordered_map<std::string, size_t>> slots_;
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> counted_;
};

WeightsSnapshot::WeightsSnapshot(const WeightsPlan& plan, c10::ivalue::Object& module,
                                 c10::ivalue::Object& holder, const WeightsSnapshot* earlier,
                                 const ComputedAhead* ahead)
    : module_(&module),
      slotCount_(module.slots().size()),
      constants_(holder.slots().at(kHolderConstants)) {
  // What is made here outlives the request, and must serve callers in any mode.
  const c10::InferenceMode ordinaryTensors(false);
  const c10::NoGradGuard noGradient;
  Reader reader(plan, *this, earlier);
  reader.run(module, holder, ahead);
  if (!reader.isFrozen()) holder.setSlot(kHolderChanged, !obstacle_.empty());
  if (!obstacle_.empty() && (earlier == nullptr || earlier->obstacle_ != obstacle_)) {
    TORCH_WARN("recfuse: the model now runs its original code, since ", obstacle_,
               ". Rewrite it again for speed.");
  }
}

}  // namespace recfuse
