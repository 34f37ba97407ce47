// How the ops, which are ordinary C++, name the kernels in the .cu files. Includes nothing of
// torch.
#pragma once

#include <cstddef>
#include <cstdint>

namespace recfuse::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kBlockWarps = 8;
inline constexpr int kBlockThreads = kBlockWarps * kWarpLanes;

// RECFUSE_KERNEL fills in the first when nvcc compiles the source, and the second when the tests
// do.
struct KernelEntry {
  const void* onDevice = nullptr;
  void (*onHost)(const void* arguments) = nullptr;
};

template <class Arguments>
struct Kernel : KernelEntry {};

// Independent jobs that share a launch, each with blocks of its own.
template <class JobType, size_t kBytes>
struct Jobs {
  using Job = JobType;
  static constexpr int kCapacity = (kBytes - 16) / (sizeof(Job) + sizeof(uint32_t));

  int32_t count;
  uint32_t firstBlocks[kCapacity];
  Job jobs[kCapacity];
};

// A launch copies all its arguments, so the larger block is kept for the calls that need it.
template <class Job>
using FewJobs = Jobs<Job, 4096>;
template <class Job>
using ManyJobs = Jobs<Job, 32764>;

template <class Job>
struct JobKernel {
  Kernel<FewJobs<Job>> few;
  Kernel<ManyJobs<Job>> many;
};

}  // namespace recfuse::cuda
