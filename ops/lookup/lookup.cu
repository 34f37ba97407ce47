// A team of lanes pools one bag. Each lane sums 16 bytes of the rows, in the order of the ids, as
// torch's own kernel does. The lanes load the ids side by side, and pass them round by shuffle.
#include "ops/cuda/device.h"
#include "ops/lookup/lookup_cuda.h"

namespace recfuse::cuda {
namespace {

// Loaded before the first is added. A team has at least so many lanes.
constexpr int kRowsInFlight = 4;

struct Team {
  int lanes;
  int lane;
  unsigned mask;
};

struct Bag {
  int64_t index;
  int32_t start;
  int32_t end;
};

RECFUSE_DEVICE Bag findBag(const LookupJob& job, int64_t index) {
  const auto bag = static_cast<int32_t>(index);
  if (job.boundsKind == Bounds::OnePerBag) return {index, bag, bag + 1};
  const Integers bounds{job.bounds, job.wideBounds};
  if (bag == 0 && job.totalAt != 0 && loadInteger(bounds, job.totalAt) != job.idCount)
    fail("the lengths do not sum to the ids of feature", job.feature);
  // On a GPU, torch starts the first bag at 0 and ends the last with the ids, whatever the offsets.
  const bool asTorch = job.boundsKind == Bounds::Starts;
  const int64_t start = asTorch && bag == 0 ? 0 : loadInteger(bounds, index);
  const int64_t end = asTorch && bag + 1 == job.bags ? job.idCount : loadInteger(bounds, index + 1);
  if (start < 0 || start > end || end > job.idCount)
    fail("the lengths do not fit the ids of feature", job.feature);
  return {index, static_cast<int32_t>(start), static_cast<int32_t>(end)};
}

// The row's place in the table, in bytes. -1 for padding.
RECFUSE_DEVICE int64_t findRow(const LookupJob& job, int32_t i) {
  const int64_t at = job.idColumns == 0
                         ? i * job.idStep
                         : i / job.idColumns * job.idRowStep + i % job.idColumns * job.idStep;
  int64_t id = -1;
  if (job.idType != Number::F32) {
    id = loadInteger({job.ids, job.idType == Number::I64}, at);
  } else if (const auto value = load<float>(job.ids + at * 4); value > -1.0F && value < 0x1p62F) {
    id = static_cast<int64_t>(value);
  }
  if (id < 0 || id >= job.tableRows) fail("an id is out of range in feature", job.feature);
  return id == job.paddingId ? -1 : id * job.tableStride;
}

template <class T, int kWidth>
RECFUSE_DEVICE Vector<T, kWidth> poolColumns(const LookupJob& job, const Team& team, const Bag& bag,
                                             int32_t column) {
  const bool hasColumns = column < job.width;
  const char* table = job.table + column * sizeof(T);
  float sums[kWidth];
  // A lone row is copied, and -0 + x is x for every x.
  RECFUSE_UNROLL
  for (float& sum : sums) sum = job.boundsKind == Bounds::OnePerBag ? -0.0F : 0.0F;
  int32_t count = 0;
  for (int32_t left = bag.end - bag.start; left > 0; left -= team.lanes) {
    int64_t ownRow = -1;
    float ownWeight = 1.0F;
    if (team.lane < left) {
      const int32_t i = bag.end - left + team.lane;
      ownRow = findRow(job, i);
      if (job.weights != nullptr)
        ownWeight = static_cast<float>(load<T>(job.weights + i * sizeof(T)));
    }
    for (int first = 0; first < lesser(left, team.lanes); first += kRowsInFlight) {
      Vector<T, kWidth> rows[kRowsInFlight] = {};
      bool isLoaded[kRowsInFlight];
      RECFUSE_UNROLL
      for (int k = 0; k < kRowsInFlight; ++k) {
        const int64_t row = __shfl_sync(team.mask, ownRow, first + k, team.lanes);
        isLoaded[k] = row >= 0 && hasColumns;
        if (isLoaded[k]) rows[k] = load<Vector<T, kWidth>>(table + row);
      }
      RECFUSE_UNROLL
      for (int k = 0; k < kRowsInFlight; ++k) {
        const float weight = job.weights == nullptr
                                 ? 1.0F
                                 : __shfl_sync(team.mask, ownWeight, first + k, team.lanes);
        if (!isLoaded[k]) continue;
        RECFUSE_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const auto value = static_cast<float>(rows[k].items[i]);
          if (job.pooling != Pooling::Max) {
            sums[i] = fmaf(value, weight, sums[i]);
          } else if (count == 0 || value > sums[i]) {
            sums[i] = value;
          }
        }
        ++count;
      }
    }
  }
  Vector<T, kWidth> pooled;
  const bool divides = job.pooling == Pooling::Mean && count > 0;
  RECFUSE_UNROLL
  for (int i = 0; i < kWidth; ++i)
    pooled.items[i] = static_cast<T>(divides ? sums[i] / static_cast<float>(count) : sums[i]);
  return pooled;
}

template <class T, Number kType, int kWidth>
RECFUSE_DEVICE void poolBag(const LookupJob& job, const Team& team, const Bag& bag,
                            uint4* staging) {
  const bool storesVectors =
      job.outputType == kType && isAligned(job.output, job.outputStride, kWidth * sizeof(T));
  for (int32_t left = job.width; left > 0; left -= team.lanes * kWidth) {
    const int32_t first = job.width - left;
    const int32_t own = team.lane * kWidth;
    const auto pooled =
        poolColumns<T, kWidth>(job, team, bag, own < left ? first + own : job.width);
    if (job.output == nullptr) return;
    char* row = job.output + bag.index * job.outputStride;
    if (storesVectors) {
      if (own < left) store(row + (first + own) * sizeof(T), pooled);
      continue;
    }
    // The lanes trade columns, so that neighbours store neighbouring elements.
    T* staged = reinterpret_cast<T*>(staging + (threadIdx.x - team.lane));
    storeShared(staged + own, pooled);
    __syncwarp(team.mask);
    for (int32_t i = team.lane; i < lesser(left, team.lanes * kWidth); i += team.lanes) {
      const auto value = static_cast<float>(loadShared<T>(staged + i));
      if (job.outputType == Number::F32) {
        store(row + int64_t{first + i} * 4, value);
      } else {
        store(row + int64_t{first + i} * 2, narrow(value, job.outputType));
      }
    }
    __syncwarp(team.mask);
  }
}

template <class T, Number kType, class Batch>
__global__ void RECFUSE_BOUNDS lookUp(const Batch __grid_constant__ batch) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  __shared__ uint4 staging[kBlockThreads];
  uint32_t block = 0;
  const LookupJob& job = findJob(batch, block);
  const int64_t index = (int64_t{block} * kBlockThreads + threadIdx.x) >> job.laneBits;
  if (index >= job.bags) return;
  const int lanes = 1 << job.laneBits;
  const Team team{lanes, laneIndex() & (lanes - 1),
                  kAllLanes >> (kWarpLanes - lanes) << (laneIndex() & -lanes)};
  const Bag bag = findBag(job, index);
  if (job.width % kWidth == 0 && isAligned(job.table, job.tableStride, kVectorBytes)) {
    poolBag<T, kType, kWidth>(job, team, bag, staging);
  } else {
    poolBag<T, kType, 1>(job, team, bag, staging);
  }
}

}  // namespace

RECFUSE_KERNEL(lookupKernels[0].few, lookUp<float, Number::F32, FewJobs<LookupJob>>);
RECFUSE_KERNEL(lookupKernels[0].many, lookUp<float, Number::F32, ManyJobs<LookupJob>>);
RECFUSE_KERNEL(lookupKernels[1].few, lookUp<__half, Number::F16, FewJobs<LookupJob>>);
RECFUSE_KERNEL(lookupKernels[1].many, lookUp<__half, Number::F16, ManyJobs<LookupJob>>);
RECFUSE_KERNEL(lookupKernels[2].few, lookUp<__nv_bfloat16, Number::BF16, FewJobs<LookupJob>>);
RECFUSE_KERNEL(lookupKernels[2].many, lookUp<__nv_bfloat16, Number::BF16, ManyJobs<LookupJob>>);

}  // namespace recfuse::cuda
