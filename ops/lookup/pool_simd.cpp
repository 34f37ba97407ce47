// The pooling loop. It adds and rounds as aten::embedding_bag does.
#include <type_traits>

#include "ops/cpu/lanes.h"
#include "ops/lookup/pool_job.h"

namespace recfuse::RECFUSE_SIMD {
namespace {

// Small tables are prefetched too: a model's many tables do not fit in the cache together.
constexpr int64_t kPrefetchDistance = 16;

RECFUSE_INLINE int64_t endOfBag(const PoolJob& job, int64_t bag, int64_t start) {
  if (job.boundsKind == Bounds::Lengths) return start + integerAt(job.bounds, bag);
  if (job.boundsKind == Bounds::OnePerBag) return start + 1;
  return bag + 1 == job.bags ? job.idCount : integerAt(job.bounds, bag + 1);
}

// On x86, torch pools with FBGEMM.
template <Number Type, int N>
RECFUSE_INLINE Vector<float, N> roundSum(Vector<float, N> sum) {
#ifdef __x86_64__
  return roundAsFbgemm<Type, N>(sum);
#else
  return roundTo<Type, N>(sum);
#endif
}

// In place of the type of the ids: the loop asks the job for all that is no plain sum or mean.
struct AnyJob {};

template <int N>
RECFUSE_INLINE Vector<float, N> maximumOf(Vector<float, N> most, Vector<float, N> next,
                                          bool keepsNan) {
  if (keepsNan) return larger(most, next);
  return next > most ? next : most;
}

// Pools Count * N columns, which stay in registers for the length of a bag.
template <Number Type, class Id, bool Weighted, int N, int Count>
__attribute__((noinline)) bool poolColumns(const PoolJob& shared, int64_t column) {
  const PoolJob job = shared;  // a copy that the stores cannot alias
  constexpr int64_t kStep = N * sizeOf(Type);
  const char* table = job.table.data + column * sizeOf(Type);
  char* out = job.output.data + column * job.output.elementSize;
  constexpr bool kAny = std::is_same_v<Id, AnyJob>;
  const auto idAt = [&](int64_t i) -> uint64_t {
    if constexpr (kAny) {
      return job.ids.data != nullptr ? integerAt(job.ids, i * job.idStep) : i;
    } else {
      return load<Id>(job.ids.data + i * job.idStep * sizeof(Id));
    }
  };
  const auto rowBytes = static_cast<uint64_t>(job.table.rowStride);
  int64_t i = job.boundsKind == Bounds::Starts ? integerAt(job.bounds, 0) : 0;
  for (int64_t at = i; at < i + kPrefetchDistance && at < job.idCount; ++at)
    prefetchBytes<Count * kStep>(table, idAt(at) * rowBytes);
  // Adding to -0 copies a row exactly; a sum starts from +0.
  const auto zero = splat<N>(job.boundsKind == Bounds::OnePerBag ? -0.0F : 0.0F);

  for (int64_t bag = 0; bag < job.bags; ++bag, out += job.output.rowStride) {
    const int64_t end = endOfBag(job, bag, i);
    int64_t length = kAny ? 0 : end - i;
    Vector<float, N> sums[Count];
#pragma GCC unroll 8
    for (int k = 0; k < Count; ++k) sums[k] = zero;
    for (; i < end; ++i) {
      const uint64_t id = idAt(i);
      if (id >= static_cast<uint64_t>(job.tableRows)) return false;
      if (i + kPrefetchDistance < job.idCount)
        prefetchBytes<Count * kStep>(table, idAt(i + kPrefetchDistance) * rowBytes);
      if (kAny && id == static_cast<uint64_t>(job.paddingId)) continue;
      length += kAny ? 1 : 0;
      const char* row = table + id * rowBytes;
      float weight = 1;
      if constexpr (Weighted) weight = loadFloats<Type, 1>(job.weights + i * sizeOf(Type))[0];
#pragma GCC unroll 8
      for (int k = 0; k < Count; ++k) {
        const auto values = loadFloats<Type, N>(row + k * kStep);
        if (kAny && job.pooling == Pooling::Max) {
          sums[k] = length == 1 ? values : maximumOf<N>(sums[k], values, job.keepsNan);
        } else {
          sums[k] = Weighted ? multiplyAdd<N>(values, weight, sums[k]) : sums[k] + values;
        }
      }
    }
    const bool divides = job.pooling == Pooling::Mean && length > 1;
#pragma GCC unroll 8
    for (int k = 0; k < Count; ++k) {
      auto result = kAny && length == 0 ? splat<N>(job.ifEmpty) : roundSum<Type, N>(sums[k]);
      if (divides) {
        result =
            roundTo<Type, N>(result / roundTo<Type, 1>(splat<1>(static_cast<float>(length)))[0]);
      }
      storeAs<N>(job.output.type, out + int64_t{k} * N * job.output.elementSize, result);
    }
  }
  return true;
}

template <Number Type, class Id, bool Weighted>
bool poolStrips(const PoolJob& job) {
  return forEachStrip(job.width, [&]<int N, int Count>(int64_t column) {
    return poolColumns<Type, Id, Weighted, N, Count>(job, column);
  });
}

}  // namespace

bool poolBags(const PoolJob& job) {
  if ((job.ids.data == nullptr && job.idCount > 0) || job.pooling == Pooling::Max ||
      job.paddingId >= 0 || job.ifEmpty != 0) {
    return job.weights != nullptr ? poolStrips<Number::F32, AnyJob, true>(job)
                                  : poolStrips<Number::F32, AnyJob, false>(job);
  }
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
