// Arithmetic on linear sums, and what a set of conditions implies.
#pragma once

#include <map>

#include "ops/request/request_plan.h"

namespace recfuse {

inline LinearSum number(int64_t value) { return {.constant = value}; }
inline std::optional<int64_t> asNumber(const LinearSum& sum) {
  return sum.terms.empty() ? std::optional(sum.constant) : std::nullopt;
}

// These wrap on overflow. Sums that are compared must be isModest().
LinearSum operator+(const LinearSum& a, const LinearSum& b);
LinearSum operator*(const LinearSum& sum, int64_t factor);
inline LinearSum operator-(const LinearSum& a, const LinearSum& b) { return a + b * -1; }
bool isModest(const LinearSum& sum);

inline Condition equal(const LinearSum& a, const LinearSum& b) { return {a - b, Relation::Zero}; }
inline Condition greater(const LinearSum& a, const LinearSum& b) {
  return {a - b, Relation::Positive};
}
inline Condition atLeast(const LinearSum& a, const LinearSum& b) {
  return greater(a + number(1), b);
}
Condition negate(const Condition& condition);

class Knowledge {
 public:
  void learn(const Condition& condition);
  // `floor` is a known lower bound of the condition's terms, once their first coefficient is
  // positive.
  std::optional<bool> decide(const Condition& condition, std::optional<int64_t> floor) const;

  size_t size() const { return log_.size(); }
  void forgetAfter(size_t size);

 private:
  using Terms = decltype(LinearSum::terms);
  // The terms lie in [low, high], or else outside.
  struct Interval {
    int64_t low;
    int64_t high;
    bool inside;
  };
  static std::pair<Terms, Interval> normalize(const Condition& condition);

  std::map<Terms, std::vector<Interval>> known_;
  std::vector<std::vector<Interval>*> log_;
};

}  // namespace recfuse
