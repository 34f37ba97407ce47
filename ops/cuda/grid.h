// Where GPU kernels run. The ops prepare their launches in ordinary C++, against this interface, so
// that tests can put a simulated grid under CPU tensors and cover all of that code without a GPU.
#pragma once

#include <c10/core/Device.h>

#include "ops/jagged/jagged_cuda.h"
#include "ops/lookup/pool_cuda.h"
#include "ops/offsets/scan_cuda.h"
#include "ops/regroup/regroup_cuda.h"

namespace recfuse::cuda {

// Launches go to the device's current stream, and do not wait.
class Grid {
 public:
  virtual ~Grid() = default;
  virtual void launch(c10::Device device, const RegroupKernel& kernel) const = 0;
  virtual void launch(c10::Device device, const GatherKernel& kernel) const = 0;
  virtual void launch(c10::Device device, const PoolKernel& kernel) const = 0;
  virtual void launch(c10::Device device, const ScanKernel& kernel) const = 0;
  virtual void launch(c10::Device device, const ScanRow& longRow) const = 0;
  // While a CUDA graph is captured, nothing may be read back.
  virtual bool isCapturing(c10::Device device) const = 0;
};

// Null for a device whose tensors the SIMD kernels take.
const Grid* gridFor(c10::Device device);

// Null removes it. Not thread-safe: for start-up and tests.
void installGrid(c10::DeviceType type, const Grid* grid);

}  // namespace recfuse::cuda
