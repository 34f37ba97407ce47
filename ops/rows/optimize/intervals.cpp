#include "ops/rows/optimize/intervals.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cfloat>

namespace recfuse::rows {
namespace {

constexpr double kLargestInteger = 0x1p63;
// Past this, doubles do not hold each integer.
constexpr double kExactIntegers = 0x1p53;

// Rounding keeps the order, so the ends may be rounded as the elements are.
Interval inType(Interval own, Number type) {
  if (type == Number::F32) {
    for (double* end : {&own.least, &own.most})
      *end = std::abs(*end) > 0x1.ffffffp127
                 ? *end * INFINITY
                 : static_cast<float>(std::clamp<double>(*end, -FLT_MAX, FLT_MAX));
    return own;
  }
  const double most = type == Number::I64 ? kExactIntegers : INT32_MAX;
  return own.magnitude() < most ? own : Interval::between(-kLargestInteger, kLargestInteger);
}

template <class Narrow>
Interval withEndsAs(const Interval& floats) {
  const auto round = [](double end) -> float { return Narrow(static_cast<float>(end)); };
  return {round(floats.least), round(floats.most), floats.mayBeNan};
}

Interval added(const Interval& a, const Interval& b) {
  const bool cancels =
      (a.most == INFINITY && b.least == -INFINITY) || (a.least == -INFINITY && b.most == INFINITY);
  return cancels ? Interval{}
                 : Interval{a.least + b.least, a.most + b.most, a.mayBeNan || b.mayBeNan};
}

Interval negated(const Interval& a) { return {-a.most, -a.least, a.mayBeNan}; }

Interval truth(bool mayHold, bool mayFail) {
  return Interval::between(mayFail ? 0 : 1, mayHold ? 1 : 0);
}

Interval compared(Operation operation, const Interval& a, const Interval& b) {
  const bool nan = a.mayBeNan || b.mayBeNan;
  const bool mayMeet = a.least <= b.most && b.least <= a.most;
  const bool mayDiffer = !a.isPoint() || !b.isPoint() || a.least != b.least;
  switch (operation) {
    case Operation::Less: return truth(a.least < b.most, nan || a.most >= b.least);
    case Operation::AtMost: return truth(a.least <= b.most, nan || a.most > b.least);
    case Operation::Equal: return truth(mayMeet, mayDiffer);
    default: return truth(mayDiffer, mayMeet);
  }
}

// For a function that rises, from `first` on. The kernels may be a little off.
Interval rising(const Interval& a, double (*function)(double), double first = -INFINITY) {
  constexpr double kSlack = 1e-5;
  if (a.least < first) return {};
  const auto widened = [&](double end, double sign) {
    const double value = function(end);
    return std::isfinite(value) ? value + sign * kSlack * std::abs(value) : value;
  };
  const double least = widened(a.least, -1);
  return {std::abs(least) < FLT_MIN && least > 0 ? 0 : least, widened(a.most, 1), a.mayBeNan};
}

Interval mapped(Operation operation, std::span<const Interval> x) {
  const Interval& a = x[0];
  const bool nan = std::ranges::any_of(x, &Interval::mayBeNan);
  switch (operation) {
    case Operation::Add:
    case Operation::AddInOrder: return added(a, x[1]);
    case Operation::Sub: return added(a, negated(x[1]));
    case Operation::Mul: return productOf(a, x[1]);
    case Operation::Div:
      return x[1].holdsZero() || !x[1].isFinite()
                 ? Interval{}
                 : productOf(a, Interval::between(1 / x[1].most, 1 / x[1].least));
    case Operation::Remainder: return Interval::between(0, x[1].most - 1);
    case Operation::Max: return {std::max(a.least, x[1].least), std::max(a.most, x[1].most), nan};
    case Operation::Min: return {std::min(a.least, x[1].least), std::min(a.most, x[1].most), nan};
    case Operation::Less:
    case Operation::AtMost:
    case Operation::Equal:
    case Operation::Unequal: return compared(operation, a, x[1]);
    case Operation::Prelu: return a.joinedWith(productOf(a, x[1]));
    case Operation::Where: return a.isZero() ? x[2] : a.holdsZero() ? x[1].joinedWith(x[2]) : x[1];
    case Operation::MulAdd: return added(inType(productOf(a, x[1]), Number::F32), x[2]);
    case Operation::Relu: return {std::max(a.least, 0.0), std::max(a.most, 0.0), nan};
    case Operation::Abs:
      return {std::max({a.least, -a.most, 0.0}), std::max(-a.least, a.most), nan};
    case Operation::RoundToHalf: return withEndsAs<c10::Half>(a);
    case Operation::RoundToBfloat16: return withEndsAs<c10::BFloat16>(a);
    case Operation::Sqrt: return rising(a, std::sqrt, 0);
    case Operation::Exp: return rising(a, std::exp);
    case Operation::Expm1: return rising(a, std::expm1);
    case Operation::Log: return rising(a, std::log, 0);
    case Operation::Log1p: return rising(a, std::log1p, -1);
    case Operation::Tanh:
    case Operation::Erf: return {-1, 1, nan};
    case Operation::Sigmoid: return {0, 1, nan};
    case Operation::Gelu:
    case Operation::Silu:
      return a.isFinite() ? Interval::between(-1, std::max(a.most, 0.0)) : Interval{};
    default: return {};
  }
}

}  // namespace

Interval mapIntervals(Operation operation, std::span<const Interval> operands, Number type) {
  const Interval result = mapped(operation, operands);
  // These give one of their operands, so an integer cannot wrap.
  const bool chooses =
      operation == Operation::Max || operation == Operation::Min || operation == Operation::Where;
  return chooses ? result : inType(result, type);
}

Interval castInterval(const Interval& interval, Number from, Number to) {
  const bool truncates = (from == Number::F32 || from == Number::F64) && to != Number::F32;
  return inType(
      truncates ? Interval{std::trunc(interval.least), std::trunc(interval.most), interval.mayBeNan}
                : interval,
      to);
}

Interval productOf(const Interval& a, const Interval& b) {
  const auto hasInfinity = [](const Interval& x) {
    return std::isinf(x.least) || std::isinf(x.most);
  };
  if ((a.holdsZero() && hasInfinity(b)) || (b.holdsZero() && hasInfinity(a))) return {};
  const auto [least, most] =
      std::minmax({a.least * b.least, a.least * b.most, a.most * b.least, a.most * b.most});
  return {least, most, a.mayBeNan || b.mayBeNan};
}

Interval sumOf(const Interval& terms, double count) {
  constexpr double kRounding = 1.01;
  const Interval all =
      inType(productOf(terms, Interval::between(0, count * kRounding)), Number::F32);
  return all.isFinite() ? all : Interval{};
}

Interval sharesOf(const Interval& scores, bool mayAllBeHidden) {
  return {0, 1, scores.mayBeNan || scores.most == INFINITY || mayAllBeHidden};
}

}  // namespace recfuse::rows
