// The sizes and ints of a request, and the conditions on them.
#include <algorithm>

#include "ops/request/request_probe.h"
#include "passes/analysis/assumptions.h"

namespace recfuse {

LinearSum Assumptions::intern(const Quantity& quantity) {
  const auto [found, added] =
      quantityIds_.try_emplace({quantity.guardable, quantity.measure}, quantities_.size());
  if (added) quantities_.push_back(quantity);
  return resolve({.terms = {{found->second, 1}}});
}

LinearSum Assumptions::measure(Measure::Kind kind, PartId part, int64_t dimension) {
  // A condition on elements must reach the guard, which also refuses negative ones.
  const bool isCount = kind != Measure::Kind::Scalar && kind < Measure::Kind::Item;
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
    const auto value = unanimous([&](size_t i) { return evaluate(alone, i); });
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

bool Assumptions::canMeasure(const LinearSum& sum) const {
  std::vector<PartId> parts;
  return enabled() && collectParts(sum, parts);
}

bool Assumptions::assumeNoWrap(const LinearSum& sum) {
  const LinearSum limit = number(int64_t{1} << 40);
  return std::ranges::all_of(resolve(sum).terms, [&](const auto& term) {
    const LinearSum alone{.terms = {{term.first, 1}}};
    return quantities_[term.first].nonNegative ||
           (assume(greater(limit, alone)) && assume(greater(alone, limit * -1)));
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
  const auto outcome = unanimous([&](size_t i) {
    const auto value = evaluate(sum, i);
    return value ? std::optional(satisfies(*value, condition.relation)) : std::nullopt;
  });
  if (outcome) assume(*outcome ? condition : negate(condition));
  return decide(condition);
}

}  // namespace recfuse
