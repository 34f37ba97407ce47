// Reads the levels of a quantized row, and the scale and bias before those of FBGEMM's.
#pragma once

#include "ops/cpu/lanes.h"
#include "ops/quantized/quantized_job.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
namespace recfuse::RECFUSE_SIMD {
namespace {

template <int N>
RECFUSE_INLINE Vector<int32_t, N> loadBytes(const char* from) {
  using Lanes = Vector<int32_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16)
    return __builtin_bit_cast(Lanes, _mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8)
    return __builtin_bit_cast(Lanes, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
  if constexpr (N == 4)
    return __builtin_bit_cast(Lanes, _mm_cvtepu8_epi32(_mm_cvtsi32_si128(load<int32_t>(from))));
#endif
  return __builtin_convertvector(load<Vector<uint8_t, N>>(from), Lanes);
}

// N numbers of a few bits each, the lowest first. Only a single one may start inside a byte.
template <int Bits, int N>
RECFUSE_INLINE Vector<int32_t, N> loadBitFields(const char* from, int64_t firstBit) {
  constexpr int kBytes = (Bits * N + 7) / 8;
  Vector<int32_t, N> bit{};
  for (int i = 0; i < N; ++i) bit[i] = i * Bits;
  int32_t low = 0;
  __builtin_memcpy(&low, from, kBytes < 4 ? kBytes : 4);
  if constexpr (N == 1) low >>= firstBit;
  auto words = Vector<int32_t, N>{} + low;
  if constexpr (kBytes > 4)
    words = bit < 32 ? words : Vector<int32_t, N>{} + load<int32_t>(from + 4);
  return (words >> (bit & 31)) & ((1 << Bits) - 1);
}

// `values` points at the byte that holds `column`.
template <Number Type, int N>
RECFUSE_INLINE Vector<float, N> loadValues(const char* values, int64_t column) {
  constexpr int kBits = bitsOf(Type);
  if constexpr (kBits > 8) {
    return loadFloats<kBits == 32 ? Number::F32 : Number::F16, N>(values);
  } else if constexpr (kBits == 8) {
    return __builtin_convertvector(loadBytes<N>(values), Vector<float, N>);
  } else {
    return __builtin_convertvector((loadBitFields<kBits, N>(values, column * kBits % 8)),
                                   Vector<float, N>);
  }
}

// The scale, then the bias.
RECFUSE_INLINE Vector<float, 4> loadHeader(const char* row) {
#ifdef __F16C__
  return _mm_cvtph_ps(_mm_cvtsi32_si128(load<int32_t>(row)));
#else
  return widenHalves<4>(Vector<uint16_t, 4>{load<uint16_t>(row), load<uint16_t>(row + 2)});
#endif
}

}  // namespace
}  // namespace recfuse::RECFUSE_SIMD
// NOLINTEND(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
