// Finds the runs and the window of each row's histories.
#include <cstring>

#include "ops/rows/cpu/stage_runner.h"
#include "ops/rows/ir/element_types.h"

namespace recfuse::rows {
namespace {

constexpr int64_t kShortBag = 16;
constexpr int64_t kBagRunBytes = 160;

Window whereUnlike(const Track& track, Number type, int64_t closed, int64_t length) {
  const auto scan = [&]<class T>(T) {
    const auto isClosed = [&](int64_t position) {
      return static_cast<double>(*track.at<T>(position)) == static_cast<double>(closed);
    };
    Window open{0, length};
    while (open.size() > 0 && isClosed(open.end - 1)) --open.end;
    while (open.size() > 0 && isClosed(open.start)) ++open.start;
    return open;
  };
  return withElementType(type, scan);
}

}  // namespace

void StageRunner::addChanges(const Boundary& boundary, int64_t row, Changes& changes) const {
  const int64_t length = lengths_[boundary.history];
  if (boundary.change.kind == Change::Kind::Everywhere) return changes.add(1, length, length);
  if (boundary.change.kind == Change::Kind::Length) {
    const int64_t* starts = startsOf(boundary.jagged) + row;
    return changes.add(1, starts[1] - starts[0], length);
  }
  // In a short bag that is only summed, padding costs more to find than to compute.
  if (length < kShortBag && stage_.runBytes[boundary.history] <= kBagRunBytes && once_ != nullptr)
    return changes.add(1, length, length);
  const Reference& values = boundary.values;
  const Register& own = schedule_.registers[values.registerId];
  const int64_t size = sizeOf(own.type);
  const int64_t bytes = boundary.width * size;
  const int64_t stride = values.positionStride * size;
  for (const int32_t offset : values.offsets) {
    const char* first = addressOf(own) + row * strideOf(own) + offset * size;
    if (boundary.change.kind == Change::Kind::Threshold) {
      const int64_t position =
          std::min(*reinterpret_cast<const int64_t*>(first), length) + boundary.change.shift;
      return changes.add(position, position, length);
    }
    // The processor does not foresee a scan that runs backwards through each row.
    const auto ahead = reinterpret_cast<uintptr_t>(first) + 4 * strideOf(own) + length * stride;
    for (int64_t back = 64; back <= std::min<int64_t>(length * stride, 512); back += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead - back));  // NOLINT(*-no-int-to-ptr)
    // The compiler inlines a comparison of constant size.
    const auto scan = [&](auto count) {
      changes.scan(length, [=](int64_t position) {
        return std::memcmp(first + position * stride, first + (position - 1) * stride, count) != 0;
      });
    };
    bytes == 4   ? scan(std::integral_constant<size_t, 4>())
    : bytes == 8 ? scan(std::integral_constant<size_t, 8>())
                 : scan(bytes);
  }
}

void StageRunner::addToWindow(const Boundary& boundary, int64_t row, Changes& changes) const {
  const int64_t length = lengths_[boundary.history];
  const Change& change = boundary.change;
  Window& window = changes.window;
  if (change.kind == Change::Kind::Start) return void(window.start = 0);
  if (change.kind == Change::Kind::Changing)
    return window.add({changes.first - 1, changes.last + 1 == length ? length : changes.last});
  const Track track = trackOf(boundary.values, row);
  if (change.kind == Change::Kind::Unlike) {
    const Number type = schedule_.registers[boundary.values.registerId].type;
    return window.add(whereUnlike(track, type, change.shift, length));
  }
  for (int64_t group = 0; group < std::ssize(boundary.values.offsets); ++group) {
    for (const int64_t given : std::span(track.at<int64_t>(0, group), boundary.width)) {
      const int64_t position =
          std::clamp<int64_t>(std::min(given, length) + change.shift, 0, length);
      window.add(change.kind == Change::Kind::Before ? Window{0, position}
                 : change.kind == Change::Kind::From
                     ? Window{position, length}
                     : Window{position, std::min(position + 1, length)});
    }
  }
}

void StageRunner::findChanges(int64_t row) {
  if (once_ != nullptr) changes_ = once_->changes_;
  const auto hasWindow = [&](size_t i) {
    return once_ != nullptr && execution_.program.histories[i].windowedBatch == stage_.batch;
  };
  for (size_t i = 0; i < changes_.size(); ++i) {
    if (hasWindow(i)) changes_[i] = {};
  }
  for (const Boundary& boundary : stage_.boundaries) {
    if (!boundary.change.isOfWindow()) addChanges(boundary, row, changes_[boundary.history]);
  }
  for (const Boundary& boundary : stage_.boundaries) {
    if (boundary.change.isOfWindow()) addToWindow(boundary, row, changes_[boundary.history]);
  }
  for (size_t i = 0; i < changes_.size(); ++i) {
    Window& window = changes_[i].window;
    if (!hasWindow(i) || needsAll(row)) window = {0, lengths_[i]};
    if (window.size() == 0) window = {0, 0};
    if (hasWindow(i)) changes_[i].add(window.start, window.end, lengths_[i]);
  }
}

// Takes as many rows of the batch as have room for their runs.
void StageRunner::findRuns(int64_t end) {
  const size_t histories = changes_.size();
  for (size_t i = 0; i < histories; ++i) space_.runs[i].reset(zones_[i + 1].rows);
  for (rows_ = 0; first_ + rows_ < end; ++rows_) {
    findChanges(rows_);
    for (size_t i = 0; i < histories; ++i) {
      if (space_.runs[i].size() + changes_[i].runCount(lengths_[i]) > zones_[i + 1].rows) return;
    }
    for (size_t i = 0; i < histories; ++i)
      space_.runs[i].addRow(changes_[i], (once_ != nullptr ? once_ : this)->changes_[i],
                            lengths_[i]);
  }
}

}  // namespace recfuse::rows
