#include "ops/cuda/grid.h"

#include <c10/util/Exception.h>

namespace recfuse::cuda {
namespace {

const Grid*& slotFor(c10::DeviceType type) {
  static const Grid* onCpu = nullptr;
  static const Grid* onCuda = nullptr;
  return type == c10::kCPU ? onCpu : onCuda;
}

}  // namespace

const Grid* gridFor(c10::Device device) {
  const Grid* grid = slotFor(device.type());
  TORCH_CHECK(grid != nullptr || device.is_cpu(), "recfuse: got a tensor on ", device,
              ", but this build has no CUDA kernels. Rebuild with the CUDA toolkit installed.");
  return grid;
}

void installGrid(c10::DeviceType type, const Grid* grid) { slotFor(type) = grid; }

}  // namespace recfuse::cuda
