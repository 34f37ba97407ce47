// What the GPU kernels of a scan take.
#pragma once

#include "ops/cuda/kernel.h"
#include "ops/offsets/scan_job.h"

namespace recfuse::cuda {

// A long row is cut into so few chunks that one block can sum all their sums.
inline constexpr int kMaxChunks = kBlockThreads;

struct Chunks {
  int32_t bits;  // each has 2^bits items
  int32_t count;

  static Chunks of(int64_t items) {
    Chunks chunks{.bits = 11, .count = 1};
    while ((items - 1) >> chunks.bits >= kMaxChunks) ++chunks.bits;
    if (items > 0) chunks.count += static_cast<int32_t>((items - 1) >> chunks.bits);
    return chunks;
  }
};

// A block takes one chunk of one row of the output.
struct ScanTask {
  ScanJob job;
  Chunks chunks;
  uint64_t* chunkSums;  // for each block, if rows have several chunks

  int64_t blocks() const { return job.rows * chunks.count; }
};

// The first writes the chunkSums that the second reads.
inline JobKernel<ScanTask> sumChunksKernel;
inline JobKernel<ScanTask> scanChunksKernel;

}  // namespace recfuse::cuda
