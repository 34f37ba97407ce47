#include "passes/rules/arithmetic.h"

#include <algorithm>

namespace recfuse {
namespace {

int64_t wrappingAdd(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

int64_t wrappingMultiply(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

}  // namespace

LinearSum operator+(const LinearSum& a, const LinearSum& b) {
  decltype(LinearSum::terms) merged(a.terms.size() + b.terms.size());
  std::ranges::merge(a.terms, b.terms, merged.begin());
  LinearSum sum = number(wrappingAdd(a.constant, b.constant));
  sum.terms.reserve(merged.size());
  for (auto term : merged) {
    if (!sum.terms.empty() && sum.terms.back().first == term.first) {
      term.second = wrappingAdd(term.second, sum.terms.back().second);
      sum.terms.pop_back();
    }
    if (term.second != 0) sum.terms.push_back(term);
  }
  return sum;
}

LinearSum operator*(const LinearSum& sum, int64_t factor) {
  LinearSum product = number(wrappingMultiply(sum.constant, factor));
  for (const auto& [measure, coefficient] : sum.terms) {
    const int64_t scaled = wrappingMultiply(coefficient, factor);
    if (scaled != 0) product.terms.emplace_back(measure, scaled);
  }
  return product;
}

bool isModest(const LinearSum& sum) {
  const auto within = [](int64_t value, int bits) {
    return value > -(int64_t{1} << bits) && value < int64_t{1} << bits;
  };
  return within(sum.constant, 48) &&
         std::ranges::all_of(sum.terms, [&](const auto& term) { return within(term.second, 20); });
}

Condition negate(const Condition& condition) {
  if (condition.relation == Relation::Positive)
    return {number(1) - condition.sum, Relation::Positive};
  return {condition.sum, condition.relation == Relation::Zero ? Relation::NonZero : Relation::Zero};
}

std::pair<Knowledge::Terms, Knowledge::Interval> Knowledge::normalize(const Condition& condition) {
  const bool flipped = condition.sum.terms.at(0).second < 0;
  const LinearSum sum = condition.sum * (flipped ? -1 : 1);
  const int64_t zero = -sum.constant;
  if (condition.relation != Relation::Positive)
    return {sum.terms, {zero, zero, condition.relation == Relation::Zero}};
  return {sum.terms,
          flipped ? Interval{INT64_MIN, zero - 1, true} : Interval{zero + 1, INT64_MAX, true}};
}

void Knowledge::learn(const Condition& condition) {
  if (condition.sum.terms.empty()) return;
  const auto [terms, interval] = normalize(condition);
  log_.push_back(&known_[terms]);
  log_.back()->push_back(interval);
}

std::optional<bool> Knowledge::decide(const Condition& condition,
                                      std::optional<int64_t> floor) const {
  if (const auto value = asNumber(condition.sum)) return satisfies(*value, condition.relation);
  const auto [terms, asked] = normalize(condition);
  int64_t low = floor.value_or(INT64_MIN);
  int64_t high = INT64_MAX;
  std::vector<int64_t> excluded;
  if (const auto found = known_.find(terms); found != known_.end()) {
    for (const Interval& interval : found->second) {
      if (interval.inside) {
        low = std::max(low, interval.low);
        high = std::min(high, interval.high);
      } else {
        excluded.push_back(interval.low);
      }
    }
  }
  while (std::ranges::count(excluded, low) > 0) ++low;
  if (asked.low <= low && high <= asked.high) return asked.inside;
  const bool isExcluded = asked.low == asked.high && std::ranges::count(excluded, asked.low) > 0;
  if (isExcluded || high < asked.low || asked.high < low) return !asked.inside;
  return std::nullopt;
}

void Knowledge::forgetAfter(size_t size) {
  for (; log_.size() > size; log_.pop_back()) log_.back()->pop_back();
}

}  // namespace recfuse
