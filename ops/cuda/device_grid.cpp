// The real grid, on torch's current stream.
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/cuda/grid.h"

namespace recfuse::cuda {
namespace {

template <class Call>
void onStream(c10::Device device, const Call& call) {
  const c10::cuda::CUDAGuard guard(device);
  const cudaError_t status = call(c10::cuda::getCurrentCUDAStream(device.index()).stream());
  TORCH_CHECK(status == cudaSuccess, "recfuse: a CUDA call failed: ", cudaGetErrorString(status));
}

class DeviceGrid final : public Grid {
 public:
  DeviceGrid() noexcept { installGrid(c10::kCUDA, this); }

  void run(c10::Device device, const KernelEntry& kernel, const void* arguments,
           size_t /*argumentBytes*/, uint32_t blocks) const override {
    void* parameters[] = {const_cast<void*>(arguments)};
    onStream(device, [&](cudaStream_t stream) {
      return cudaLaunchKernel(kernel.onDevice, dim3(blocks), dim3(kBlockThreads), parameters, 0,
                              stream);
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
