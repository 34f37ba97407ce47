// The pooling loop. It adds and rounds as aten::embedding_bag does.
#include "ops/cpu/lanes.h"
#include "ops/lookup/pool_job.h"

namespace recfuse::RECFUSE_SIMD {
namespace {

// Small tables are prefetched too: a model's many tables do not fit in the cache together.
constexpr int64_t kPrefetchDistance = 16;

RECFUSE_INLINE int64_t integerAt(Integers items, int64_t i) {
  return items.wide ? load<int64_t>(items.data + i * 8) : load<int32_t>(items.data + i * 4);
}

RECFUSE_INLINE int64_t endOfBag(const PoolJob& job, int64_t bag, int64_t start) {
  if (job.boundsKind == Bounds::Lengths) return start + integerAt(job.bounds, bag);
  if (job.boundsKind == Bounds::OnePerBag) return start + 1;
  return bag + 1 == job.bags ? job.idCount : integerAt(job.bounds, bag + 1);
}

template <Number Type, int N>
RECFUSE_INLINE Vector<float, N> roundTo(Vector<float, N> floats) {
  char rounded[N * 4];
  storeFloats<Type, N>(rounded, floats);
  return loadFloats<Type, N>(rounded);
}

template <Number Type, int N>
RECFUSE_INLINE Vector<float, N> roundSum(Vector<float, N> sum) {
#ifdef __x86_64__
  // There, torch pools with FBGEMM, which rounds bfloat16 ties away from zero.
  if constexpr (Type == Number::BF16) {
    const auto bits = __builtin_bit_cast(Vector<uint32_t, N>, sum);
    return __builtin_bit_cast(Vector<float, N>, (bits + 0x8000) & 0xffff0000);
  }
#endif
  return roundTo<Type, N>(sum);
}

// Pools Count * N columns, which stay in registers for the length of a bag.
template <Number Type, class Id, bool Weighted, int N, int Count>
__attribute__((noinline)) bool poolColumns(const PoolJob& shared, int64_t column) {
  const PoolJob job = shared;  // a copy that the stores cannot alias
  constexpr int64_t kStep = N * sizeOfFloat(Type);
  const char* table = job.table.data + column * sizeOfFloat(Type);
  char* out = job.output.data + column * job.output.elementSize;
  const auto idAt = [&](int64_t i) {
    return static_cast<uint64_t>(load<Id>(job.ids.data + i * job.idStep * sizeof(Id)));
  };
  const auto rowBytes = static_cast<uint64_t>(job.table.rowStride);
  const auto prefetch = [&](int64_t i) {
    // An integer, since the id is not checked yet and may point anywhere.
    const uintptr_t row = reinterpret_cast<uintptr_t>(table) + idAt(i) * rowBytes;
    for (int64_t at = 0; at < Count * kStep; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(row + at));  // NOLINT(*-no-int-to-ptr)
    }
  };
  int64_t i = job.boundsKind == Bounds::Starts ? integerAt(job.bounds, 0) : 0;
  for (int64_t at = i; at < i + kPrefetchDistance && at < job.idCount; ++at) prefetch(at);
  // Adding to -0 copies a row exactly; a sum starts from +0.
  const auto zero = splat<N>(job.boundsKind == Bounds::OnePerBag ? -0.0F : 0.0F);

  for (int64_t bag = 0; bag < job.bags; ++bag, out += job.output.rowStride) {
    const int64_t end = endOfBag(job, bag, i);
    const int64_t length = end - i;
    Vector<float, N> sums[Count];
#pragma GCC unroll 8
    for (int k = 0; k < Count; ++k) sums[k] = zero;
    for (; i < end; ++i) {
      const uint64_t id = idAt(i);
      if (id >= static_cast<uint64_t>(job.tableRows)) return false;
      if (i + kPrefetchDistance < job.idCount) prefetch(i + kPrefetchDistance);
      const char* row = table + id * rowBytes;
      float weight = 1;
      if constexpr (Weighted) weight = loadFloats<Type, 1>(job.weights + i * sizeOfFloat(Type))[0];
#pragma GCC unroll 8
      for (int k = 0; k < Count; ++k) {
        const auto values = loadFloats<Type, N>(row + k * kStep);
        sums[k] = Weighted ? multiplyAdd<N>(values, weight, sums[k]) : sums[k] + values;
      }
    }
    const bool divides = job.mean && length > 1;
#pragma GCC unroll 8
    for (int k = 0; k < Count; ++k) {
      auto result = roundSum<Type, N>(sums[k]);
      if (divides) {
        result =
            roundTo<Type, N>(result / roundTo<Type, 1>(splat<1>(static_cast<float>(length)))[0]);
      }
      if (job.output.type == Number::F32) {
        store(out + int64_t{k} * N * 4, result);
      } else if (job.output.type == Number::F16) {
        storeFloats<Number::F16, N>(out + int64_t{k} * N * 2, result);
      } else {
        storeFloats<Number::BF16, N>(out + int64_t{k} * N * 2, result);
      }
    }
  }
  return true;
}

// Takes the widest strip of columns that fits, again and again.
template <Number Type, class Id, bool Weighted, int N = kFloatLanes, int Count = 8>
bool poolStrips(const PoolJob& job, int64_t column = 0) {
  for (; job.width - column >= int64_t{N} * Count; column += int64_t{N} * Count) {
    if (!poolColumns<Type, Id, Weighted, N, Count>(job, column)) return false;
  }
  if (column == job.width) return true;
  if constexpr (Count > 1) return poolStrips<Type, Id, Weighted, N, Count / 2>(job, column);
  if constexpr (N > 1) return poolStrips<Type, Id, Weighted, (N > 4 ? N / 2 : 1), 1>(job, column);
  return true;
}

}  // namespace

bool poolBags(const PoolJob& job) {
  return withFloatType(job.table.type, [&]<Number Type>(FloatTag<Type>) {
    if (job.weights != nullptr) {
      return job.ids.wide ? poolStrips<Type, int64_t, true>(job)
                          : poolStrips<Type, int32_t, true>(job);
    }
    return job.ids.wide ? poolStrips<Type, int64_t, false>(job)
                        : poolStrips<Type, int32_t, false>(job);
  });
}

}  // namespace recfuse::RECFUSE_SIMD
