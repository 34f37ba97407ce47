// The best items that one query has met so far.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

namespace recfuse::rows {

// It collects those that pass a bar, and raises the bar whenever it is full. A NaN is the best
// score, as in torch, and of equal scores the first item wins.
class Shortlist {
 public:
  static int64_t roomFor(int64_t count) { return 2 * count + 16; }

  Shortlist() = default;
  Shortlist(uint64_t* room, int64_t count) : ranks_(room), count_(count) {}

  // Later items that are not over it cannot be among the best. NaN at first, which all are over.
  float bar() const { return bar_; }

  void add(float score, int64_t item) {
    const auto bits = std::bit_cast<uint32_t>(score + 0.0F);
    const uint32_t order =
        std::isnan(score) ? UINT32_MAX : bits ^ (bits >> 31 != 0 ? UINT32_MAX : kSign);
    addRank(uint64_t{order} << 32 | (UINT32_MAX - item));
  }
  void addRank(uint64_t rank) {
    ranks_[size_++] = rank;
    if (size_ == roomFor(count_)) trim();
  }
  // In any order.
  std::span<const uint64_t> best() {
    trim();
    return {ranks_, static_cast<size_t>(size_)};
  }
  // In order, each with the bits of its score above its item.
  void write(int64_t* out) {
    trim();
    std::sort(ranks_, ranks_ + size_, std::greater());
    for (int64_t i = 0; i < size_; ++i)
      out[i] =
          static_cast<int64_t>(uint64_t{bitsOfScore(ranks_[i])} << 32 | (~ranks_[i] & UINT32_MAX));
  }

 private:
  static constexpr uint32_t kSign = 1U << 31;

  static uint32_t bitsOfScore(uint64_t rank) {
    const auto order = static_cast<uint32_t>(rank >> 32);
    return order ^ ((order & kSign) != 0 ? kSign : UINT32_MAX);
  }

  // std::nth_element spends most of its time on branches that cannot be foreseen, so it only
  // finishes.
  void trim() {
    constexpr int kMostRounds = 12;
    constexpr int64_t kFew = 6;
    if (size_ <= count_) return;
    uint64_t* first = ranks_;
    uint64_t* end = ranks_ + size_;
    uint64_t* const lastKept = ranks_ + count_ - 1;
    for (int round = 0; round < kMostRounds && end - first > kFew; ++round) {
      const auto [low, high] = std::minmax({first[0], end[-1]});
      const uint64_t pivot = std::clamp(first[(end - first) / 2], low, high);
      uint64_t* split = first;
      for (uint64_t* next = first; next < end; ++next) {
        std::swap(*next, *split);
        split += *split >= pivot ? 1 : 0;
      }
      (split > lastKept ? end : first) = split;
    }
    std::nth_element(first, lastKept, end, std::greater());
    size_ = count_;
    bar_ = std::bit_cast<float>(bitsOfScore(*lastKept));
  }

  uint64_t* ranks_ = nullptr;
  int64_t count_ = 0;
  int64_t size_ = 0;
  float bar_ = NAN;
};

}  // namespace recfuse::rows
