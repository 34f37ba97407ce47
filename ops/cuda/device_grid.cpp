// The real grid: torch's current stream and allocator, around the launches of launch.cu.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/cuda/grid.h"
#include "ops/cuda/launch.h"

namespace recfuse::cuda {
namespace {

template <class Call>
void onStream(c10::Device device, const Call& call) {
  const c10::cuda::CUDAGuard guard(device);
  const cudaError_t status = call(c10::cuda::getCurrentCUDAStream(device.index()).stream());
  TORCH_CHECK(status == cudaSuccess, "recfuse: a CUDA call failed: ", cudaGetErrorString(status));
}

template <class Kernel>
void launchOn(c10::Device device, const Kernel& kernel) {
  onStream(device, [&](cudaStream_t stream) { return launchItems(kernel, stream); });
}

class DeviceGrid final : public Grid {
 public:
  DeviceGrid() noexcept { installGrid(c10::kCUDA, this); }

  void launch(c10::Device device, const RegroupKernel& kernel) const override {
    launchOn(device, kernel);
  }
  void launch(c10::Device device, const GatherKernel& kernel) const override {
    launchOn(device, kernel);
  }
  void launch(c10::Device device, const PoolKernel& kernel) const override {
    launchOn(device, kernel);
  }
  void launch(c10::Device device, const ScanKernel& kernel) const override {
    onStream(device, [&](cudaStream_t stream) { return launchScans(kernel, stream); });
  }
  void launch(c10::Device device, const ScanRow& longRow) const override {
    onStream(device, [&](cudaStream_t stream) {
      size_t bytes = 0;
      const cudaError_t status = launchLongScan(longRow, nullptr, bytes, stream);
      if (status != cudaSuccess) return status;
      const c10::DataPtr workspace = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
      return launchLongScan(longRow, workspace.get(), bytes, stream);
    });
  }
  bool isCapturing(c10::Device device) const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    onStream(device, [&](cudaStream_t stream) { return cudaStreamIsCapturing(stream, &status); });
    return status != cudaStreamCaptureStatusNone;
  }
};

const DeviceGrid kDeviceGrid;

}  // namespace
}  // namespace recfuse::cuda
