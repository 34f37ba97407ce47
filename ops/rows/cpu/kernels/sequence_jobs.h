// What the kernels of attention, recurrence and scoring take. Strides are in floats.
#pragma once

#include "ops/rows/cpu/kernels/row_jobs.h"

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
// Returns the least of the rows' maxima. If `isSafe`, a row of minus infinities gives zeros.
RECFUSE_SIMD_FUNCTION(softmaxRows, float(const FloatRows& in, float* out, int64_t rows,
                                         int64_t width, bool isSafe));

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

}  // namespace recfuse::rows
