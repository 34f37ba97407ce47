// A right kernel with a switch for each fault that the emulator must find.
#include "ops/cuda/device.h"
#include "test/emulator/planted.h"

namespace recfuse::cuda {
namespace {

using emulator::Fault;

__global__ void copyWithFault(const emulator::PlantedCall __grid_constant__ call) {
  __shared__ uint4 slots[kBlockThreads];
  const auto has = [&](Fault fault) { return call.fault == fault; };
  const size_t own = threadIdx.x;
  const size_t step = has(Fault::StridedLoad) ? 8 : 4;
  auto value = load<uint4>(call.from + own * step + (has(Fault::MisalignedVector) ? 1 : 0));

  storeShared(&slots[own], value);
  if (!has(Fault::NoBarrierAfterWrite)) __syncthreads();
  value = loadShared<uint4>(&slots[own ^ kWarpLanes]);
  if (!has(Fault::NoBarrierBeforeWrite) && !(has(Fault::BarrierInBranch) && own == 7))
    __syncthreads();
  storeShared(&slots[own], value);
  __syncthreads();
  value = loadShared<uint4>(&slots[own ^ kWarpLanes]);
  __syncthreads();

  storeShared(&slots[own ^ 1], value);
  if (has(Fault::ShuffleAsBarrier)) {
    __shfl_sync(kAllLanes, 0, 0);
  } else {
    __syncwarp();
  }
  loadShared<uint4>(&slots[own]);
  value = loadShared<uint4>(&slots[own ^ 1]);

  if (laneIndex() < 16) {
    const unsigned mask = has(Fault::MaskLacksOwnLane)      ? 0xfffe
                          : has(Fault::MaskNamesAbsentLane) ? kAllLanes
                                                            : 0xffff;
    value.x = __shfl_xor_sync(mask, value.x, has(Fault::MaskLacksSource) ? 16 : 0);
  }
  if (!has(Fault::SkipsAWrite) || own != 9) store(call.to + own * 4, value);
  if (has(Fault::WritesTwice) && own == 3) store(call.to + own * 4, value.x);
}

}  // namespace

RECFUSE_KERNEL(emulator::plantedKernel, copyWithFault);

}  // namespace recfuse::cuda
