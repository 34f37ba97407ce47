// Softmax along adjacent elements. It takes a group for each lane at a time, since the three passes
// over one short group would each wait for the one before.
#include "ops/rows/cpu/kernels/math_lanes.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

constexpr float kHidden = -__builtin_inff();

// A NaN is lost here, and comes back with its exponential.
RECFUSE_INLINE Floats higher(Floats a, Floats b) { return a > b ? a : b; }

struct Groups {
  const float* from[kLanes];
  float* to[kLanes];
  int64_t count = 0;
};

// For `Count` groups from `first` on. Their last vectors start at `last`, and stay in `tails`.
template <int Count>
RECFUSE_INLINE void sumPowers(const Groups& groups, int64_t first, int64_t last, Floats shifts,
                              Floats* tails, Floats* sums) {
  const auto each = [&](const auto& step) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) step(i, first + i);
  };
  Floats powers[Count];
  each([&](int i, int64_t group) { powers[i] = tails[group] - shifts[group]; });
  exponentiate(powers);
  each([&](int i, int64_t group) { sums[group] = tails[group] = powers[i]; });
  for (int64_t at = 0; at < last; at += kLanes) {
    each([&](int i, int64_t group) {
      powers[i] = load<Floats>(groups.from[group] + at) - shifts[group];
    });
    exponentiate(powers);
    each([&](int i, int64_t group) {
      store(groups.to[group] + at, powers[i]);
      sums[group] += powers[i];
    });
  }
}

// Returns their maxima, and infinity in the other lanes.
Floats softmaxOf(const Groups& groups, int64_t width, bool isSafe, bool hasRoom) {
  const int64_t count = groups.count;
  const int64_t last = (width - 1) / kLanes * kLanes;
  const int64_t rest = width - last;
  const int64_t written = hasRoom ? kLanes : rest;
  const auto isReal = laneNumbers() < static_cast<float>(rest);
  Floats tails[kLanes];
  Floats each[kLanes];
  for (Floats& own : each) own = all(-kHidden);
  for (int64_t i = 0; i < count; ++i) {
    const float* from = groups.from[i];
    tails[i] = isReal ? loadFirst(from + last, rest) : all(kHidden);
    Floats highest = higher(tails[i], all(kHidden));
    for (int64_t at = 0; at < last; at += kLanes)
      highest = higher(load<Floats>(from + at), highest);
    each[i] = highest;
  }
  const Floats maxima = acrossEach(each, [](Floats a, Floats b) { return higher(a, b); });
  const auto seesNothing = maxima == all(isSafe ? kHidden : __builtin_nanf(""));
  const Floats shifts = seesNothing ? Floats{} : maxima;

  int64_t done = 0;
  for (; done + 4 <= count; done += 4) sumPowers<4>(groups, done, last, shifts, tails, each);
  for (; done < count; ++done) sumPowers<1>(groups, done, last, shifts, tails, each);
  const Floats sums = sumEach(each);
  const Floats scales = seesNothing ? sums : 1 / sums;

  for (int64_t i = 0; i < count; ++i) {
    float* to = groups.to[i];
    const Floats scale = all(scales[i]);
    for (int64_t at = 0; at < last; at += kLanes) store(to + at, load<Floats>(to + at) * scale);
    storeFirst(to + last, tails[i] * scale, written);
  }
  return maxima;
}

}  // namespace

float softmaxGroups(const RowJob& shared, bool isSafe, bool hasRoom) {
  const RowJob job = shared;
  const auto lower = [](auto a, auto b) { return a < b ? a : b; };
  Floats least = all(-kHidden);
  Groups groups;
  const auto flush = [&] {
    least = lower(softmaxOf(groups, job.width, isSafe, hasRoom), least);
    groups.count = 0;
  };
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t group = 0; group < job.groups; ++group) {
      groups.from[groups.count] = rowOf(job.in[0], row) + job.in[0].offsets[group];
      groups.to[groups.count] = resultRow(job, row) + group * job.width;
      if (++groups.count == kLanes) flush();
    }
  }
  if (groups.count > 0) flush();
  return acrossLanes(least, lower);
}

}  // namespace recfuse::rows::RECFUSE_SIMD
