#include "ops/rows/import/sizes.h"

#include <algorithm>
#include <map>

namespace recfuse::rows {

Axis Sizes::addVariable(int64_t value) {
  states_.push_back({value});
  return Axis::of(static_cast<int>(states_.size()) - 1);
}

Sizes::State& Sizes::change(int variable) {
  undo_.emplace_back(variable, states_[variable]);
  return states_[variable];
}

void Sizes::takeBack(size_t mark) {
  for (; undo_.size() > mark; undo_.pop_back()) states_[undo_.back().first] = undo_.back().second;
}

Axis Sizes::resolve(Axis axis) const {
  if (axis.isFixed()) return axis;
  int root = axis.variable;
  while (states_[root].sameAs != kNone) root = states_[root].sameAs;
  const State& state = states_[root];
  return state.isFixed ? Axis{state.value} : Axis{0, root, state.isBatch};
}

Extent Sizes::resolve(const Extent& extent) const {
  Extent resolved;
  for (const Axis& axis : extent) {
    if (const Axis own = resolve(axis); !own.isOne()) resolved.push_back(own);
  }
  return resolved.empty() ? Extent{Axis{}} : resolved;
}

int64_t Sizes::valueOf(Axis axis) const {
  return axis.isFixed() ? axis.width : states_[axis.variable].value;
}

int64_t Sizes::valueOf(const Extent& extent) const {
  int64_t value = 1;
  for (const Axis& axis : extent)
    require(!__builtin_mul_overflow(value, valueOf(axis), &value), "a size overflows");
  return value;
}

Axis Sizes::asSize(Axis number) {
  if (number == Axis{0}) number = define({});
  if (valueOf(number) == 0) restrict(number, {0, 0});
  if (valueOf(number) < 0 || valueOf(number) == 1) fix(number);
  number = resolve(number);
  if (number.isFixed() || number.isBatch) return number;
  if (const int formula = states_[number.variable].formula; formula != kNone) {
    for (const Formula::Term& term : formulas_[formula].terms)
      require(!resolve(term.size).isBatch, kMixesRows);
  }
  restrict(number, {0, INT32_MAX});
  return number;
}

int64_t Sizes::fix(Axis axis, const char* ifBatch) {
  axis = resolve(axis);
  require(!axis.isBatch, ifBatch);
  if (valueOf(axis) == 0) {
    restrict(axis, {0, 0});
  } else if (!axis.isFixed()) {
    change(axis.variable).isFixed = true;
  }
  return valueOf(axis);
}

void Sizes::equate(Axis a, Axis b) {
  a = resolve(a);
  b = resolve(b);
  require(valueOf(a) == valueOf(b), "its operands have different rows");
  if (a.isFixed() || b.isFixed()) {
    fix(a.isFixed() ? b : a);
  } else if (a != b) {
    const auto [kept, merged] = std::minmax(a.variable, b.variable);
    const State other = states_[merged];
    restrict(Axis::of(kept), other.range);
    if (other.isBatch) markBatch(Axis::of(kept));
    if (other.isSpanned) span(Axis::of(kept));
    change(merged).sameAs = kept;
  }
}

void Sizes::equate(const Extent& a, const Extent& b) {
  require(valueOf(a) == valueOf(b), "its operands have different rows");
  std::array sides{resolve(a), resolve(b)};
  for (Extent& side : sides)
    side.erase(std::remove_if(side.begin(), side.end(), std::mem_fn(&Axis::isFixed)), side.end());
  const auto& [left, right] = sides;
  const auto value = [&](const Axis& axis) { return valueOf(axis); };
  if (std::ranges::equal(left, right, {}, value, value)) {
    for (size_t i = 0; i < left.size(); ++i) equate(left[i], right[i]);
  } else if (left.empty() || right.empty()) {
    for (const Axis& axis : left.empty() ? right : left) fix(axis);
  } else {
    equate(product(a), product(b));
  }
}

void Sizes::restrict(Axis axis, Range range) {
  require(range.holds(valueOf(axis)), "a size is out of range");
  axis = resolve(axis);
  if (axis.isFixed()) return;
  Range& own = change(axis.variable).range;
  own = {std::max(own.least, range.least), std::min(own.most, range.most),
         own.mayBeOne && range.mayBeOne};
}

void Sizes::forbidZero(const Extent& extent) {
  require(valueOf(extent) > 0, "a tensor is empty");
  for (const Axis& axis : extent) restrict(axis, {.least = 1});
}

void Sizes::forbidOne() {
  for (int i = 0; i < std::ssize(states_); ++i) {
    // Only sizes have a least of 0 or more.
    if (states_[i].range.least >= 0 && states_[i].value > 1)
      restrict(Axis::of(i), {.mayBeOne = false});
  }
}

void Sizes::markBatch(Axis axis) {
  axis = resolve(axis);
  if (axis.isFixed() || axis.isBatch) return;
  require(!states_[axis.variable].isSpanned, kMixesRows);
  change(axis.variable).isBatch = true;
}

void Sizes::span(Axis axis) {
  axis = resolve(axis);
  require(!axis.isBatch, kMixesRows);
  if (!axis.isFixed()) change(axis.variable).isSpanned = true;
}

Axis Sizes::define(Formula formula) {
  for (const Formula& known : formulas_) {
    if (known.multiplies == formula.multiplies && known.divisor == formula.divisor &&
        known.terms == formula.terms)
      return resolve(known.result);
  }
  Formula given = formula;
  for (Formula::Term& term : given.terms) term.size = {valueOf(term.size)};
  const auto value = given.valueFor({});
  require(value.has_value(), "a size overflows");
  if (!formula.terms.empty() &&
      std::ranges::all_of(formula.terms, [](const auto& term) { return term.size.isFixed(); }))
    return {*value};
  formula.result = addVariable(*value);
  states_.back().formula = static_cast<int>(formulas_.size());
  return formulas_.emplace_back(std::move(formula)).result;
}

Axis Sizes::sum(const std::vector<Formula::Term>& terms) {
  // By variable. Sums are written out, so that (n - 1) + 1 is n again.
  std::map<int, int64_t> factors;
  std::vector<Formula::Term> open = terms;
  while (!open.empty()) {
    const auto [factor, given] = open.back();
    open.pop_back();
    const Axis size = resolve(given);
    const int formula = size.isFixed() ? kNone : states_[size.variable].formula;
    const auto times = [factor = factor](int64_t other) {
      require(std::abs(static_cast<double>(factor) * static_cast<double>(other)) < 0x1p52,
              "a size overflows");
      return factor * other;
    };
    if (formula != kNone && !formulas_[formula].multiplies && formulas_[formula].divisor == 1) {
      for (const Formula::Term& term : formulas_[formula].terms)
        open.push_back({times(term.factor), term.size});
    } else {
      factors[size.variable] += times(size.isFixed() ? size.width : 1);
    }
  }
  Formula formula;
  for (const auto& [variable, factor] : factors) {
    if (factor != 0)
      formula.terms.push_back(variable == kNone ? Formula::Term{1, {factor}}
                                                : Formula::Term{factor, Axis::of(variable)});
  }
  if (formula.terms.empty()) return {0};
  const bool isOneTerm = formula.terms.size() == 1 && formula.terms[0].factor == 1;
  return isOneTerm ? resolve(formula.terms[0].size) : define(std::move(formula));
}

Axis Sizes::product(const Extent& extent) {
  const Extent factors = resolve(extent);
  if (factors.size() == 1) return factors[0];
  Formula formula{.multiplies = true};
  for (const Axis& axis : factors) formula.terms.push_back({1, axis});
  return define(std::move(formula));
}

Axis Sizes::quotient(Axis size, int64_t divisor) {
  return define({.terms = {{1, resolve(size)}, {1, {divisor - 1}}}, .divisor = divisor});
}

void Sizes::finish(Signature& signature) {
  for (const State& state : states_) {
    numbers_.push_back(static_cast<int>(signature.variables.size()));
    if (state.sameAs != kNone || state.isFixed) continue;
    signature.variables.push_back(state.range);
    signature.example.push_back(state.value);
  }
  for (Formula formula : formulas_) {
    for (Formula::Term& term : formula.terms) term.size = finished(term.size);
    formula.result = finished(formula.result);
    signature.formulas.push_back(std::move(formula));
  }
}

Axis Sizes::finished(Axis axis) const {
  axis = resolve(axis);
  if (!axis.isFixed()) axis.variable = numbers_[axis.variable];
  return axis;
}

}  // namespace recfuse::rows
