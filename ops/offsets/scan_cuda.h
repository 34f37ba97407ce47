#pragma once

#include "ops/cuda/threads.h"
#include "ops/offsets/scan_job.h"

namespace recfuse::cuda {

// One row of a job, as an inclusive scan of outputLength() items. The casts and the leading zero
// are folded into item() and storeSum().
struct ScanRow {
  ScanJob job;
  int64_t row;

  RECFUSE_EVERYWHERE int64_t outputLength() const {
    return job.length + (job.kind == ScanKind::Complete ? 1 : 0);
  }
  RECFUSE_EVERYWHERE uint64_t item(int64_t i) const {
    const int64_t at = job.kind == ScanKind::Inclusive ? i : i - 1;
    return at < 0 ? 0 : static_cast<uint64_t>(integerAt(job.input, row * job.length + at));
  }
  template <class Memory>
  RECFUSE_EVERYWHERE void storeSum(int64_t i, uint64_t sum) const {
    storeInteger<Memory>(job.output, row * outputLength() + i,
                         job.wideSum ? static_cast<int64_t>(sum) : static_cast<int32_t>(sum));
  }
};

// A block scans one row, tile after tile. All the jobs share the launch.
struct ScanKernel {
  static constexpr int kMaxJobs = 56;
  static constexpr int kItemsPerThread = 8;
  static constexpr int64_t kTile = kBlockThreads * kItemsPerThread;
  // A lone row that is longer goes to CUB's device-wide scan.
  static constexpr int64_t kMaxBlockLength = 8 * kTile;

  int64_t jobCount;
  int64_t firstRows[kMaxJobs + 1];
  ScanJob jobs[kMaxJobs];

  RECFUSE_EVERYWHERE int64_t rowCount() const { return firstRows[jobCount]; }
  RECFUSE_EVERYWHERE int64_t blocks() const { return blocksFor(rowCount() * kBlockThreads); }
  RECFUSE_EVERYWHERE ScanRow rowAt(int64_t row) const {
    const int64_t job = findSegment(jobCount, row, [&](int64_t i) { return firstRows[i]; });
    return {jobs[job], row - firstRows[job]};
  }

  RECFUSE_EVERYWHERE static void loadTile(const ScanRow& row, int64_t tile, int64_t thread,
                                          uint64_t (&items)[kItemsPerThread]) {
    RECFUSE_UNROLL
    for (int k = 0; k < kItemsPerThread; ++k) {
      const int64_t i = tile + thread * kItemsPerThread + k;
      items[k] = i < row.outputLength() ? row.item(i) : 0;
    }
  }
  template <class Memory>
  RECFUSE_EVERYWHERE static void storeTile(const ScanRow& row, int64_t tile, int64_t thread,
                                           const uint64_t (&sums)[kItemsPerThread],
                                           uint64_t carry) {
    RECFUSE_UNROLL
    for (int k = 0; k < kItemsPerThread; ++k) {
      const int64_t i = tile + thread * kItemsPerThread + k;
      if (i < row.outputLength()) row.storeSum<Memory>(i, carry + sums[k]);
    }
  }
};

}  // namespace recfuse::cuda
