// The inner loops of attention, recurrence and scoring.
#include <initializer_list>

#include "ops/rows/cpu/kernels/math_lanes.h"
#include "ops/rows/cpu/kernels/sequence_jobs.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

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

void turnMatrix(const FloatRows& in, int64_t rows, int64_t columns, float* out, int64_t outStride) {
  using Four = Vector<float, 4>;
  const int64_t stride = in.stride;
  const int64_t wholeColumns = columns / 4 * 4;
  for (int64_t row = 0; row < rows; row += 4) {
    const float* from = in.data + row * stride;
    const int64_t left = rows - row;
    for (int64_t at = 0; at < wholeColumns; at += 4) {
      const auto read = [&](int64_t i) {
        return i < left ? load<Four>(from + i * stride + at) : Four{};
      };
      const auto low = [](Four a, Four b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
      const auto high = [](Four a, Four b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
      const Four evens[] = {low(read(0), read(2)), high(read(0), read(2))};
      const Four odds[] = {low(read(1), read(3)), high(read(1), read(3))};
      for (int64_t i = 0; i < 2; ++i) {
        store(out + (at + 2 * i) * outStride + row, low(evens[i], odds[i]));
        store(out + (at + 2 * i + 1) * outStride + row, high(evens[i], odds[i]));
      }
    }
    for (int64_t at = wholeColumns; at < columns; ++at) {
      for (int64_t i = 0; i < 4; ++i)
        out[at * outStride + row + i] = i < left ? from[i * stride + at] : 0;
    }
  }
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
