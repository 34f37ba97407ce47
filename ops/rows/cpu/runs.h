// Padding is a run of equal positions, at either end of a history. A program keeps one row for such
// a run, and counts it as often as it occurs. Each position in between is a run by itself.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/rows/cpu/sequences/tracks.h"

namespace recfuse::rows {

// The first and the last position that differs from the one before it.
struct Changes {
  int64_t first = INT64_MAX;
  int64_t last = 0;
  // The positions that are computed for their own sake.
  Window window;

  void add(int64_t from, int64_t to, int64_t length) {
    from = std::max<int64_t>(from, 1);
    to = std::min(to, length - 1);
    if (from > to) return;
    first = std::min(first, from);
    last = std::max(last, to);
  }
  // Looks inwards from both ends, as far as no change is known.
  template <class Differs>
  void scan(int64_t length, const Differs& differs) {
    int64_t to = length - 1;
    while (to > last && !differs(to)) --to;
    int64_t from = 1;
    while (from < std::min(to, first) && !differs(from)) ++from;
    add(from, to, length);
  }
  int64_t runCount(int64_t length) const {
    return last == 0 ? std::min<int64_t>(length, 1) : last - first + 2;
  }
  int64_t runOf(int64_t position) const {
    return last == 0 ? 0 : std::clamp(position, first - 1, last) - (first - 1);
  }
};

// The runs of some rows of the batch, along one history.
struct Runs {
  std::vector<int32_t> first;  // for each row of the batch, and the end
  // For each row, the positions in its first run and in its last. The others have one.
  std::vector<int32_t> counts;
  std::vector<int64_t> owner;
  // The run that holds the same position of what is computed once, if that has several.
  std::vector<int64_t> shared;
  std::vector<int64_t> position;
  std::vector<Window> windows;  // for each row of the batch

  int64_t size() const { return first.back(); }

  // Where each run starts, in rows that hold all positions.
  const int64_t* placesIn(int64_t rowStride, int64_t positionStride,
                          std::vector<int64_t>& room) const {
    room.resize(owner.size());
    for (size_t row = 0; row + 1 < first.size(); ++row) {
      const int64_t start = first[row];
      const int64_t end = first[row + 1];
      if (start == end) continue;
      room[start] = static_cast<int64_t>(row) * rowStride;
      int64_t place = room[start] + position[std::min(start + 1, end - 1)] * positionStride;
      for (int64_t i = start + 1; i < end; ++i, place += positionStride) room[i] = place;
    }
    return room.data();
  }

  // The runs of each row that reach into a part of the history, and how far they do.
  RunCounts within(Window part, int64_t length, std::vector<int32_t>& room) const {
    const int64_t rows = std::ssize(first) - 1;
    room.assign(4 * rows, 0);
    part.end = std::min(part.end, length);
    for (int64_t row = 0; part.size() > 0 && row < rows; ++row) {
      const int64_t last = first[row + 1] - first[row] - 1;
      const int64_t shift = counts[2 * row] - 1;
      for (const int64_t side : {0, 1}) {
        const int64_t run =
            std::clamp<int64_t>((side == 0 ? part.start : part.end - 1) - shift, 0, last);
        const Window own{std::max(part.start, run == 0 ? 0 : run + shift),
                         std::min(part.end, run == last ? length : run + shift + 1)};
        room[side * rows + row] = static_cast<int32_t>(first[row] + run + side);
        room[2 * (rows + row) + side] = static_cast<int32_t>(own.size());
      }
    }
    return {room.data(), room.data() + rows, room.data() + 2 * rows, false};
  }

  void reset(int64_t capacity) {
    first.assign(1, 0);
    counts.clear();
    windows.clear();
    if (std::ssize(owner) >= capacity) return;
    owner.resize(capacity);
    shared.resize(capacity);
    position.resize(capacity);
  }

  void addRow(const Changes& changes, const Changes& once, int64_t length) {
    const int64_t start = size();
    const int64_t end = start + changes.runCount(length);
    const int64_t row = std::ssize(first) - 1;
    const int64_t shift = changes.last > 0 ? changes.first - 1 - start : 0;
    for (int64_t i = start; i < end; ++i) {
      owner[i] = row;
      position[i] = i + shift;
    }
    if (end > start) position[start] = 0;
    for (int64_t i = start; once.last > 0 && i < end; ++i) shared[i] = once.runOf(position[i]);
    counts.push_back(static_cast<int32_t>(std::min(changes.first, length)));
    counts.push_back(static_cast<int32_t>(length - changes.last));
    windows.push_back(changes.window);
    first.push_back(static_cast<int32_t>(end));
  }
};

}  // namespace recfuse::rows
