// What the kernels of matrix products take.
#pragma once

#include "ops/rows/cpu/kernels/row_jobs.h"

namespace recfuse::rows {

// Panels hold whole vectors. Fewer columns than this are not packed in panels, but one by one.
inline constexpr int64_t kNarrowProduct = 8;

// The panels of this much of the depth lie together, so that the rows which they all read stay in
// the cache.
inline constexpr int64_t kDepthBlock = 512;

struct PanelShape {
  int64_t lanes;
  int64_t vectors;

  // The columns are shared out evenly, so that no panel is much narrower than the others.
  int64_t countFor(int64_t width) const {
    return (width + lanes * vectors - 1) / (lanes * vectors);
  }
  int64_t padded(int64_t width) const { return (width + lanes - 1) / lanes * lanes; }
  int64_t startOf(int64_t panel, int64_t width) const {
    return (width + lanes - 1) / lanes * panel / countFor(width) * lanes;
  }
};

// A multiple of the rows in each tile of a product.
inline constexpr int64_t kWholeTiles = 24;

// How a kernel adds the products of 32 bits of an input with 32 bits of weights to a sum.
enum class Dot : uint8_t {
  Bytes,       // in pairs that would saturate at 16 bits
  FusedBytes,  // VNNI
  Halves,      // bfloat16, widened
  FusedHalves,
};
constexpr bool takesBytes(Dot dot) { return dot <= Dot::FusedBytes; }

// Of the inputs that a rounded product has had. Threads add to it atomically.
struct InputCounts {
  int64_t all = 0;
  int64_t nonzero = 0;
  int64_t outliers = 0;
};

// Weight (k, j) is about factors[k] * scales[j] * its level.
struct RoundedWeights {
  Dot dot;
  // Panel by panel, and for each column, 32 bits of the depth at a time.
  const char* levels;
  const float* factors;  // zeros follow, up to roundedDepth()
  const float* scales;
  const float* levelSums;  // of each column
  InputCounts* counts;     // or null
};

// The kernel rounds this many rows at a time, each up to a whole number of lines.
inline constexpr int64_t kRoundedRows = 96;
constexpr int64_t roundedDepth(int64_t depth) { return (depth + 63) / 64 * 64; }
// For the levels and the outliers of those rows, and one more of floats.
constexpr int64_t scratchBytes(int64_t depth) {
  return roundedDepth(depth) * (kRoundedRows * 6 + 4);
}

// With factors, the kernel writes out this many rows at a time, and the weights of one panel.
inline constexpr int64_t kWrittenRows = 48;
constexpr int64_t scratchBytesWithFactors(int64_t depth) {
  return roundedDepth(depth) * (kWrittenRows + 64) * 4;
}

struct Weights {
  // If it has panels, a float follows them, which is 0 if all are finite.
  const float* packed;
  int64_t depth;
  // Of the input, along the depth. It is 1 for a narrow product, and for one that is `alone`.
  int64_t inStride;
  int64_t firstPanel;
  int64_t endPanel;
  // Null, or the means, scales and shifts of a batch norm, `width` of each.
  const float* statistics;
  int64_t width;
  int addends;
  // The last so many of the depth are the input's first, times the operand after the addends.
  int64_t factors;
  bool relu;
  bool infinityIsNan;
  bool isMasked;
  bool neededIf;
  // Whether the request has no other row for this step, whose sum could then round otherwise.
  bool alone;
  // If given, `packed` serves only the outliers among the inputs. `inStride` is then 1.
  const RoundedWeights* rounded;
  char* scratch;
};

RECFUSE_SIMD_FUNCTION(panelShape, PanelShape());
// in[0] times the weights, plus the addends after it. If a mask follows those, rows where it is not
// `neededIf` become zeros.
RECFUSE_SIMD_FUNCTION(multiplyPacked, void(const RowJob& job, const Weights& weights));
// The same, for weights with factors and a depth of one block. Each row of the job is one group.
RECFUSE_SIMD_FUNCTION(multiplyWithFactors, void(const RowJob& job, const Weights& weights));
// Within each row, `matrices` products. The rows of in[1] are `stride` apart, and are read up to a
// multiple of kPaddedColumns.
inline constexpr int64_t kPaddedColumns = 16;
RECFUSE_SIMD_FUNCTION(multiplyWithinRows, void(const RowJob& job, int64_t matrices, int64_t depth,
                                               int64_t stride, int64_t inStride));

}  // namespace recfuse::rows
