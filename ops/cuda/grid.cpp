#include "ops/cuda/grid.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <unordered_map>

namespace recfuse::cuda {
namespace {

const Grid*& slotFor(c10::DeviceType type) {
  static const Grid* onCpu = nullptr;
  static const Grid* onCuda = nullptr;
  return type == c10::kCPU ? onCpu : onCuda;
}

bool isCapturing(c10::Device device) {
  const Grid* grid = device.is_cpu() || device.is_cuda() ? slotFor(device.type()) : nullptr;
  return grid != nullptr && grid->isCapturing(device);
}

}  // namespace

bool hasGrid(c10::Device device) {
  const Grid* grid = slotFor(device.type());
  TORCH_CHECK(grid != nullptr || device.is_cpu(), "recfuse: got a tensor on ", device,
              ", but this build has no CUDA kernels. Rebuild with the CUDA toolkit installed.");
  return grid != nullptr;
}

void installGrid(c10::DeviceType type, const Grid* grid) { slotFor(type) = grid; }

void launchBytes(c10::Device device, const KernelEntry& kernel, const void* arguments, size_t bytes,
                 int64_t blocks) {
  TORCH_CHECK(blocks <= INT32_MAX, "recfuse: the request needs more than 2^31 blocks on ", device);
  if (blocks > 0)
    slotFor(device.type())->run(device, kernel, arguments, bytes, static_cast<uint32_t>(blocks));
}

void requireNoCapture(c10::Device device, const char* why) {
  TORCH_CHECK(!isCapturing(device), "recfuse: this call cannot be captured in a CUDA graph: ", why);
}

void keepForLaunch(const at::Tensor& table) {
  if (!isCapturing(table.device())) {
    const c10::impl::VirtualGuardImpl streams(table.device().type());
    return streams.recordDataPtrOnStream(table.storage().data_ptr(),
                                         streams.getStream(table.device()));
  }
  // Nothing tells us when a graph is destroyed. The map itself stays too, as CUDA may be shut down
  // before our statics are.
  static std::mutex mutex;
  static auto& captured = *new std::unordered_map<const void*, at::Tensor>;
  const std::scoped_lock lock(mutex);
  captured.try_emplace(table.const_data_ptr(), table);
}

}  // namespace recfuse::cuda
