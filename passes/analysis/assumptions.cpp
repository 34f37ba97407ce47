#include "passes/analysis/assumptions.h"

#include <algorithm>

#include "ops/request/request_probe.h"

namespace recfuse {
namespace {

// The value that `read` gives for each of `count` samples, if there is one such value.
template <class Read>
auto unanimous(size_t count, const Read& read) -> decltype(read(0)) {
  if (count == 0) return std::nullopt;
  auto first = read(0);
  for (size_t i = 1; i < count; ++i) {
    if (read(i) != first) return std::nullopt;
  }
  return first;
}

}  // namespace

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
  const auto presence = unanimous(sampleCount(), [&](size_t i) {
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
  const auto text = unanimous(sampleCount(), [&](size_t i) {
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
  const auto dtype = unanimous(sampleCount(), [&](size_t i) {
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

LinearSum Assumptions::intern(const Quantity& quantity) {
  const auto [found, added] =
      quantityIds_.try_emplace({quantity.guardable, quantity.measure}, quantities_.size());
  if (added) quantities_.push_back(quantity);
  return resolve({.terms = {{found->second, 1}}});
}

LinearSum Assumptions::measure(Measure::Kind kind, PartId part, int64_t dimension) {
  const bool isCount = kind != Measure::Kind::Scalar && kind != Measure::Kind::Item;
  return intern({.measure = {kind, part, dimension}, .nonNegative = isCount});
}

std::optional<LinearSum> Assumptions::item(PartId part) {
  const LinearSum item = measure(Measure::Kind::Item, part);
  const bool seen =
      sampleCount() > 0 && samplesAllow([&](size_t i) { return evaluate(item, i).has_value(); });
  return seen ? std::optional(item) : std::nullopt;
}

LinearSum Assumptions::unknown(size_t value, int64_t aspect, bool nonNegative) {
  return intern({.measure = {.part = value, .parameter = aspect},
                 .guardable = false,
                 .nonNegative = nonNegative});
}

LinearSum Assumptions::product(const LinearSum& a, const LinearSum& b) {
  std::vector factors{resolve(a), resolve(b)};
  if (const auto known = asNumber(factors[0])) return factors[1] * *known;
  if (const auto known = asNumber(factors[1])) return factors[0] * *known;
  std::ranges::sort(factors);
  return intern({.measure = {Measure::Kind::Product, 0, 0, factors}});
}

LinearSum Assumptions::quotient(const LinearSum& dividend, int64_t divisor) {
  LinearSum sum = resolve(dividend);
  if (std::ranges::all_of(sum.terms,
                          [&](const auto& term) { return term.second % divisor == 0; })) {
    for (auto& term : sum.terms) term.second /= divisor;
    sum.constant = floorDivide(sum.constant, divisor);
    return sum;
  }
  const bool nonNegative = hasFloorOfZero(sum) && sum.constant >= 0;
  return intern(
      {.measure = {Measure::Kind::Quotient, 0, divisor, {sum}}, .nonNegative = nonNegative});
}

std::optional<int64_t> Assumptions::divisorOf(const LinearSum& sum,
                                              const LinearSum& dividend) const {
  if (sum.constant != 0 || sum.terms.size() != 1 || sum.terms[0].second != 1) return std::nullopt;
  const Measure& measure = quantities_[sum.terms[0].first].measure;
  const bool divides = measure.kind == Measure::Kind::Quotient && measure.operands[0] == dividend;
  return divides ? std::optional(measure.parameter) : std::nullopt;
}

LinearSum Assumptions::resolve(const LinearSum& sum) const {
  LinearSum resolved = number(sum.constant);
  resolved.terms.reserve(sum.terms.size());
  for (const auto& [id, coefficient] : sum.terms) {
    if (const auto pinned = quantities_[id].pinned) {
      resolved.constant = (number(resolved.constant) + number(*pinned) * coefficient).constant;
    } else {
      resolved.terms.emplace_back(id, coefficient);
    }
  }
  return resolved;
}

LinearSum Assumptions::settle(const LinearSum& sum) {
  for (const auto& term : resolve(sum).terms) {
    using Kind = Measure::Kind;
    const Quantity& quantity = quantities_[term.first];
    const Measure& measure = quantity.measure;
    // One sample cannot tell an int that is a setting from one that is data.
    const bool isSetting =
        measure.kind == Kind::Scalar &&
        (sampleCount() > 1 || parts_[measure.part].type->kind() == c10::TypeKind::BoolType);
    const bool describesModel = measure.kind == Kind::Rank || measure.kind == Kind::Length ||
                                isSetting || (measure.kind == Kind::Size && measure.parameter > 0);
    const LinearSum alone{.terms = {{term.first, 1}}};
    if (!quantity.guardable || !describesModel) break;
    const auto value = unanimous(sampleCount(), [&](size_t i) { return evaluate(alone, i); });
    if (!value || !isModest(number(*value)) || !add(equal(alone, number(*value)))) break;
  }
  return resolve(sum);
}

std::optional<int64_t> Assumptions::evaluate(const LinearSum& sum, size_t sample) const {
  LinearSum total = number(sum.constant);
  for (const auto& [id, coefficient] : sum.terms) {
    const Measure& measure = quantities_[id].measure;
    std::vector<int64_t> operands;
    for (const LinearSum& operand : measure.operands) {
      const auto value = evaluate(operand, sample);
      if (!value) return std::nullopt;
      operands.push_back(*value);
    }
    const auto& part = parts_[measure.part].samples[sample];
    const auto value = part ? takeMeasure(measure, *part, operands) : std::nullopt;
    if (!value) return std::nullopt;
    total = total + number(*value) * coefficient;
  }
  return total.constant;
}

bool Assumptions::collectParts(const LinearSum& sum, std::vector<PartId>& parts) const {
  return std::ranges::all_of(sum.terms, [&](const auto& term) {
    const Quantity& quantity = quantities_[term.first];
    parts.push_back(quantity.measure.part);
    return quantity.guardable && canGuard(parts.back()) &&
           std::ranges::all_of(quantity.measure.operands, [&](const LinearSum& operand) {
             return collectParts(operand, parts);
           });
  });
}

bool Assumptions::hasFloorOfZero(const LinearSum& sum) const {
  return std::ranges::all_of(sum.terms, [&](const auto& term) {
    return term.second > 0 && quantities_[term.first].nonNegative;
  });
}

bool Assumptions::isAbout(const LinearSum& sum, Measure::Kind kind) const {
  return std::ranges::all_of(sum.terms, [&](const auto& term) {
    return quantities_[term.first].guardable && quantities_[term.first].measure.kind == kind;
  });
}

std::optional<bool> Assumptions::decide(const Condition& condition, const Knowledge* path) const {
  const Condition resolved{resolve(condition.sum), condition.relation};
  if (!isModest(resolved.sum)) return std::nullopt;
  const bool hasFloor = hasFloorOfZero(resolved.sum) || hasFloorOfZero(resolved.sum * -1);
  const auto floor = hasFloor ? std::optional<int64_t>(0) : std::nullopt;
  const auto known = knowledge_.decide(resolved, floor);
  return known || path == nullptr ? known : path->decide(resolved, floor);
}

bool Assumptions::add(const Condition& condition) {
  const Condition resolved{resolve(condition.sum), condition.relation};
  std::vector<PartId> parts;
  if (!enabled() || !isModest(resolved.sum) || !collectParts(resolved.sum, parts)) return false;
  const auto holds = [&](size_t i) {
    const auto value = evaluate(resolved.sum, i);
    return value && satisfies(*value, resolved.relation);
  };
  if (!samplesAllow(holds)) return false;
  for (const PartId part : parts) guardPart(part, Presence::Present);
  onUndo([this, known = knowledge_.size()] {
    conditions_.pop_back();
    knowledge_.forgetAfter(known);
  });
  conditions_.push_back(resolved);
  knowledge_.learn(resolved);
  const auto& terms = resolved.sum.terms;
  if (resolved.relation == Relation::Zero && terms.size() == 1 && std::abs(terms[0].second) == 1) {
    onUndo([this, id = terms[0].first] { quantities_[id].pinned.reset(); });
    quantities_[terms[0].first].pinned = -resolved.sum.constant * terms[0].second;
  }
  return true;
}

bool Assumptions::assume(const Condition& condition) {
  if (const auto known = decide(condition)) return *known;
  const bool aboutRank = isAbout(resolve(condition.sum), Measure::Kind::Rank);
  if (!add(condition)) return false;
  if (aboutRank && condition.relation == Relation::Zero) ++revision_;
  return true;
}

std::optional<bool> Assumptions::assumeNotEmpty(const Condition& condition) {
  LinearSum size = resolve(condition.sum);
  size = size * (hasFloorOfZero(size) ? 1 : -1);
  size.constant = 0;
  if (size.terms.empty() || !hasFloorOfZero(size) || isAbout(size, Measure::Kind::Rank))
    return std::nullopt;
  const Condition notEmpty = greater(size, number(0));
  Knowledge ordinary;
  ordinary.learn(notEmpty);
  const auto outcome = decide(condition, &ordinary);
  return outcome && assume(notEmpty) ? outcome : std::nullopt;
}

std::optional<bool> Assumptions::assumeLikely(const Condition& condition) {
  const LinearSum sum = resolve(condition.sum);
  std::vector<PartId> parts;
  if (!enabled() || !collectParts(sum, parts)) return std::nullopt;
  if (sampleCount() == 0 && sum.terms.size() == 1 && isAbout(sum, Measure::Kind::Rank)) {
    assume(equal({.terms = {{sum.terms[0].first, 1}}}, number(1)));
  }
  const auto outcome = unanimous(sampleCount(), [&](size_t i) {
    const auto value = evaluate(sum, i);
    return value ? std::optional(satisfies(*value, condition.relation)) : std::nullopt;
  });
  if (outcome) assume(*outcome ? condition : negate(condition));
  return decide(condition);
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
