// The pooling loop over FBGEMM's rows. It adds and rounds as FBGEMM's own kernels do.
#include "ops/quantized/quantized_lanes.h"

namespace recfuse::RECFUSE_SIMD {
namespace {

constexpr int64_t kIdsAhead = 16;

// False for a NaN as bfloat16. FBGEMM's kernels differ in its payload, and round some into a zero.
template <int N>
RECFUSE_INLINE bool storeRounded(const QuantizedJob& job, char* to, Vector<float, N> sum) {
  bool hasNan = false;
  for (int i = 0; job.resultType == Number::BF16 && i < N; ++i)
    hasNan |= __builtin_isnan(sum[i]) != 0;
  if (job.resultType == Number::F16) sum = roundAsFbgemm<Number::F16, N>(sum);
  if (job.resultType == Number::BF16) sum = roundAsFbgemm<Number::BF16, N>(sum);
  storeAs<N>(job.output.type, to, sum);
  return !hasNan;
}

// A row may start anywhere in a cache line, so its last byte is asked for too.
template <int64_t Bytes>
RECFUSE_INLINE void prefetchRow(const char* rows, uint64_t offset) {
  constexpr int64_t kAlignment = 16;  // as TorchRec lays rows out
  prefetchBytes<Bytes <= kAlignment ? Bytes : Bytes - kAlignment>(rows, offset);
  if constexpr (Bytes > kAlignment) prefetchBytes<1>(rows, offset + Bytes - 1);
}

// Pools Count * N columns, which stay in registers for the length of a bag.
template <Number Type, class Id, int N, int Count>
__attribute__((noinline)) bool poolRows(const QuantizedJob& shared, int64_t column) {
  const QuantizedJob job = shared;  // a copy that the stores cannot alias
  const FeatureBags& bags = job.bags;
  constexpr int64_t kHeader = headerBytesOf(Type);
  constexpr int64_t kStep = N * bitsOf(Type) / 8;
  const int64_t skipped = kHeader + column * bitsOf(Type) / 8;
  const auto rowBytes = static_cast<uint64_t>(job.rowBytes);
  const auto idAt = [&](int64_t i) {
    return static_cast<uint64_t>(load<Id>(bags.ids.data + i * sizeof(Id)));
  };
  const char* strip = job.rows + skipped - kHeader;
  constexpr int64_t kBytes = kHeader + Count * kStep;
  const bool isPlainFloat = job.resultType == Number::F32 && job.output.type == Number::F32;
  char* out = job.output.data + column * job.output.elementSize;
  for (int64_t i = 0; i < kIdsAhead && i < bags.idCount; ++i)
    prefetchRow<kBytes>(strip, idAt(i) * rowBytes);
  const int64_t firstOffset = bags.boundsKind == Bounds::Offsets ? integerAt(bags.bounds, 0) : 0;
  int64_t i = 0;

  for (int64_t bag = 0; bag < bags.count; ++bag, out += job.output.rowStride) {
    int64_t length = 1;
    if (bags.boundsKind == Bounds::Lengths) length = integerAt(bags.bounds, bag);
    if (bags.boundsKind == Bounds::Offsets)
      length = integerAt(bags.bounds, bag + 1) - firstOffset - i;
    Vector<float, N> sums[Count];
#pragma GCC unroll 8
    for (int k = 0; k < Count; ++k) sums[k] = splat<N>(0);
    for (const int64_t end = i + length; i < end; ++i) {
      const uint64_t id = idAt(i);
      if (i + kIdsAhead < bags.idCount) prefetchRow<kBytes>(strip, idAt(i + kIdsAhead) * rowBytes);
      if (id >= static_cast<uint64_t>(job.rowCount)) [[unlikely]] {
        if (id != UINT64_MAX) return false;
        continue;
      }
      const char* row = job.rows + id * rowBytes;
      Vector<float, 4> scaleAndBias{1};
      if constexpr (kHeader > 0) scaleAndBias = loadHeader(row);
      if (bags.weights != nullptr) scaleAndBias *= bags.weights[i];
#pragma GCC unroll 8
      for (int k = 0; k < Count; ++k) {
        if constexpr (kHeader > 0) sums[k] += scaleAndBias[1];
        sums[k] = multiplyAdd<N>(loadValues<Type, N>(row + skipped + k * kStep, column),
                                 scaleAndBias[0], sums[k]);
      }
    }
    if (job.mean && length > 0) {
#pragma GCC unroll 8
      for (int k = 0; k < Count; ++k) sums[k] *= 1.0F / static_cast<float>(length);
    }
    if (isPlainFloat) [[likely]] {
#pragma GCC unroll 8
      for (int k = 0; k < Count; ++k) store(out + int64_t{k} * N * 4, sums[k]);
    } else {
#pragma GCC unroll 8
      for (int k = 0; k < Count; ++k) {
        if (!storeRounded<N>(job, out + int64_t{k} * N * job.output.elementSize, sums[k]))
          return false;
      }
    }
  }
  return true;
}

template <Number Type>
bool poolRowsOf(const QuantizedJob& job) {
  return forEachStrip(job.width, [&]<int N, int Count>(int64_t column) {
    return job.bags.ids.wide ? poolRows<Type, int64_t, N, Count>(job, column)
                             : poolRows<Type, int32_t, N, Count>(job, column);
  });
}

}  // namespace

bool poolQuantized(const QuantizedJob& job) {
  switch (job.rowType) {
    case Number::F32: return poolRowsOf<Number::F32>(job);
    case Number::F16: return poolRowsOf<Number::F16>(job);
    case Number::Int8: return poolRowsOf<Number::Int8>(job);
    case Number::Int4: return poolRowsOf<Number::Int4>(job);
    default: break;
  }
  return poolRowsOf<Number::Int2>(job);
}

}  // namespace recfuse::RECFUSE_SIMD
