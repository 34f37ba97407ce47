#pragma once

#include "ops/cuda/kernel.h"

namespace recfuse::emulator {

enum class Fault : uint8_t {
  None,
  NoBarrierAfterWrite,
  NoBarrierBeforeWrite,
  ShuffleAsBarrier,
  BarrierInBranch,
  MaskLacksOwnLane,
  MaskLacksSource,
  MaskNamesAbsentLane,
  MisalignedVector,
  WritesTwice,
  SkipsAWrite,
  StridedLoad,
};

// Thread t copies four numbers, after they made their way through the block and back.
struct PlantedCall {
  Fault fault;
  const int32_t* from;
  int32_t* to;
};

inline cuda::Kernel<PlantedCall> plantedKernel;

}  // namespace recfuse::emulator
