// The vector helpers of the row kernels. As with lanes.h, only *_simd.cpp files include this.
#pragma once

#include "ops/cpu/lanes.h"
#include "ops/rows/cpu/kernels/row_jobs.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
namespace recfuse::rows::RECFUSE_SIMD {
namespace {

using namespace recfuse::RECFUSE_SIMD;  // NOLINT(google-build-using-namespace)

constexpr int64_t kLanes = kFloatLanes;
using Floats = Vector<float, kFloatLanes>;

RECFUSE_INLINE Floats all(float value) { return splat<kFloatLanes>(value); }

#ifdef __AVX512F__
RECFUSE_INLINE __mmask16 firstLanes(int64_t count) { return (1U << count) - 1; }
#elif defined(__AVX2__)
RECFUSE_INLINE __m256i firstLanes(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// For a count from 1 to kLanes. The other lanes are zeros, and their memory is not touched.
RECFUSE_INLINE Floats loadFirst(const float* from, int64_t count) {
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps(firstLanes(count), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, firstLanes(count));
#else
  if (count == kLanes) return load<Floats>(from);
  Floats values{};
  for (int64_t i = 0; i < count; ++i) values[i] = from[i];
  return values;
#endif
}

RECFUSE_INLINE void storeFirst(float* to, Floats values, int64_t count) {
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, firstLanes(count), values);
#else
  // AVX2's masked store is slow on AMD's processors.
  if (count == kLanes) return store(to, values);
  const char* from = reinterpret_cast<const char*>(&values);
#pragma GCC unroll 4
  for (int64_t part = kLanes / 2; part > 0; part /= 2) {
    if ((count & part) == 0) continue;
    __builtin_memcpy(to, from, part * 4);
    to += part;
    from += part * 4;
  }
#endif
}

RECFUSE_INLINE int64_t lanesLeft(int64_t count) { return count < kLanes ? count : kLanes; }

RECFUSE_INLINE Floats laneNumbers() {
  Floats numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = static_cast<float>(i);
  return numbers;
}

constexpr uint32_t kAllLanes = (1U << kLanes) - 1;

// A bit for each lane. It is 0 for a NaN.
RECFUSE_INLINE uint32_t lanesAtMost(Floats a, Floats b) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= a[i] <= b[i] ? 1U << i : 0;
  return bits;
#endif
}

// Rounds once where the processor can do that quickly.
RECFUSE_INLINE Floats addProduct(Floats a, Floats b, Floats sum) {
#ifdef __AVX512F__
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__FP_FAST_FMAF)
  for (int i = 0; i < kLanes; ++i) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
#else
  return a * b + sum;
#endif
}

// It keeps a NaN.
RECFUSE_INLINE Floats rectify(Floats x) { return x < 0 ? Floats{} : x; }

template <class V, class Combine>
RECFUSE_INLINE auto acrossLanes(V values, const Combine& combine) {
  if constexpr (sizeof(V) == 64) {
    return acrossLanes(
        combine(__builtin_shufflevector(values, values, 0, 1, 2, 3, 4, 5, 6, 7),
                __builtin_shufflevector(values, values, 8, 9, 10, 11, 12, 13, 14, 15)),
        combine);
  } else if constexpr (sizeof(V) == 32) {
    return acrossLanes(combine(__builtin_shufflevector(values, values, 0, 1, 2, 3),
                               __builtin_shufflevector(values, values, 4, 5, 6, 7)),
                       combine);
  } else {
    values = combine(values, __builtin_shufflevector(values, values, 2, 3, 0, 1));
    return combine(values, __builtin_shufflevector(values, values, 1, 0, 3, 2))[0];
  }
}

RECFUSE_INLINE float sumOfLanes(Floats values) {
  return acrossLanes(values, [](auto a, auto b) { return a + b; });
}

// Lane i of the result combines the lanes of each[i]. Each level combines neighbours, and halves
// the number of vectors.
template <int Count = kFloatLanes, class Combine>
RECFUSE_INLINE Floats acrossEach(Floats* each, const Combine& combine) {
  if constexpr (Count == 1) {
    return each[0];
  } else {
#pragma GCC unroll 8
    for (int64_t i = 0; i < Count / 2; ++i) {
      const Floats a = each[2 * i];
      const Floats b = each[2 * i + 1];
#if RECFUSE_VECTOR_BYTES == 64
      each[i] = combine(
          __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30),
          __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31));
#elif RECFUSE_VECTOR_BYTES == 32
      each[i] = combine(__builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14),
                        __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15));
#else
      each[i] = combine(__builtin_shufflevector(a, b, 0, 2, 4, 6),
                        __builtin_shufflevector(a, b, 1, 3, 5, 7));
#endif
    }
    return acrossEach<Count / 2>(each, combine);
  }
}

template <int Count = kFloatLanes>
RECFUSE_INLINE Floats sumEach(Floats* sums) {
  return acrossEach<Count>(sums, [](Floats a, Floats b) { return a + b; });
}

template <class Visit>
RECFUSE_INLINE void forEachVector(int64_t width, const Visit& visit) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) visit(at, kLanes);
  if (at < width) visit(at, width - at);
}

template <class T = float>
RECFUSE_INLINE const T* rowOf(const Stream& stream, int64_t row) {
  return reinterpret_cast<const T*>(
      stream.data + (stream.rowIndex != nullptr ? stream.rowIndex[row] : row) * stream.rowStride);
}

RECFUSE_INLINE float* resultRow(const RowJob& job, int64_t row) {
  return reinterpret_cast<float*>(job.out + row * job.outStride);
}

}  // namespace
}  // namespace recfuse::rows::RECFUSE_SIMD
// NOLINTEND(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
