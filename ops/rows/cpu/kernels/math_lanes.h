// The functions that activations are made of, within two units in the last place. Unlike a
// library's, they are inlined, and several times as fast. Each polynomial is a minimax fit on its
// range.
#pragma once

#include "ops/rows/cpu/kernels/row_lanes.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
namespace recfuse::rows::RECFUSE_SIMD {
namespace {

using Bits = Vector<int32_t, kFloatLanes>;

RECFUSE_INLINE Floats magnitude(Floats x) {
  return __builtin_bit_cast(Floats, __builtin_bit_cast(Bits, x) & INT32_MAX);
}

// For each lane, the sum of four products of an unsigned and a signed byte. The first two saturate
// together at 16 bits, and so do the last two.
RECFUSE_INLINE Bits multiplyBytes(Bits unsignedBytes, Bits signedBytes) {
#ifdef __AVX512F__
  const __m512i pairs = _mm512_maddubs_epi16(__builtin_bit_cast(__m512i, unsignedBytes),
                                             __builtin_bit_cast(__m512i, signedBytes));
  return __builtin_bit_cast(Bits, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_maddubs_epi16(__builtin_bit_cast(__m256i, unsignedBytes),
                                             __builtin_bit_cast(__m256i, signedBytes));
  return __builtin_bit_cast(Bits, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
  const auto productAt = [&](int shift) {
    return ((unsignedBytes >> shift) & 0xff) * ((((signedBytes >> shift) & 0xff) ^ 0x80) - 0x80);
  };
  const auto pairAt = [&](int shift) {
    const Bits sum = productAt(shift) + productAt(shift + 8);
    return sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
  };
  return pairAt(0) + pairAt(16);
#endif
}

// For a magnitude.
RECFUSE_INLINE Floats withSignOf(Floats x, Floats size) {
  return __builtin_bit_cast(
      Floats, (__builtin_bit_cast(Bits, x) & INT32_MIN) | __builtin_bit_cast(Bits, size));
}

// The highest power comes first.
template <class... Rest>
RECFUSE_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = all(first);
  ((sum = addProduct(sum, x, all(rest))), ...);
  return sum;
}

// It keeps a NaN.
RECFUSE_INLINE Floats clamped(Floats x, float least, float most) {
#if RECFUSE_VECTOR_BYTES == 32
  return _mm256_min_ps(all(most), _mm256_max_ps(all(least), x));
#else
  x = x < least ? all(least) : x;
  return x > most ? all(most) : x;
#endif
}

// Several take each step together, since one alone is a long chain that the processor waits for.
template <int Count>
RECFUSE_INLINE void exponentiate(Floats (&x)[Count]) {
  constexpr float kRounder = 0x1.8p23F;
  const auto each = [](const auto& step) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) step(i);
  };
  Floats rounded[Count];
  Floats near[Count];
  each([&](int i) { x[i] = clamped(x[i], -110, 89); });
  each([&](int i) { rounded[i] = addProduct(x[i], all(1.44269502F), all(kRounder)); });
  each([&](int i) { x[i] = addProduct(rounded[i] - kRounder, all(-0.693359375F), x[i]); });
  each([&](int i) { x[i] = addProduct(rounded[i] - kRounder, all(2.12194442e-4F), x[i]); });
  each([&](int i) { near[i] = polynomial(x[i], 0.00138144894F, 0.00836873334F); });
  each([&](int i) { near[i] = addProduct(near[i], x[i], all(0.041668389F)); });
  each([&](int i) { near[i] = addProduct(near[i], x[i], all(0.166665211F)); });
  each([&](int i) { near[i] = addProduct(near[i], x[i], all(0.49999994F)); });
  each([&](int i) { x[i] = addProduct(near[i], x[i] * x[i], x[i]); });
  // What would round to 0 is 0 already, since processors are slow to underflow, and masks do so
  // often.
  each([&](int i) { x[i] = rounded[i] < kRounder - 150 ? Floats{} : x[i] + 1; });
#ifdef __AVX512F__
  each([&](int i) { x[i] = _mm512_maskz_scalef_ps(0xffff, x[i], rounded[i] - kRounder); });
#else
  // The low bits hold the power. It comes in two halves, since the whole may be no normal float.
  using Powers = Vector<uint32_t, kFloatLanes>;
  const auto asFloats = [](Powers power) {
    return __builtin_bit_cast(Floats, (power + 127) << 23);
  };
  each([&](int i) {
    const auto power = __builtin_bit_cast(Powers, rounded[i]);
    x[i] = x[i] * asFloats(power >> 1) * asFloats(power - (power >> 1));
  });
#endif
}

RECFUSE_INLINE Floats exponential(Floats x) {
  Floats one[] = {x};
  exponentiate(one);
  return one[0];
}

RECFUSE_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

RECFUSE_INLINE Floats hyperbolicTangent(Floats x) {
  const Floats size = magnitude(x);
  const Floats square = x * x;
  const Floats small = addProduct(polynomial(square, -0.00570495566F, 0.0206390657F, -0.0537397116F,
                                             0.133314416F, -0.333332807F),
                                  square * size, size);
  return withSignOf(x, size < 0.625F ? small : 1 - 2 / (exponential(size + size) + 1));
}

RECFUSE_INLINE Floats errorFunction(Floats x) {
  Floats size = magnitude(x);
  size = size > 4 ? all(4) : size;
  const Floats small = addProduct(polynomial(x * x, -0.000599935593F, 0.0049948208F, -0.0267677139F,
                                             0.112818457F, -0.376124978F, 0.128379151F),
                                  size, size);
  const Floats logOfRest =
      addProduct(polynomial(size, -1.5192205e-05F, 0.000359645579F, -0.00378172752F, 0.0240361076F,
                            -0.10653317F, -0.634984255F, -0.128686905F),
                 size, -size);
  return withSignOf(x, size < 0.92F ? small : 1 - exponential(logOfRest));
}

}  // namespace
}  // namespace recfuse::rows::RECFUSE_SIMD
// NOLINTEND(misc-anonymous-namespace-in-header,portability-simd-intrinsics)
