// The axes of a value.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>
#include <stdexcept>

namespace recfuse::rows {

inline constexpr int kNone = -1;

// Why calls or a request are left to torch. Any other exception is a fault of ours.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Declined(otherwise);
}

// Its size is a fixed width, or a variable that each request gives a value.
struct Axis {
  int64_t width = 1;
  int variable = kNone;
  // No op reads across a batch.
  bool isBatch = false;
  int history = kNone;

  static Axis of(int variable) { return {0, variable}; }

  auto operator<=>(const Axis&) const = default;
  bool isFixed() const { return variable == kNone; }
  bool isOne() const { return isFixed() && width == 1; }
  // A row is one position of each of the other axes.
  bool isInRow() const { return !isBatch && history == kNone; }
  int64_t sizeFor(std::span<const int64_t> variables) const {
    return isFixed() ? width : variables[variable];
  }
};

using Axes = c10::SmallVector<Axis, 4>;

}  // namespace recfuse::rows
