// What the kernels of products share. As with lanes.h, only *_simd.cpp files include this.
#pragma once

#include "ops/rows/cpu/kernels/product_jobs.h"
#include "ops/rows/cpu/kernels/row_lanes.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header)
namespace recfuse::rows::RECFUSE_SIMD {

inline constexpr int64_t kBlockRows = 192;

// The rows that take part, wherever they lie.
struct RowBlock {
  const float* in[kBlockRows];
  float* out[kBlockRows];
  const float* addends[2][kBlockRows];
  int64_t rows = 0;
  int addendCount = 0;
  int64_t inStride = 1;  // along the depth
  // If not 0, the rows are what comes from memory, and those this many floats on are needed next.
  int64_t ahead = 0;
};

struct Chunk {
  const float* weights;  // its first row
  int64_t stride;
  int64_t start;  // in the depth; if it is not 0, the result holds a sum so far
  int64_t depth;
  int64_t column;
  int64_t lastLanes;      // of its last vector
  const Weights* ending;  // for the last chunk of a packed product
};

// `panel` is one chunk, or several. It has `width` columns.
void multiplyByPanel(const RowBlock& block, const Chunk& panel, int64_t width);
void multiplyBlock(const RowBlock& block, const RowJob& job, const Weights& weights);
// Whether so many of the inputs are zeros that multiplySparse() is faster.
bool isSparse(const RowBlock& block, const Weights& weights);
// For finite weights, it gives the bits of the dense kernels. Without `ends`, it only adds its sums
// to the results.
void multiplySparse(const RowBlock& block, const Weights& weights, bool ends);
void multiplyRounded(const RowBlock& block, const Weights& weights);

namespace {

constexpr int kPanelVectors = kVectorBytes == 64 ? 4 : 2;
// A chunk of a panel fits the first cache. Summing it from zero also rounds less than one long sum.
constexpr int64_t kChunk = 128;

// A short rest is not worth a chunk.
constexpr int64_t kLongestChunk = kChunk + kChunk / 4 - 1;
RECFUSE_INLINE int64_t chunkOf(int64_t depthLeft) {
  return depthLeft > kLongestChunk ? kChunk : depthLeft;
}
// A row that is alone has too few sums to hide their latency, so that many parts of a chunk take
// turns.
constexpr int kTurns = 4;

RECFUSE_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <int Rows, int Vectors>
RECFUSE_INLINE void storeTile(Floats (&sums)[Rows][Vectors], const RowBlock& block, int64_t first,
                              const Chunk& chunk) {
  const int64_t column = chunk.column;
  const int64_t lastLanes = chunk.lastLanes;
  const auto forEach = [&](const auto& visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) visit(sums[r][v], first + r, v);
    }
  };
  const auto read = [&](const float* row, int v) {
    const float* from = row + column + v * kLanes;
    return v + 1 < Vectors ? load<Floats>(from) : loadFirst(from, lastLanes);
  };
  if (chunk.start > 0)
    forEach([&](Floats& sum, int64_t row, int v) { sum += read(block.out[row], v); });
  if (const Weights* ending = chunk.ending) {
    if (ending->infinityIsNan)
      forEach([&](Floats& sum, int64_t, int) { sum = addProduct(sum, Floats{}, sum); });
    for (int i = 0; i < block.addendCount; ++i)
      forEach([&](Floats& sum, int64_t row, int v) { sum += read(block.addends[i][row], v); });
    if (const float* mean = ending->statistics) {
      const float* scale = mean + ending->width;
      const float* shift = scale + ending->width;
      forEach([&](Floats& sum, int64_t, int v) {
        sum = addProduct(sum - read(mean, v), read(scale, v), read(shift, v));
      });
    }
    if (ending->relu) forEach([&](Floats& sum, int64_t, int) { sum = rectify(sum); });
  }
  float* out[Rows];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) out[r] = block.out[first + r] + column;
  forEach([&](Floats& sum, int64_t row, int v) {
    float* to = out[row - first] + v * kLanes;
    v + 1 < Vectors ? store(to, sum) : storeFirst(to, sum, lastLanes);
  });
}

template <int Vectors>
RECFUSE_INLINE void storeTurns(const Floats (&parts)[kTurns][Vectors], const RowBlock& block,
                               const Chunk& chunk) {
  Floats sums[1][Vectors];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v)
    sums[0][v] = (parts[0][v] + parts[1][v]) + (parts[2][v] + parts[3][v]);
  storeTile(sums, block, 0, chunk);
}

// What a tile fetches meanwhile: a little further at each step of the depth.
struct Ahead {
  uintptr_t address;
  uintptr_t step;
};

RECFUSE_INLINE void fetchAndStep(Ahead& ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
  ahead.address += ahead.step;
}

// The columns of one panel.
struct Panel {
  Panel(int64_t number, int64_t width)
      : column(kShape.startOf(number, width)),
        stride(kShape.startOf(number + 1, width) - column),
        lastLanes(least(width - column - stride + kLanes, kLanes)) {}

  static constexpr PanelShape kShape{kLanes, kPanelVectors};
  int64_t column;
  int64_t stride;
  int64_t lastLanes;
};

// For a count from 1 to Most.
template <int Most, class Body>
RECFUSE_INLINE void withCount(int64_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return withCount<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

template <class Body>
RECFUSE_INLINE void withVectors(int64_t vectors, const Body& body) {
  withCount<kPanelVectors>(vectors, body);
}

}  // namespace
}  // namespace recfuse::rows::RECFUSE_SIMD
// NOLINTEND(misc-anonymous-namespace-in-header)
