// Every scan is an inclusive one over its output, with the leading zero folded into its items.
#include "ops/cuda/block_scan.h"
#include "ops/offsets/scan_cuda.h"

namespace recfuse::cuda {
namespace {

struct RowChunk {
  RECFUSE_DEVICE RowChunk(const ScanTask& task, uint32_t block)
      : job(task.job),
        row(block / task.chunks.count),
        index(block % task.chunks.count),
        outputLength(job.length + (job.kind == ScanKind::Complete ? 1 : 0)),
        begin(index << task.chunks.bits),
        end(lesser(outputLength, (index + 1) << task.chunks.bits)) {}

  RECFUSE_DEVICE uint64_t operator()(int64_t i) const {
    const int64_t at = job.kind == ScanKind::Inclusive ? i : i - 1;
    return at < 0 ? 0 : static_cast<uint64_t>(loadInteger(job.input, row * job.length + at));
  }

  const ScanJob& job;
  int64_t row;
  int64_t index;
  int64_t outputLength;
  int64_t begin;
  int64_t end;
};

template <class Batch>
__global__ void RECFUSE_BOUNDS sumChunks(const Batch __grid_constant__ batch) {
  uint32_t block = 0;
  const ScanTask& task = findJob(batch, block);
  const RowChunk chunk(task, block);
  const uint64_t sum = sumInBlock(chunk.begin, chunk.end, chunk);
  if (threadIdx.x == 0) store(task.chunkSums + block, sum);
}

template <class Batch>
__global__ void RECFUSE_BOUNDS scanChunks(const Batch __grid_constant__ batch) {
  uint32_t block = 0;
  const ScanTask& task = findJob(batch, block);
  const RowChunk chunk(task, block);
  const uint64_t before = sumInBlock(block - chunk.index, block, [&](int64_t other) {
    return load<uint64_t>(task.chunkSums + other);
  });
  scanInBlock(chunk.begin, chunk.end, before, chunk, [&](int64_t i, uint64_t sum) {
    storeInteger(task.job.output, chunk.row * chunk.outputLength + i,
                 task.job.wideSum ? static_cast<int64_t>(sum) : static_cast<int32_t>(sum));
  });
}

}  // namespace

RECFUSE_KERNEL(sumChunksKernel.few, sumChunks<FewJobs<ScanTask>>);
RECFUSE_KERNEL(sumChunksKernel.many, sumChunks<ManyJobs<ScanTask>>);
RECFUSE_KERNEL(scanChunksKernel.few, scanChunks<FewJobs<ScanTask>>);
RECFUSE_KERNEL(scanChunksKernel.many, scanChunks<ManyJobs<ScanTask>>);

}  // namespace recfuse::cuda
