// What the kernels of attention, recurrence and scoring take. Strides are in floats.
#pragma once

#include "ops/rows/cpu/kernels/product_jobs.h"

namespace recfuse::rows {

struct FloatRows {
  const float* data;
  int64_t stride;
};

// The rows of `right` are read up to a multiple of kPaddedColumns. If `streams`, later rows of
// `left` are fetched meanwhile.
struct MatrixJob {
  FloatRows left;
  FloatRows right;
  float* out;
  int64_t outStride;
  int64_t rows;
  int64_t depth;
  int64_t width;
  bool streams = false;
};
RECFUSE_SIMD_FUNCTION(multiplyMatrices, void(const MatrixJob& job));
// One vector with each of `count` rows. If `streams`, later rows are fetched meanwhile.
RECFUSE_SIMD_FUNCTION(dotWithRows, void(const float* vector, const FloatRows& rows, int64_t count,
                                        int64_t depth, float* out, bool streams));
// Column j of `in` becomes row j of `out`. It has zeros up to a multiple of four.
RECFUSE_SIMD_FUNCTION(turnMatrix, void(const FloatRows& in, int64_t rows, int64_t columns,
                                       float* out, int64_t outStride));

// One position. `gates` and `recurrent` are the products with the input and with the state.
struct CellJob {
  const float* gates;
  const float* recurrent;
  float* state;
  float* out;
  int64_t width;
};
RECFUSE_SIMD_FUNCTION(advanceGru, void(const CellJob& job));
RECFUSE_SIMD_FUNCTION(advanceLstm, void(const CellJob& job));

// So many queries are scored in one pass over the items.
inline constexpr int64_t kPanelQueries = 64;
// Lists the scores that are NaN or over their bar, and returns how many. The bars repeat after
// `period`, a multiple of kPaddedColumns. `found` has room for `count`, which is at most
// kMostScores.
inline constexpr int64_t kMostScores = 96 * kPanelQueries;
RECFUSE_SIMD_FUNCTION(findOverBars, int64_t(const float* scores, int64_t count, const float* bars,
                                            int64_t period, int32_t* found));

// Items in 8 bits, in blocks of one item for each lane. A block has a vector for each four columns,
// and then the items' scales, the norms of their levels, and the norms of their errors.
inline int64_t bytesOfCodes(int64_t depth) { return (depth + 3) / 4 * 4 + 12; }
// Writes the item into its place among `codes`.
RECFUSE_SIMD_FUNCTION(encodeItem, void(const float* row, int64_t depth, char* codes, int64_t item));

// A query in 7 bits, so that two products never overflow 16.
struct QueryCode {
  const int8_t* levels;
  float scale;
  int32_t levelSum;
  float norm;
  float error;
};
// No dot product in float32 with one of the `count` items at `codes` is above its bound, unless
// that is NaN. It writes whole vectors.
RECFUSE_SIMD_FUNCTION(boundDots, void(const QueryCode& query, const char* codes, int64_t count,
                                      int64_t depth, float* bounds));

}  // namespace recfuse::rows
