// What the steps that walk along an axis are given.
#pragma once

#include <cstring>
#include <memory>

#include "ops/rows/cpu/kernels/sequence_jobs.h"
#include "ops/rows/cpu/schedule/schedule.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

// It never leaves a stage: the row that it is said of is computed again, in full.
inline constexpr Obstacle kNeedsAll = "a row needs all its positions";

struct Window {
  int64_t start = INT64_MAX;
  int64_t end = 0;

  int64_t size() const { return std::max<int64_t>(end - start, 0); }
  bool holds(const Window& part) const {
    return part.size() == 0 || (part.start >= start && part.end <= end);
  }
  void add(const Window& part) {
    if (part.size() > 0) *this = {std::min(start, part.start), std::max(end, part.end)};
  }
};

// Where the positions of one operand lie, for one row of the batch. Within a window they are
// `stride` bytes apart. Those outside it may share a row.
struct Track {
  char* first;
  int64_t stride;
  int64_t shift;
  int64_t last;
  const int32_t* offsets;
  int64_t elementSize;

  template <class T = float>
  T* at(int64_t position, int64_t group = 0) const {
    return reinterpret_cast<T*>(first + std::clamp<int64_t>(position + shift, 0, last) * stride +
                                offsets[group] * elementSize);
  }
  FloatRows rowsFrom(int64_t position, int64_t group) const {
    return {at(position, group), stride / 4};
  }
  // Whether those positions, which lie within the window, start with the same element.
  bool isUniform(const Window& positions, int64_t group) const {
    const char* start = at<char>(positions.start, group);
    const auto repeats = [&](auto bytes) {
      for (int64_t i = 1; stride != 0 && i < positions.size(); ++i) {
        if (std::memcmp(start + i * stride, start, bytes) != 0) return false;
      }
      return true;
    };
    return elementSize == 4   ? repeats(std::integral_constant<size_t, 4>())
           : elementSize == 8 ? repeats(std::integral_constant<size_t, 8>())
                              : repeats(elementSize);
  }
};

// Memory for the work of one step. A thread keeps it for the next, unless it has grown large.
class Scratch {
 public:
  Scratch() : blocks_(blocksOfThread()) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    constexpr int64_t kMostKeptLines = int64_t{1} << 16;
    for (size_t i = 0; i < taken_; ++i) {
      if (blocks_[i].lines > kMostKeptLines) blocks_[i] = {};
    }
  }

  template <class T>
  T* take(int64_t count) {
    if (taken_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[taken_++];
    const auto lines = count * static_cast<int64_t>(sizeof(T)) / 64 + 1;
    if (block.lines < lines) block = {std::make_unique_for_overwrite<Line[]>(lines), lines};
    return reinterpret_cast<T*>(block.data.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Block {
    std::unique_ptr<Line[]> data;
    int64_t lines = 0;
  };
  // So a thread may have only one Scratch at a time.
  static std::vector<Block>& blocksOfThread() {
    static thread_local std::vector<Block> blocks;
    return blocks;
  }

  std::vector<Block>& blocks_;
  size_t taken_ = 0;
};

inline int64_t paddedColumns(int64_t count) {
  return (count + kPaddedColumns - 1) / kPaddedColumns * kPaddedColumns;
}

inline TableRows rowsOf(const Binding& binding, const Table& table) {
  const at::Tensor& tensor = *binding.tensors[table.source];
  return {binding.data[table.source], tensor.sizes()[0],
          tensor.strides()[0] * tensor.element_size(), table.type, table.fbgemmWidth > 0};
}

}  // namespace recfuse::rows
