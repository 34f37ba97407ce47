// The inner loops of attention, recurrence and scoring.
#include <initializer_list>

#include "ops/rows/cpu/kernels/math_lanes.h"
#include "ops/rows/cpu/kernels/sequence_jobs.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

// Lane i of the result is the sum of the lanes of sums[i]. Each level adds neighbours, and halves
// the number of vectors.
template <int Count = kFloatLanes>
RECFUSE_INLINE Floats sumEach(Floats* sums) {
  if constexpr (Count == 1) {
    return sums[0];
  } else {
#pragma GCC unroll 8
    for (int64_t i = 0; i < Count / 2; ++i) {
      const Floats a = sums[2 * i];
      const Floats b = sums[2 * i + 1];
#if RECFUSE_VECTOR_BYTES == 64
      sums[i] =
          __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30) +
          __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
#elif RECFUSE_VECTOR_BYTES == 32
      sums[i] = __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14) +
                __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15);
#else
      sums[i] =
          __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
#endif
    }
    return sumEach<Count / 2>(sums);
  }
}

template <class Visit>
RECFUSE_INLINE void forEachVector(int64_t width, const Visit& visit) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) visit(at, kLanes);
  if (at < width) visit(at, width - at);
}

// With kLanes rows, four at a time, which is as many addresses as stay in registers.
template <bool Streams>
RECFUSE_INLINE Floats dotWithLanes(const float* vector, const float* row, int64_t stride,
                                   int64_t depth) {
  constexpr int64_t kBytesAhead = 4096;
  Floats quarters[kLanes / 4];
#pragma GCC unroll 4
  for (Floats& quarter : quarters) {
    Floats sums[4] = {};
    forEachVector(depth, [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      const auto read = [&](const float* from) {
        return count == kLanes ? load<Floats>(from) : loadFirst(from, count);
      };
      const Floats own = read(vector + at);
      if constexpr (Streams)
        prefetchBytes<4 * kVectorBytes>(reinterpret_cast<const char*>(row), kBytesAhead + at * 16);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] = addProduct(read(row + i * stride + at), own, sums[i]);
    });
    quarter = sumEach<4>(sums);
    row += 4 * stride;
  }
  return sumEach<kLanes / 4>(quarters);
}

}  // namespace

void dotWithRows(const float* vector, const FloatRows& rows, int64_t count, int64_t depth,
                 float* out, bool streams) {
  const int64_t stride = rows.stride;
  if (count < kLanes) {
    for (int64_t i = 0; i < count; ++i) {
      Floats sum{};
      forEachVector(depth, [&](int64_t at, int64_t lanes) {
        sum = addProduct(loadFirst(rows.data + i * stride + at, lanes),
                         loadFirst(vector + at, lanes), sum);
      });
      // In the order of the others, so that it does not matter where a block ends.
      for (int lanes = kLanes; lanes > 1; lanes /= 2) {
        Floats pair[] = {sum, sum};
        sum = sumEach<2>(pair);
      }
      out[i] = sum[0];
    }
    return;
  }
  for (int64_t next = 0; next < count; next += kLanes) {
    const int64_t first = next + kLanes <= count ? next : count - kLanes;
    const float* row = rows.data + first * stride;
    store(out + first, streams ? dotWithLanes<true>(vector, row, stride, depth)
                               : dotWithLanes<false>(vector, row, stride, depth));
  }
}

float softmaxRows(const FloatRows& in, float* out, int64_t rows, int64_t width, bool isSafe) {
  constexpr float kHidden = -__builtin_inff();
  float least = __builtin_inff();
  for (int64_t row = 0; row < rows; ++row, out += width) {
    const auto scoresAt = [from = in.data + row * in.stride](int64_t at, int64_t count) {
      const Floats scores = loadFirst(from + at, count);
      return count == kLanes                             ? scores
             : laneNumbers() < static_cast<float>(count) ? scores
                                                         : all(kHidden);
    };
    // A NaN is lost here, and comes back with its exponential.
    const auto higher = [](auto a, auto b) { return a > b ? a : b; };
    Floats highest = all(kHidden);
    forEachVector(
        width, [&](int64_t at, int64_t count) { highest = higher(scoresAt(at, count), highest); });
    const float most = acrossLanes(highest, higher);
    least = most < least ? most : least;
    const bool seesNothing = isSafe && most == kHidden;
    Floats total{};
    forEachVector(width, [&](int64_t at, int64_t count) {
      const Floats powers = exponential(scoresAt(at, count) - (seesNothing ? 0 : most));
      total += powers;
      storeFirst(out + at, powers, count);
    });
    const float sum = sumOfLanes(total);
    const float scale = seesNothing ? sum : 1 / sum;
    forEachVector(width, [&](int64_t at, int64_t count) {
      storeFirst(out + at, loadFirst(out + at, count) * scale, count);
    });
  }
  return least;
}

void advanceGru(const CellJob& shared) {
  const CellJob job = shared;
  forEachVector(job.width, [&](int64_t at, int64_t count) {
    const auto part = [&](const float* row, int gate) {
      return loadFirst(row + gate * job.width + at, count);
    };
    const Floats reset = sigmoid(part(job.gates, 0) + part(job.recurrent, 0));
    const Floats kept = sigmoid(part(job.gates, 1) + part(job.recurrent, 1));
    const Floats fresh =
        hyperbolicTangent(addProduct(reset, part(job.recurrent, 2), part(job.gates, 2)));
    const Floats next = addProduct(part(job.state, 0) - fresh, kept, fresh);
    storeFirst(job.state + at, next, count);
    storeFirst(job.out + at, next, count);
  });
}

void advanceLstm(const CellJob& shared) {
  const CellJob job = shared;
  forEachVector(job.width, [&](int64_t at, int64_t count) {
    const auto part = [&](const float* row, int gate) {
      return loadFirst(row + gate * job.width + at, count);
    };
    const auto gate = [&](int which) {
      return part(job.gates, which) + part(job.recurrent, which);
    };
    const Floats cell = addProduct(sigmoid(gate(1)), part(job.state, 1),
                                   sigmoid(gate(0)) * hyperbolicTangent(gate(2)));
    const Floats output = sigmoid(gate(3)) * hyperbolicTangent(cell);
    for (float* to : {job.state, job.out}) {
      storeFirst(to + at, output, count);
      storeFirst(to + job.width + at, cell, count);
    }
  });
}

// Few pass, and which cannot be foreseen, so the first loop has no branch on that.
int64_t findOverBars(const float* scores, int64_t count, const float* bars, int64_t period,
                     int32_t* found) {
  uint32_t marks[kMostScores / kLanes + 1];
  int64_t marked = 0;
  int64_t bar = 0;
  forEachVector(count, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    const uint32_t over =
        ~lanesAtMost(loadFirst(scores + at, lanes), load<Floats>(bars + bar)) & ((1U << lanes) - 1);
    marks[marked] = static_cast<uint32_t>(at) << 16 | over;
    marked += over != 0 ? 1 : 0;
    bar = bar + kLanes == period ? 0 : bar + kLanes;
  });
  int32_t* next = found;
  for (int64_t i = 0; i < marked; ++i) {
    for (uint32_t over = marks[i] & 0xffff; over != 0; over &= over - 1)
      *next++ = static_cast<int32_t>(marks[i] >> 16) + __builtin_ctz(over);
  }
  return next - found;
}

}  // namespace recfuse::rows::RECFUSE_SIMD
