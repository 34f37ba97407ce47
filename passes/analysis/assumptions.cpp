#include "passes/analysis/assumptions.h"

#include <algorithm>

#include "ops/request/request_probe.h"

namespace recfuse {

Assumptions::Assumptions(const std::vector<std::vector<c10::IValue>>& samples, DeviceRule device)
    : device_(device) {
  parts_[0].guarded = true;
  for (const auto& sample : samples)
    parts_[0].samples.emplace_back(c10::ivalue::Tuple::create(sample));
}

size_t Assumptions::beginAttempt() {
  ++attempts_;
  return undo_.size();
}

void Assumptions::endAttempt(size_t mark, bool succeeded) {
  for (; !succeeded && undo_.size() > mark; undo_.pop_back()) undo_.back()();
  if (--attempts_ == 0) undo_.clear();
}

Assumptions::Part& Assumptions::edit(PartId id) {
  onUndo([this, id, expected = parts_[id].expected, guarded = parts_[id].guarded] {
    parts_[id].expected = expected;
    parts_[id].guarded = guarded;
  });
  return parts_[id];
}

PartId Assumptions::part(PartId parent, const c10::IValue& indexOrKey, const c10::TypePtr& type) {
  RequestPart place{.parent = parent};
  if (indexOrKey.isString()) {
    place.key = indexOrKey.toStringRef();
  } else {
    place.index = indexOrKey.toInt();
  }
  const auto [found, added] = partIds_.try_emplace({parent, place.index, place.key}, parts_.size());
  if (added) {
    Part part{.expected = place, .type = type};
    for (const auto& sample : parts_[parent].samples) {
      part.samples.push_back(sample ? findItem(*sample, indexOrKey, place.index) : std::nullopt);
    }
    parts_.push_back(std::move(part));
  }
  return found->second;
}

// One odd sample, such as an empty batch, must not cost the others their fast path.
bool Assumptions::samplesAllow(const std::function<bool(size_t sample)>& holds) const {
  size_t agreeing = 0;
  for (size_t i = 0; i < sampleCount(); ++i) agreeing += holds(i) ? 1 : 0;
  return agreeing * 2 >= sampleCount();
}

bool Assumptions::canGuard(PartId id) const {
  const Part& part = parts_[id];
  if (part.guarded) return part.expected.presence == Presence::Present;
  return enabled() && !part.optional && canGuard(part.expected.parent) &&
         samplesAllow([&](size_t i) { return part.samples[i] && !part.samples[i]->isNone(); });
}

void Assumptions::guardPart(PartId id, Presence presence) {
  if (parts_[id].guarded) return;
  edit(id).guarded = true;
  parts_[id].expected.presence = presence;
  guardPart(parts_[id].expected.parent, Presence::Present);
}

bool Assumptions::assumePresent(PartId part) {
  if (!canGuard(part)) return false;
  guardPart(part, Presence::Present);
  return true;
}

std::optional<Presence> Assumptions::settlePresence(PartId id) {
  Part& part = parts_[id];
  if (part.guarded) return part.expected.presence;
  const auto presence = unanimous([&](size_t i) {
    if (!part.samples[i]) return std::optional(Presence::Absent);
    return std::optional(part.samples[i]->isNone() ? Presence::None : Presence::Present);
  });
  part.optional |= !presence || !canGuard(part.expected.parent);
  if (part.optional || !presence) return std::nullopt;
  guardPart(id, *presence);
  return presence;
}

std::optional<std::string> Assumptions::settleText(PartId id) {
  Part& part = parts_[id];
  const auto text = unanimous([&](size_t i) {
    const auto& sample = part.samples[i];
    return sample && sample->isString() ? std::optional(sample->toStringRef()) : std::nullopt;
  });
  if (text && assumePresent(id)) edit(id).expected.text = text;
  return part.expected.text;
}

bool Assumptions::assumeOfTensor(PartId id, const std::function<bool(const at::Tensor&)>& holds) {
  return samplesAllow([&](size_t i) {
           const auto& sample = parts_[id].samples[i];
           return sample && sample->isTensor() && holds(sample->toTensor());
         }) &&
         assumePresent(id);
}

bool Assumptions::assumeDtype(PartId part, DtypeSet dtypes) {
  const DtypeSet both = dtypesOf(part) & dtypes;
  if (both == dtypesOf(part)) return true;
  const auto fits = [&](const at::Tensor& sample) {
    return (dtypeBit(sample.scalar_type()) & both) != 0;
  };
  if (both == 0 || !assumeOfTensor(part, fits)) return false;
  edit(part).expected.dtypes = both;
  return true;
}

void Assumptions::settleDtype(PartId id) {
  const auto dtype = unanimous([&](size_t i) {
    const auto& sample = parts_[id].samples[i];
    return sample && sample->isTensor() ? std::optional(sample->toTensor().scalar_type())
                                        : std::nullopt;
  });
  if (dtype && isPlanDtype(*dtype)) assumeDtype(id, dtypeBit(*dtype));
}

bool Assumptions::assumeContiguous(PartId part) {
  if (parts_[part].expected.contiguous) return true;
  const auto isContiguous = [](const at::Tensor& sample) { return sample.is_contiguous(); };
  if (!assumeOfTensor(part, isContiguous)) return false;
  edit(part).expected.contiguous = true;
  return true;
}

DeviceRule Assumptions::assumeDevice() {
  if (!usesDevice_) onUndo([this] { usesDevice_ = false; });
  usesDevice_ = enabled();
  return device_;
}

bool Assumptions::assumeNamesModelDevice(PartId id) {
  // The model is rewritten on the CPU, so that is how the samples name its device.
  const auto holds = [&](size_t i) {
    return parts_[id].samples[i] && namesDevice(*parts_[id].samples[i], c10::kCPU);
  };
  if (!samplesAllow(holds) || !assumePresent(id)) return false;
  edit(id).expected.namesModelDevice = true;
  return true;
}

bool Assumptions::empty() const {
  return !usesDevice_ && std::none_of(parts_.begin() + 1, parts_.end(),
                                      [](const Part& part) { return part.guarded; });
}

Assumptions::Guard Assumptions::guard() const {
  Guard guard{.plan = {.device = usesDevice_ ? device_ : DeviceRule::Any}, .partTypes = {nullptr}};
  RequestPlan& plan = guard.plan;
  std::vector<size_t> partNumbers(parts_.size());
  for (PartId id = 1; id < parts_.size(); ++id) {
    if (!parts_[id].guarded) continue;
    partNumbers[id] = plan.parts.size();
    RequestPart& part = plan.parts.emplace_back(parts_[id].expected);
    part.parent = partNumbers[part.parent];
    guard.partTypes.push_back(parts_[id].type);
  }
  std::map<size_t, size_t> measureNumbers;
  const std::function<LinearSum(LinearSum)> renumber = [&](LinearSum sum) {
    for (auto& [id, coefficient] : sum.terms) {
      if (!measureNumbers.contains(id)) {
        Measure measure = quantities_[id].measure;
        measure.part = partNumbers[measure.part];
        for (LinearSum& operand : measure.operands) operand = renumber(operand);
        measureNumbers[id] = plan.measures.size();
        plan.measures.push_back(std::move(measure));
      }
      id = measureNumbers[id];
    }
    return sum;
  };
  for (const Condition& condition : conditions_)
    plan.conditions.push_back({renumber(condition.sum), condition.relation});
  return guard;
}

}  // namespace recfuse
