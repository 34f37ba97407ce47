// Products in int8 and bfloat16. The sum of a row does not depend on the others in its tile.
#include "ops/rows/cpu/kernels/rounded_rows.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

// The fused forms are in assembly, so that one build of this file serves processors with and
// without them. A set that cannot have one does the same arithmetic in other instructions.
template <Dot Kind>
RECFUSE_INLINE Bits addDot(Bits sum, Bits inputs, Bits weights) {
#ifdef __AVX512F__
  if constexpr (Kind == Dot::FusedBytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
  }
  if constexpr (Kind == Dot::FusedHalves) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
  }
#elif defined(__AVX2__)
  if constexpr (Kind == Dot::FusedBytes) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
    return sum;
  }
#endif
  if constexpr (takesBytes(Kind)) {
    sum += multiplyBytes(inputs, weights);
#ifdef __AVX2__
    asm("" : "+v"(sum));  // or GCC makes all the products first, and spills them
#endif
    return sum;
  }
  const auto floats = [](auto bits) { return __builtin_bit_cast(Floats, bits); };
  const auto first = [&](Bits pair) { return floats(__builtin_bit_cast(Unsigned, pair) << 16); };
  const auto second = [&](Bits pair) { return floats(pair & -0x10000); };
  return __builtin_bit_cast(Bits,
                            addProduct(first(inputs), first(weights),
                                       addProduct(second(inputs), second(weights), floats(sum))));
}

// Some rows of a block, rounded.
struct RoundedRows {
  int64_t first;
  int64_t count;
  const char* levels;
  int64_t stride;
  int64_t steps;  // of 32 bits
  RowScale scales[kRoundedRows];
};

template <Dot Kind, int Rows, int Vectors>
__attribute__((noinline)) void multiplyTile(const RowBlock& block, const RoundedRows& rows,
                                            int64_t row, const Chunk& chunk, Ahead ahead) {
  Bits sums[Rows][Vectors] = {};
  const char* in = rows.levels + row * rows.stride;
  const int64_t stride = rows.stride;
  const float* weights = chunk.weights;
  const char* end = in + rows.steps * 4;
  do {  // NOLINT(cppcoreguidelines-avoid-do-while): GCC spills the sums if the loop may not run
    Bits columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = load<Bits>(weights + v * kLanes);
    if constexpr (Rows > 1) fetchAndStep(ahead);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Bits inputs = Bits{} + load<int32_t>(in + r * stride);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = addDot<Kind>(sums[r][v], inputs, columns[v]);
    }
    weights += Vectors * kLanes;
    in += 4;
  } while (in < end);

  const RoundedWeights& rounded = *chunk.ending->rounded;
  Floats results[Rows][Vectors];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    const RowScale scale = rows.scales[row + r];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const int64_t column = chunk.column + v * kLanes;
      if constexpr (takesBytes(Kind)) {
        results[r][v] = addProduct(all(-scale.zeroLevel), load<Floats>(rounded.levelSums + column),
                                   __builtin_convertvector(sums[r][v], Floats)) *
                        (load<Floats>(rounded.scales + column) * scale.step);
      } else {
        results[r][v] = __builtin_bit_cast(Floats, sums[r][v]);
      }
    }
  }
  storeTile(results, block, rows.first + row, chunk);
}

template <Dot Kind, int Vectors>
void multiplyPanel(const RowBlock& block, const RoundedRows& rows, const Chunk& chunk) {
  constexpr bool kIsFused = Kind == Dot::FusedBytes || Kind == Dot::FusedHalves;
  // The other forms need registers for their products.
  constexpr int kRows = (kIsFused ? 6 : 4) + (Vectors == kPanelVectors ? 0 : 2);
  // Between them, the tiles fetch the next panel.
  const int64_t tiles = (rows.count + kRows - 1) / kRows;
  Ahead ahead{reinterpret_cast<uintptr_t>(chunk.weights + rows.steps * chunk.stride),
              static_cast<uintptr_t>(least((chunk.stride * 4 + tiles - 1) / tiles, 64))};
  int64_t row = 0;
  const auto takeTiles = [&]<int Rows> {
    for (; rows.count - row >= Rows; row += Rows, ahead.address += rows.steps * ahead.step)
      multiplyTile<Kind, Rows, Vectors>(block, rows, row, chunk, ahead);
  };
  takeTiles.template operator()<kRows>();
  takeTiles.template operator()<2>();
  takeTiles.template operator()<1>();
}

