// Padding is a run of steps that are copies of each other, at either end of a history. A program
// keeps one row for such a run, and counts it as often as it occurs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace recfuse::rows {

// The first and the last step that differs from the one before it.
struct Span {
  int64_t first = INT64_MAX;
  int64_t last = 0;

  void add(int64_t from, int64_t to, int64_t steps) {
    from = std::max<int64_t>(from, 1);
    to = std::min(to, steps - 1);
    if (from > to) return;
    first = std::min(first, from);
    last = std::max(last, to);
  }
  int64_t runCount() const { return last == 0 ? 1 : last - first + 2; }
  int64_t runOf(int64_t step) const {
    return last == 0 ? 0 : std::clamp(step, first - 1, last) - (first - 1);
  }
};

// The runs of some rows of the batch, along one axis.
struct Runs {
  std::vector<int32_t> first;  // for each row of the batch, and the end
  std::vector<int32_t> owner;
  std::vector<int32_t> shared;  // the run that holds the same step of what is computed once
  std::vector<int64_t> position;
  std::vector<float> count;

  int64_t size() const { return first.back(); }

  void reset(int64_t capacity) {
    first.assign(1, 0);
    if (std::ssize(owner) >= capacity) return;
    owner.resize(capacity);
    shared.resize(capacity);
    position.resize(capacity);
    count.resize(capacity);
  }

  void addRow(const Span& span, const Span& once, int64_t steps) {
    const int64_t start = size();
    const int64_t runs = span.runCount();
    for (int64_t i = 0; i < runs; ++i) {
      position[start + i] = i == 0 ? 0 : span.first + i - 1;
      owner[start + i] = static_cast<int32_t>(first.size() - 1);
      shared[start + i] = static_cast<int32_t>(once.runOf(position[start + i]));
      count[start + i] = 1;
    }
    count[start] = static_cast<float>(span.first);
    count[start + runs - 1] = static_cast<float>(steps - span.last);
    first.push_back(static_cast<int32_t>(start + runs));
  }
};

}  // namespace recfuse::rows
