// Running sums across a block. Only .cu files include this.
#pragma once

#include "ops/cuda/device.h"

namespace recfuse::cuda {

// Calls emit(i, sum) for each i in [begin, end), where `sum` is `carry` plus the items from `begin`
// to i, both included. Returns the last sum. All threads of the block must call it alike.
template <class Item, class Emit>
RECFUSE_DEVICE uint64_t scanInBlock(int64_t begin, int64_t end, uint64_t carry, const Item& item,
                                    const Emit& emit) {
  constexpr int kPerThread = 4;
  constexpr int kPerWarp = kPerThread * kWarpLanes;
  __shared__ uint64_t warpSums[kBlockWarps];
  const int lane = laneIndex();
  for (int64_t tile = begin; tile < end; tile += int64_t{kPerWarp} * kBlockWarps) {
    const int64_t warpBegin = tile + int64_t{warpIndex()} * kPerWarp;
    uint64_t sums[kPerThread];
    RECFUSE_UNROLL
    for (int k = 0; k < kPerThread; ++k) {
      const int64_t i = warpBegin + (k * kWarpLanes + lane);
      sums[k] = i < end ? item(i) : 0;
    }
    uint64_t warpSum = 0;
    RECFUSE_UNROLL
    for (int k = 0; k < kPerThread; ++k) {
      if (warpBegin + int64_t{k} * kWarpLanes >= end) continue;
      RECFUSE_UNROLL
      for (int distance = 1; distance < kWarpLanes; distance *= 2) {
        const uint64_t before = __shfl_up_sync(kAllLanes, sums[k], distance);
        if (lane >= distance) sums[k] += before;
      }
      sums[k] += warpSum;
      warpSum = __shfl_sync(kAllLanes, sums[k], kWarpLanes - 1);
    }
    if (lane == 0) storeShared(&warpSums[warpIndex()], warpSum);
    __syncthreads();
    uint64_t base = 0;
    RECFUSE_UNROLL
    for (int warp = 0; warp < kBlockWarps; ++warp) {
      if (warp == warpIndex()) base = carry;
      carry += loadShared<uint64_t>(&warpSums[warp]);
    }
    __syncthreads();
    RECFUSE_UNROLL
    for (int k = 0; k < kPerThread; ++k) {
      const int64_t i = warpBegin + (k * kWarpLanes + lane);
      if (i < end) emit(i, base + sums[k]);
    }
  }
  return carry;
}

template <class Item>
RECFUSE_DEVICE uint64_t sumInBlock(int64_t begin, int64_t end, const Item& item) {
  return scanInBlock(begin, end, 0, item, [](int64_t, uint64_t) {});
}

}  // namespace recfuse::cuda
