// Where the elements of a value lie in each row of a register. A view only changes this.
#pragma once

#include "ops/rows/cpu/schedule/schedule.h"

namespace recfuse::rows {

// Fewer adjacent elements than this cost more to visit than to copy together.
inline constexpr int64_t kShortGroup = 8;

// Indices of dimensions, the outermost first.
using Order = c10::SmallVector<int, 6>;

struct Layout {
  struct Dimension {
    Axis axis;
    // 1 for a batch or a history. A history has a stride only if one row holds all its positions.
    int64_t size = 1;
    int64_t stride = 0;
    // If given, where each position lies. The stride then only orders the dimensions.
    std::shared_ptr<const std::vector<int64_t>> places;

    int64_t placeOf(int64_t position) const {
      return places ? (*places)[position] : position * stride;
    }
    bool hasStride(int64_t wanted) const { return !places && stride == wanted; }
  };
  int registerId = kNone;
  int64_t offset = 0;
  c10::SmallVector<Dimension, 4> dimensions;
  // The steps that make it.
  std::vector<int> writers;

  Dimension& operator[](int i) { return dimensions[i]; }
  const Dimension& operator[](int i) const { return dimensions[i]; }
  int rank() const { return static_cast<int>(dimensions.size()); }

  // The rows that its axes span. Its register has fewer, if it is a repeat.
  Domain domain() const;
  int64_t positionStride() const;
  // The dimensions whose size is not 1, as the IR has them and as they lie.
  Order inOrder() const;
  Order inMemory() const;
  int64_t countOf(c10::ArrayRef<int> order) const;
  int64_t count() const { return countOf(inOrder()); }

  // How many of the last dimensions of `order` lie end to end, or are all one element.
  size_t adjacentIn(c10::ArrayRef<int> order) const;
  size_t repeatedIn(c10::ArrayRef<int> order) const;
  bool isDense(c10::ArrayRef<int> order) const { return adjacentIn(order) == order.size(); }

  // Of each element of those dimensions.
  std::vector<int32_t> offsetsOf(c10::ArrayRef<int> order) const;
  // With the positions of that dimension at these places.
  Layout placed(int dimension, std::vector<int64_t> places) const;
  Layout picked(int dimension, std::span<const int64_t> positions) const;
  // Without the dimensions along which it repeats.
  Layout distinct() const;
  // With the dimensions of `other` where its own axis is 1.
  Layout repeatedAs(const Layout& other) const;
};

Order joined(c10::ArrayRef<int> outer, c10::ArrayRef<int> inner);
Order without(c10::ArrayRef<int> order, c10::ArrayRef<int> dropped);

// Gives all the same axes.
void broadcast(std::span<Layout> all);

}  // namespace recfuse::rows
