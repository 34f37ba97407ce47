#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/iterator/transform_output_iterator.h>

#include <cstdio>
#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

#include "ops/cuda/launch.h"
#include "ops/jagged/jagged_cuda.h"
#include "ops/lookup/pool_cuda.h"
#include "ops/regroup/regroup_cuda.h"

namespace recfuse::cuda {
namespace {

struct DeviceMemory {
  template <class T>
  RECFUSE_EVERYWHERE static void store(char* to, T value) {
    *reinterpret_cast<T*>(to) = value;
  }
  // As the device-side asserts of torch's own kernels: the next synchronization raises.
  RECFUSE_EVERYWHERE static void fail(const char* what, int64_t number) {
    printf("recfuse: %s %lld\n", what, static_cast<long long>(number));
#ifdef __CUDA_ARCH__
    __trap();
#endif
  }
};

// __grid_constant__ lets the threads index the arguments where they lie, with no local copy.
template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads) runItems(const __grid_constant__ Kernel kernel) {
  runThread<DeviceMemory>(kernel, gridDim.x, blockIdx.x, threadIdx.x);
}

__global__ void __launch_bounds__(kBlockThreads)
    runScans(const __grid_constant__ ScanKernel kernel) {
  using BlockScan = cub::BlockScan<uint64_t, kBlockThreads>;
  __shared__ typename BlockScan::TempStorage shared;
  for (int64_t index = blockIdx.x; index < kernel.rowCount(); index += gridDim.x) {
    const ScanRow row = kernel.rowAt(index);
    uint64_t carry = 0;
    for (int64_t tile = 0; tile < row.outputLength(); tile += ScanKernel::kTile) {
      uint64_t sums[ScanKernel::kItemsPerThread];
      uint64_t tileSum = 0;
      ScanKernel::loadTile(row, tile, threadIdx.x, sums);
      BlockScan(shared).InclusiveSum(sums, sums, tileSum);
      ScanKernel::storeTile<DeviceMemory>(row, tile, threadIdx.x, sums, carry);
      carry += tileSum;
      __syncthreads();
    }
  }
}

struct ReadItem {
  ScanRow row;
  RECFUSE_EVERYWHERE uint64_t operator()(int64_t i) const { return row.item(i); }
};

template <class Out>
struct CastSum {
  bool wideSum;
  RECFUSE_EVERYWHERE Out operator()(uint64_t sum) const {
    return static_cast<Out>(wideSum ? static_cast<int64_t>(sum) : static_cast<int32_t>(sum));
  }
};

template <class Out>
cudaError_t scanDeviceWide(const ScanRow& row, void* workspace, size_t& bytes,
                           cudaStream_t stream) {
  const auto items =
      thrust::make_transform_iterator(thrust::counting_iterator<int64_t>(0), ReadItem{row});
  const auto sums = thrust::make_transform_output_iterator(
      reinterpret_cast<Out*>(row.job.output.data), CastSum<Out>{row.job.wideSum});
  return cub::DeviceScan::InclusiveSum(workspace, bytes, items, sums, row.outputLength(), stream);
}

}  // namespace

template <class Kernel>
cudaError_t launchItems(const Kernel& kernel, cudaStream_t stream) {
  static_assert(sizeof(Kernel) <= 4096);
  const auto blocks = static_cast<unsigned>(blocksFor(kernel.workItems()));
  if (blocks == 0) return cudaSuccess;
  runItems<<<blocks, kBlockThreads, 0, stream>>>(kernel);
  return cudaGetLastError();
}

template cudaError_t launchItems(const RegroupKernel&, cudaStream_t);
template cudaError_t launchItems(const GatherKernel&, cudaStream_t);
template cudaError_t launchItems(const PoolKernel&, cudaStream_t);

cudaError_t launchScans(const ScanKernel& kernel, cudaStream_t stream) {
  static_assert(sizeof(ScanKernel) <= 4096);
  if (kernel.blocks() == 0) return cudaSuccess;
  runScans<<<static_cast<unsigned>(kernel.blocks()), kBlockThreads, 0, stream>>>(kernel);
  return cudaGetLastError();
}

cudaError_t launchLongScan(const ScanRow& row, void* workspace, size_t& bytes,
                           cudaStream_t stream) {
  return row.job.output.wide ? scanDeviceWide<int64_t>(row, workspace, bytes, stream)
                             : scanDeviceWide<int32_t>(row, workspace, bytes, stream);
}

}  // namespace recfuse::cuda
