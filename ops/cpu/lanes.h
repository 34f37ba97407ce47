// Vectors of any width, in the compiler's vector extensions. Only *_simd.cpp files include this.
// Everything has internal linkage, or the linker could pick AVX-512 code for the portable set.
#pragma once

#include <cstdint>

#ifdef __F16C__
#include <immintrin.h>
#else
#include <c10/util/Half.h>
#endif

#include "ops/core/kernel_types.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
namespace recfuse::RECFUSE_SIMD {
namespace {

#define RECFUSE_INLINE inline __attribute__((always_inline))

constexpr int kVectorBytes = RECFUSE_VECTOR_BYTES;
constexpr int kFloatLanes = kVectorBytes / 4;

template <class T, int N>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

template <class V>
RECFUSE_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
RECFUSE_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

RECFUSE_INLINE int64_t integerAt(Integers items, int64_t i) {
  return items.wide ? load<int64_t>(items.data + i * 8) : load<int32_t>(items.data + i * 4);
}

// `offset` comes from an id that is not checked yet, and may point anywhere. Call it straight from
// the loop: GCC drops a call of a function that only prefetches, unless that is always inlined.
template <int64_t Bytes>
RECFUSE_INLINE void prefetchBytes(const char* base, uint64_t offset) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(base) + offset;
  for (int64_t at = 0; at < Bytes; at += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(first + at));  // NOLINT(*-no-int-to-ptr)
}

// Unlike adding to zeros, this keeps the sign of a zero.
template <int N>
RECFUSE_INLINE Vector<float, N> splat(float value) {
  return value - Vector<float, N>{};
}

// These two keep a NaN.
template <class V>
RECFUSE_INLINE V larger(V a, V b) {
  return (a > b) | (a != a) ? a : b;  // NOLINT(misc-redundant-expression)
}
template <class V>
RECFUSE_INLINE V smaller(V a, V b) {
  return (a < b) | (a != a) ? a : b;  // NOLINT(misc-redundant-expression)
}

// Rounds once, as FBGEMM's kernels under aten::embedding_bag do.
template <int N>
RECFUSE_INLINE Vector<float, N> multiplyAdd(Vector<float, N> a, float b, Vector<float, N> c) {
#ifdef __FMA__
  if constexpr (N == 4) return _mm_fmadd_ps(a, splat<N>(b), c);
  if constexpr (N == 8) return _mm256_fmadd_ps(a, splat<N>(b), c);
#endif
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_fmadd_ps(a, splat<N>(b), c);
#endif
  for (int i = 0; i < N; ++i) c[i] = __builtin_fmaf(a[i], b, c[i]);
  return c;
}

template <int N>
RECFUSE_INLINE Vector<float, N> widenHalves(Vector<uint16_t, N> halves) {
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(&halves));
#endif
  Vector<float, N> floats{};
#ifdef __F16C__
  if constexpr (N == 8) return _mm256_cvtph_ps(load<__m128i>(&halves));
  if constexpr (N == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(load<int64_t>(&halves)));
  for (int i = 0; i < N; ++i) floats[i] = _cvtsh_ss(halves[i]);
#else
  for (int i = 0; i < N; ++i) floats[i] = c10::Half(halves[i], c10::Half::from_bits());
#endif
  return floats;
}

template <int N>
RECFUSE_INLINE Vector<uint16_t, N> narrowToHalves(Vector<float, N> floats) {
  using Halves = Vector<uint16_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16)
    return __builtin_bit_cast(Halves, _mm512_maskz_cvtps_ph(0xffff, floats, 0));
#endif
  Halves halves{};
#ifdef __F16C__
  if constexpr (N == 8) return __builtin_bit_cast(Halves, _mm256_cvtps_ph(floats, 0));
  if constexpr (N == 4) return __builtin_bit_cast(Halves, _mm_cvtps_ph(floats, 0)[0]);
  for (int i = 0; i < N; ++i) halves[i] = _cvtss_sh(floats[i], 0);
#else
  for (int i = 0; i < N; ++i) halves[i] = c10::Half(floats[i]).x;
#endif
  return halves;
}

template <Number Type, int N>
RECFUSE_INLINE Vector<float, N> loadFloats(const char* from) {
  if constexpr (Type == Number::F32) {
    return load<Vector<float, N>>(from);
  } else if constexpr (Type == Number::F16) {
    return widenHalves<N>(load<Vector<uint16_t, N>>(from));
  } else {
    const auto bits = __builtin_convertvector(load<Vector<uint16_t, N>>(from), Vector<uint32_t, N>);
    return __builtin_bit_cast(Vector<float, N>, bits << 16);
  }
}

// Rounds to nearest, and ties to even.
template <Number Type, int N>
RECFUSE_INLINE void storeFloats(char* to, Vector<float, N> floats) {
  if constexpr (Type == Number::F32) {
    store(to, floats);
  } else if constexpr (Type == Number::F16) {
    store(to, narrowToHalves<N>(floats));
  } else {
    using Bits = Vector<uint32_t, N>;
    const auto bits = __builtin_bit_cast(Bits, floats);
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const Bits kept = (bits & 0x7fffffff) > 0x7f800000 ? Bits{} + 0x7fc0 : rounded;
    store(to, __builtin_convertvector(kept, Vector<uint16_t, N>));
  }
}

template <int N>
RECFUSE_INLINE void storeAs(Number type, char* to, Vector<float, N> floats) {
  if (type == Number::F32) return store(to, floats);
  type == Number::F16 ? storeFloats<Number::F16, N>(to, floats)
                      : storeFloats<Number::BF16, N>(to, floats);
}

template <Number Type, int N>
RECFUSE_INLINE Vector<float, N> roundTo(Vector<float, N> floats) {
  char rounded[N * 4];
  storeFloats<Type, N>(rounded, floats);
  return loadFloats<Type, N>(rounded);
}

// FBGEMM rounds bfloat16 ties away from zero.
template <Number Type, int N>
RECFUSE_INLINE Vector<float, N> roundAsFbgemm(Vector<float, N> floats) {
  if constexpr (Type != Number::BF16) return roundTo<Type, N>(floats);
  const auto bits = __builtin_bit_cast(Vector<uint32_t, N>, floats);
  return __builtin_bit_cast(Vector<float, N>, (bits + 0x8000) & 0xffff0000);
}

// Covers `width` columns, each time with the widest strip of Count vectors of N lanes that fits.
// Stops when strip<N, Count>(column) returns false.
template <int N = kFloatLanes, int Count = 8, class Strip>
RECFUSE_INLINE bool forEachStrip(int64_t width, const Strip& strip, int64_t column = 0) {
  for (; width - column >= int64_t{N} * Count; column += int64_t{N} * Count) {
    if (!strip.template operator()<N, Count>(column)) return false;
  }
  if (column == width) return true;
  if constexpr (Count > 1)
    return forEachStrip<N, Count / 2>(width, strip, column);
  else if constexpr (N > 1)
    return forEachStrip<(N > 4 ? N / 2 : 1), 1>(width, strip, column);
  return true;
}

template <Number Type>
struct FloatTag {
  static constexpr Number kType = Type;
};

template <class Body>
RECFUSE_INLINE auto withFloatType(Number type, const Body& body) {
  if (type == Number::F32) return body(FloatTag<Number::F32>{});
  return type == Number::F16 ? body(FloatTag<Number::F16>{}) : body(FloatTag<Number::BF16>{});
}

}  // namespace
}  // namespace recfuse::RECFUSE_SIMD
// NOLINTEND(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