void addCounts(InputCounts& counts, int64_t depth, int64_t kept, const float* outliers) {
  int64_t taken = 0;
  for (int64_t k = 0; outliers != nullptr && k < depth; ++k) taken += outliers[k] != 0 ? 1 : 0;
  __atomic_fetch_add(&counts.all, depth, __ATOMIC_RELAXED);
  __atomic_fetch_add(&counts.nonzero, kept + taken, __ATOMIC_RELAXED);
  __atomic_fetch_add(&counts.outliers, taken, __ATOMIC_RELAXED);
}

// If any of the rows has outliers, it returns true, and each result holds the sum of its own.
template <bool ToBytes>
bool roundRows(const RowBlock& block, const Weights& weights, RoundedRows& rows) {
  const int64_t room = roundedDepth(weights.depth);
  auto* outliers = reinterpret_cast<float*>(weights.scratch + kRoundedRows * room * 2);
  RowRounder<ToBytes> rounder(weights, outliers + kRoundedRows * room);
  RowBlock unusual;
  for (int64_t row = 0; row < rows.count; ++row) {
    float* own = outliers + unusual.rows * room;
    const bool hasOutliers = rounder.round(
        block.in[rows.first + row], weights.scratch + row * rows.stride, rows.scales[row], own);
    if (InputCounts* counts = weights.rounded->counts)
      addCounts(*counts, weights.depth, rounder.countOver(0), hasOutliers ? own : nullptr);
    if (!hasOutliers) continue;
    unusual.in[unusual.rows] = own;
    unusual.out[unusual.rows++] = block.out[rows.first + row];
  }
  if (unusual.rows == 0) return false;
  const int64_t from = Panel::kShape.startOf(weights.firstPanel, weights.width);
  const int64_t end = least(Panel::kShape.startOf(weights.endPanel, weights.width), weights.width);
  for (int64_t row = 0; row < rows.count; ++row)
    __builtin_memset(block.out[rows.first + row] + from, 0, (end - from) * 4);
  multiplySparse(unusual, weights, false);
  return true;
}

template <Dot Kind>
void multiplyWith(const RowBlock& block, const Weights& weights) {
  constexpr int64_t kBytes = takesBytes(Kind) ? 1 : 2;
  RoundedRows rows;
  rows.levels = weights.scratch;
  rows.stride = roundedDepth(weights.depth) * kBytes;
  rows.steps = (weights.depth * kBytes + 3) / 4;
  for (rows.first = 0; rows.first < block.rows; rows.first += kRoundedRows) {
    rows.count = least(block.rows - rows.first, kRoundedRows);
    const bool holdsSums = roundRows<takesBytes(Kind)>(block, weights, rows);
    for (int64_t number = weights.firstPanel; number < weights.endPanel; ++number) {
      const Panel panel(number, weights.width);
      const Chunk chunk{.weights = reinterpret_cast<const float*>(weights.rounded->levels) +
                                   panel.column * rows.steps,
                        .stride = panel.stride,
                        .start = holdsSums ? 1 : 0,
                        .column = panel.column,
                        .lastLanes = panel.lastLanes,
                        .ending = &weights};
      withVectors(panel.stride / kLanes,
                  [&]<int Vectors> { multiplyPanel<Kind, Vectors>(block, rows, chunk); });
    }
  }
}

}  // namespace

void multiplyRounded(const RowBlock& block, const Weights& weights) {
  switch (weights.rounded->dot) {
    case Dot::Bytes: return multiplyWith<Dot::Bytes>(block, weights);
    case Dot::FusedBytes: return multiplyWith<Dot::FusedBytes>(block, weights);
    case Dot::Halves: return multiplyWith<Dot::Halves>(block, weights);
    case Dot::FusedHalves: return multiplyWith<Dot::FusedHalves>(block, weights);
  }
}

}  // namespace recfuse::rows::RECFUSE_SIMD
