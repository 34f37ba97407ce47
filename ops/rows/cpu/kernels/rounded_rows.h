// Rounds the rows of a product's input, each by itself. Only rounded_simd.cpp includes this.
//
// An input is measured by what it adds to the result: its value times the factor of its weights.
// Those that would leave a row's median too few levels are outliers, which stay in float32. So are
// infinities and NaNs.
#pragma once

#include "ops/rows/cpu/kernels/math_lanes.h"
#include "ops/rows/cpu/kernels/product_tiles.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
namespace recfuse::rows::RECFUSE_SIMD {
namespace {

// Magnitudes are compared by their bits, in which a NaN is the largest.
constexpr int32_t kDoubling = 1 << 23;
// No input is over 2^5 times the median of those that are not zero.
constexpr int32_t kMostSpread = 5 * kDoubling;
// Between these, no step leaves the range of a float.
constexpr int32_t kSmallestInput = __builtin_bit_cast(int32_t, 0x1p-80F);
constexpr int32_t kLargestInput = __builtin_bit_cast(int32_t, 0x1p80F);

// An input is about step * (its level - zeroLevel).
struct RowScale {
  float step;
  float zeroLevel;
};

using Unsigned = Vector<uint32_t, kFloatLanes>;

RECFUSE_INLINE int32_t sumOfIntegers(Bits values) {
  return acrossLanes(values, [](auto a, auto b) { return a + b; });
}

// Each lane holds a level in its low byte.
RECFUSE_INLINE void storeBytes(char* to, const Bits (&levels)[4]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto own = [&](int i) { return __builtin_bit_cast(__m256i, levels[i]); };
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packs_epi32(own(0), own(1)), _mm256_packs_epi32(own(2), own(3)));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  for (int i = 0; i < 4; ++i)
    store(to + i * kLanes, __builtin_convertvector(levels[i], Vector<uint8_t, kFloatLanes>));
#endif
}

template <bool ToBytes>
class RowRounder {
 public:
  RowRounder(const Weights& weights, float* scaled)
      : factors_(weights.rounded->factors),
        scaled_(scaled),
        depth_(weights.depth),
        end_((depth_ + kStride - 1) / kStride * kStride) {
    for (int64_t k = depth_ / kLanes * kLanes; k < end_; k += kLanes) store(scaled_ + k, Floats{});
  }

  // If it returns true, it has written `outliers`: the row with zeros for all its other inputs.
  RECFUSE_INLINE bool round(const float* row, char* levels, RowScale& scale, float* outliers) {
    Extremes extremes;
    const auto take = [&](int64_t k, Floats inputs) __attribute__((always_inline)) {
      const Floats values = inputs * load<Floats>(factors_ + k);
      store(scaled_ + k, values);
      extremes.add(values);
    };
    int64_t k = 0;
#pragma GCC unroll 4
    for (; k + kLanes <= depth_; k += kLanes) take(k, load<Floats>(row + k));
    if (k < depth_) take(k, loadFirst(row + k, depth_ - k));
    if (writeLevels(extremes, levels, scale)) return false;
    writeLevels(takeOutliers(row, outliers), levels, scale);
    return true;
  }

  // Of the last row.
  int64_t countOver(int32_t bits) const {
    Bits counts{};
#pragma GCC unroll 4
    for (int64_t k = 0; k < end_; k += kLanes) counts -= magnitudeAt(k) > bits;
    return sumOfIntegers(counts);
  }

 private:
  static constexpr int64_t kStride = 4 * kLanes;

  // As bits, a positive float is largest when signed, and a negative one when unsigned.
  struct Extremes {
    RECFUSE_INLINE void add(Floats values) {
      const auto bits = __builtin_bit_cast(Bits, values);
      const auto same = __builtin_bit_cast(Unsigned, values);
      highest = bits > highest ? bits : highest;
      lowest = same > lowest ? same : lowest;
    }
    Bits highest{};
    Unsigned lowest = Unsigned{} + 0x80000000U;
  };

  RECFUSE_INLINE Bits magnitudeAt(int64_t k) const { return load<Bits>(scaled_ + k) & INT32_MAX; }

  // False if the row has outliers.
  RECFUSE_INLINE bool writeLevels(const Extremes& extremes, char* levels, RowScale& scale) const {
    constexpr float kRounder = 0x1.8p23F;
    // One less than a byte has, since the level of zero is rounded too.
    constexpr float kSteps = 254;
    const auto more = [](auto a, auto b) { return a > b ? a : b; };
    const int32_t above = acrossLanes(extremes.highest, more);
    const auto below = static_cast<int32_t>(acrossLanes(extremes.lowest, more) & INT32_MAX);
    const int32_t most = more(above, below);
    if (most > kLargestInput || (most < kSmallestInput && most != 0)) return false;
    const auto low = __builtin_bit_cast(float, below);
    const float range = most != 0 ? __builtin_bit_cast(float, above) + low : 1;
    const Floats perStep = all(kSteps / range);
    const float zeroLevel = low * perStep[0] + 0.49F + kRounder - kRounder;
    scale = {range * (1 / kSteps), zeroLevel};
    const Bits large = Bits{} + more(most - kMostSpread, 0);
    Bits larger{};
    Bits nonzero{};
    const float* scaled = scaled_;
    for (int64_t k = 0, end = end_; k < end; k += kStride) {
      Bits own[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const auto values = load<Floats>(scaled + k + i * kLanes);
        const Bits size = __builtin_bit_cast(Bits, values) & INT32_MAX;
        larger -= size > large;
        nonzero -= size > 0;
        if constexpr (ToBytes) {
          own[i] =
              __builtin_bit_cast(Bits, addProduct(values, perStep, all(zeroLevel + kRounder))) &
              0xff;
        } else {
          storeFloats<Number::BF16, kFloatLanes>(levels + (k + i * kLanes) * 2, values);
        }
      }
      if constexpr (ToBytes) storeBytes(levels + k, own);
    }
    return sumOfIntegers(larger + larger - nonzero) >= 0;
  }

  __attribute__((noinline)) Extremes takeOutliers(const float* row, float* outliers) {
    const int64_t nonzero = countOver(0);
    const auto reaches = [&](int32_t bits) { return 2 * countOver(bits - 1) >= nonzero; };
    // Rows are much alike, so the search starts where the last one ended.
    const int32_t start = median_;
    while (median_ < kLargestInput && reaches(median_ + kDoubling)) median_ += kDoubling;
    while (median_ <= start && median_ >= kSmallestInput && !reaches(median_)) median_ -= kDoubling;
    const auto cap = static_cast<int32_t>(
        median_ < kSmallestInput ? 0 : least(median_ + kMostSpread, kLargestInput));
    Extremes extremes;
    for (int64_t k = 0; k < depth_; k += kLanes) {
      const Bits size = magnitudeAt(k);
      const Bits isOutlier = (size > cap) | ((size < kSmallestInput) & (size > 0));
      const Floats kept = isOutlier != 0 ? Floats{} : load<Floats>(scaled_ + k);
      store(outliers + k, isOutlier != 0 ? loadFirst(row + k, lanesLeft(depth_ - k)) : Floats{});
      store(scaled_ + k, kept);
      extremes.add(kept);
    }
    return extremes;
  }

  const float* factors_;
  float* scaled_;
  int64_t depth_;
  int64_t end_;
  // Of the last row with outliers, rounded down to a power of two.
  int32_t median_ = __builtin_bit_cast(int32_t, 0x1p-8F);
};

}  // namespace
}  // namespace recfuse::rows::RECFUSE_SIMD
// NOLINTEND(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
