// Where GPU kernels run. The ops prepare their launches in ordinary C++, against this interface, so
// that tests can put an emulator under CPU tensors and cover all of that code without a GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "ops/cuda/kernel.h"

namespace recfuse::cuda {

class Grid {
 public:
  virtual ~Grid() = default;
  // On the device's current stream, without waiting. Each block has kBlockThreads threads.
  virtual void run(c10::Device device, const KernelEntry& kernel, const void* arguments,
                   size_t argumentBytes, uint32_t blocks) const = 0;
  // Whether that stream is being captured in a CUDA graph.
  virtual bool isCapturing(c10::Device device) const = 0;
};

// Whether the device's tensors go to the GPU kernels, and not to the SIMD ones.
bool hasGrid(c10::Device device);

// Null removes it. Not thread-safe: for start-up and tests.
void installGrid(c10::DeviceType type, const Grid* grid);

void launchBytes(c10::Device device, const KernelEntry& kernel, const void* arguments, size_t bytes,
                 int64_t blocks);

template <class Arguments>
void launch(c10::Device device, const Kernel<Arguments>& kernel, const Arguments& arguments,
            int64_t blocks) {
  launchBytes(device, kernel, &arguments, sizeof(arguments), blocks);
}

inline int64_t blocksFor(int64_t items, int64_t perBlock) {
  return (items + perBlock - 1) / perBlock;
}

// In as few launches as hold the jobs. Each job has blocks().
template <class Job>
void launchJobs(c10::Device device, const JobKernel<Job>& kernel, c10::ArrayRef<Job> jobs) {
  const auto launchSome = [&]<class Batch>(const Kernel<Batch>& version) {
    Batch batch{};
    int64_t blocks = 0;
    for (; !jobs.empty() && batch.count < Batch::kCapacity; jobs = jobs.slice(1)) {
      batch.firstBlocks[batch.count] = static_cast<uint32_t>(blocks);
      batch.jobs[batch.count++] = jobs[0];
      blocks += jobs[0].blocks();
    }
    launch(device, version, batch, blocks);
  };
  while (jobs.size() > FewJobs<Job>::kCapacity) launchSome(kernel.many);
  if (!jobs.empty()) launchSome(kernel.few);
}

// Call this before the host waits for the device, which a CUDA graph cannot replay. Under capture
// it raises an error that says `why` the op waits.
void requireNoCapture(c10::Device device, const char* why);

// Call this after a launch that reads `table`, whose owner may drop it at any time. It then
// outlives the launch on this stream, and if a CUDA graph is being captured, the process.
void keepForLaunch(const at::Tensor& table);

}  // namespace recfuse::cuda
