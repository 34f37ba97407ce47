// Elementwise steps and copies.
#include <cmath>

#include "ops/rows/cpu/kernels/math_lanes.h"

#ifdef __AVX2__
#include <sleef.h>
#endif

// NOLINTBEGIN(portability-simd-intrinsics)
namespace recfuse::rows::RECFUSE_SIMD {
namespace {

// torch's own vector math, which libtorch exports.
#ifdef __AVX512F__
#define RECFUSE_MATH(name) [](auto... x) -> Floats { return Sleef_##name##f16_u10(x...); }
#elif defined(__AVX2__)
#define RECFUSE_MATH(name) [](auto... x) -> Floats { return Sleef_##name##f8_u10(x...); }
#else
#define RECFUSE_MATH(name)                                                \
  [](auto... x) {                                                         \
    Floats y{};                                                           \
    for (int i = 0; i < kLanes; ++i) y[i] = __builtin_##name##f(x[i]...); \
    return y;                                                             \
  }
#endif

RECFUSE_INLINE Floats squareRoot(Floats x) {
#ifdef __AVX512F__
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return RECFUSE_MATH(sqrt)(x);
#endif
}

// Bit i of Splats says that operand i is one element.
template <int Splats, class Function, int... I>
void mapGroups(const RowJob& shared, const Function& function, int64_t rows, int64_t width) {
  const RowJob job = shared;  // a copy that the stores cannot alias
  const int64_t whole = width / kLanes * kLanes;
  const auto mapOne = [&](float* to, auto... from) __attribute__((always_inline)) {
    const Floats fixed[] = {((Splats >> I) & 1 ? all(*from) : Floats{})...};
    for (int64_t at = 0; at < whole; at += kLanes)
      store(to + at, function(((Splats >> I) & 1 ? fixed[I] : load<Floats>(from + at))...));
    if (whole == width) return;
    storeFirst(to + whole,
               function(((Splats >> I) & 1 ? fixed[I] : loadFirst(from + whole, width - whole))...),
               width - whole);
  };
  // The longer loop goes inside.
  if (rows >= job.groups) {
    for (int64_t group = 0; group < job.groups; ++group) {
      const int64_t offsets[] = {job.in[I].offsets[group]...};
      for (int64_t row = 0; row < rows; ++row)
        mapOne(resultRow(job, row) + group * width, rowOf(job.in[I], row) + offsets[I]...);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const float* starts[] = {rowOf(job.in[I], row)...};
    for (int64_t group = 0; group < job.groups; ++group)
      mapOne(resultRow(job, row) + group * width, starts[I] + job.in[I].offsets[group]...);
  }
}

template <int Splats, class Function, int... I>
void mapWithSplats(int splats, const RowJob& job, const Function& function, int64_t rows,
                   int64_t width) {
  if (splats == Splats) return mapGroups<Splats, Function, I...>(job, function, rows, width);
  if constexpr (Splats > 0)
    mapWithSplats<Splats - 1, Function, I...>(splats, job, function, rows, width);
}

// Rows that lie end to end are one long row, so a narrow step fills its vectors too.
template <int... I, class Function>
void mapOperands(const RowJob& job, const Function& function) {
  const auto isFixed = [](const Stream& in) { return in.splat && in.rowStride == 0; };
  const auto isDense = [&](const Stream& in) {
    return in.rowIndex == nullptr && in.rowStride == job.width * 4 && (!in.splat || job.width == 1);
  };
  const bool flat = job.groups == 1 && job.outStride == job.width * 4 &&
                    ((isFixed(job.in[I]) || isDense(job.in[I])) && ...);
  const int splats = (((flat ? isFixed(job.in[I]) : job.in[I].splat) ? 1 << I : 0) | ...);
  mapWithSplats<(1 << sizeof...(I)) - 1, Function, I...>(splats, job, function, flat ? 1 : job.rows,
                                                         flat ? job.rows * job.width : job.width);
}

void gatherFloats(const float* from, const int32_t* offsets, float* to, int64_t count) {
  int64_t at = 0;
#ifdef __AVX512F__
  for (; at + kLanes <= count; at += kLanes)
    store(to + at,
          _mm512_mask_i32gather_ps(Floats{}, 0xffff, load<__m512i>(offsets + at), from, 4));
#endif
  for (; at < count; ++at) to[at] = from[offsets[at]];
}

}  // namespace

void mapFloats(const RowJob& job, Operation operation) {
  const auto unary = [&](const auto& function) { mapOperands<0>(job, function); };
  const auto binary = [&](const auto& function) { mapOperands<0, 1>(job, function); };
  const auto ternary = [&](const auto& function) { mapOperands<0, 1, 2>(job, function); };
  using F = Floats;
  switch (operation) {
    case Operation::Add: return binary([](F a, F b) { return a + b; });
    case Operation::Sub: return binary([](F a, F b) { return a - b; });
    case Operation::Mul: return binary([](F a, F b) { return a * b; });
    case Operation::Div: return binary([](F a, F b) { return a / b; });
    case Operation::Max: return binary([](F a, F b) { return larger(a, b); });
    case Operation::Min: return binary([](F a, F b) { return smaller(a, b); });
    case Operation::Less: return binary([](F a, F b) { return a < b ? all(1) : F{}; });
    case Operation::AtMost: return binary([](F a, F b) { return a <= b ? all(1) : F{}; });
    case Operation::Equal: return binary([](F a, F b) { return a == b ? all(1) : F{}; });
    case Operation::Unequal: return binary([](F a, F b) { return a != b ? all(1) : F{}; });
    case Operation::Prelu: return binary([](F x, F slope) { return x > 0 ? x : slope * x; });
    case Operation::Pow: return binary(RECFUSE_MATH(pow));
    case Operation::Where: return ternary([](F test, F a, F b) { return test != 0 ? a : b; });
    case Operation::MulAdd: return ternary([](F a, F b, F c) { return addProduct(a, b, c); });
    case Operation::Normalize:
      return mapOperands<0, 1, 2, 3>(
          job, [](F x, F mean, F scale, F shift) { return addProduct(x - mean, scale, shift); });
    case Operation::Relu: return unary([](F x) { return rectify(x); });
    case Operation::Abs: return unary([](F x) { return magnitude(x); });
    case Operation::RoundToHalf:
      return unary([](F x) { return roundTo<Number::F16, kFloatLanes>(x); });
    case Operation::RoundToBfloat16:
      return unary([](F x) { return roundTo<Number::BF16, kFloatLanes>(x); });
    case Operation::Sqrt: return unary([](F x) { return squareRoot(x); });
    case Operation::Exp: return unary([](F x) { return exponential(x); });
    case Operation::Expm1: return unary(RECFUSE_MATH(expm1));
    case Operation::Log: return unary(RECFUSE_MATH(log));
    case Operation::Log1p: return unary(RECFUSE_MATH(log1p));
    case Operation::Tanh: return unary([](F x) { return hyperbolicTangent(x); });
    case Operation::Erf: return unary([](F x) { return errorFunction(x); });
    case Operation::Gelu:
      return unary([](F x) { return x * 0.5F * (1 + errorFunction(x * 0.707106769F)); });
    case Operation::Silu: return unary([](F x) { return x / (1 + exponential(-x)); });
    case Operation::Sigmoid: return unary([](F x) { return sigmoid(x); });
    default: __builtin_trap();
  }
}

void copyFloats(const RowJob& shared, const int32_t* lengths, const int32_t* targets) {
  const RowJob job = shared;
  const Stream& in = job.in[0];
  if (job.groups == 1 && (lengths == nullptr || lengths[0] == 1)) {
    const int64_t offset = in.offsets[0];
    for (int64_t row = 0; row < job.rows; ++row) *resultRow(job, row) = rowOf(in, row)[offset];
    return;
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* from = rowOf(in, row);
    float* to = resultRow(job, row);
    if (lengths == nullptr) {
      gatherFloats(from, in.offsets, to, job.groups);
      continue;
    }
    for (int64_t group = 0; group < job.groups; to += lengths[group++]) {
      const float* own = from + in.offsets[group];
      if (targets != nullptr) to = resultRow(job, row) + targets[group];
      const int64_t length = lengths[group];
      int64_t at = 0;
      for (; at + kLanes < length; at += kLanes) store(to + at, load<Floats>(own + at));
      storeFirst(to + at, loadFirst(own + at, length - at), length - at);
    }
  }
}

}  // namespace recfuse::rows::RECFUSE_SIMD
// NOLINTEND(portability-simd-intrinsics)
