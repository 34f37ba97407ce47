// What is known of all the elements of a value.
#pragma once

#include <algorithm>
#include <cmath>

namespace recfuse::rows {

struct Interval {
  double least = -INFINITY;
  double most = INFINITY;
  bool mayBeNan = true;

  static Interval between(double least, double most) { return {least, most, false}; }
  static Interval within(double magnitude) {
    return std::isfinite(magnitude) ? between(-magnitude, magnitude) : Interval{};
  }
  static Interval at(double point) {
    return std::isnan(point) ? Interval{} : between(point, point);
  }

  bool isPoint() const { return !mayBeNan && least == most; }
  bool isZero() const { return isPoint() && least == 0; }
  bool holdsZero() const { return least <= 0 && most >= 0; }
  bool isFinite() const { return std::isfinite(magnitude()); }
  double magnitude() const { return mayBeNan ? INFINITY : std::max(-least, most); }
  Interval joinedWith(const Interval& other) const {
    return {std::min(least, other.least), std::max(most, other.most), mayBeNan || other.mayBeNan};
  }
};

}  // namespace recfuse::rows
