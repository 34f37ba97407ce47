// Runs the GPU kernels' own code on the CPU, for every thread of the grid, and logs each store.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <numeric>

#include "ops/cuda/grid.h"

namespace recfuse::test {

struct LoggedMemory {
  using Store = std::pair<const char*, size_t>;
  static std::vector<Store>& stores() {
    static std::vector<Store> log;
    return log;
  }
  template <class T>
  static void store(char* to, T value) {
    // Typed, so that UBSan checks the alignment that a GPU insists on.
    *reinterpret_cast<T*>(to) = value;
    stores().emplace_back(to, sizeof(T));
  }
  static void fail(const char* what, int64_t number) {
    TORCH_CHECK(false, "device assert: ", what, " ", number);
  }

  // Since the log was cleared.
  static bool wroteEachByteOnce(const at::Tensor& tensor) {
    const auto* first = static_cast<const char*>(tensor.const_data_ptr());
    std::vector<int> writes(tensor.nbytes());
    for (const auto& [to, size] : stores()) {
      if (to < first || to >= first + writes.size()) continue;
      for (size_t i = 0; i < size; ++i) ++writes.at(static_cast<size_t>(to - first) + i);
    }
    return std::ranges::all_of(writes, [](int count) { return count == 1; });
  }
};

class SimulatedGrid final : public cuda::Grid {
 public:
  // A low limit makes the threads stride, as they do on a GPU for huge inputs.
  explicit SimulatedGrid(int64_t maxBlocks) : maxBlocks_(maxBlocks) {}

  static int64_t& launches() {
    static int64_t count = 0;
    return count;
  }

  void launch(c10::Device /*device*/, const cuda::RegroupKernel& kernel) const override {
    runAll(kernel);
  }
  void launch(c10::Device /*device*/, const cuda::GatherKernel& kernel) const override {
    runAll(kernel);
  }
  void launch(c10::Device /*device*/, const cuda::PoolKernel& kernel) const override {
    runAll(kernel);
  }

  // std::inclusive_scan stands in for CUB, here and below.
  void launch(c10::Device /*device*/, const cuda::ScanKernel& kernel) const override {
    using cuda::ScanKernel;
    launches() += kernel.blocks() > 0 ? 1 : 0;
    for (int64_t index = 0; index < kernel.rowCount(); ++index) {
      const cuda::ScanRow row = kernel.rowAt(index);
      uint64_t carry = 0;
      for (int64_t tile = 0; tile < row.outputLength(); tile += ScanKernel::kTile) {
        uint64_t sum = 0;
        for (int64_t thread = 0; thread < cuda::kBlockThreads; ++thread) {
          uint64_t items[ScanKernel::kItemsPerThread];
          ScanKernel::loadTile(row, tile, thread, items);
          std::inclusive_scan(std::begin(items), std::end(items), std::begin(items), std::plus(),
                              sum);
          sum = items[ScanKernel::kItemsPerThread - 1];
          ScanKernel::storeTile<LoggedMemory>(row, tile, thread, items, carry);
        }
        carry += sum;
      }
    }
  }

  void launch(c10::Device /*device*/, const cuda::ScanRow& longRow) const override {
    ++launches();
    uint64_t sum = 0;
    for (int64_t i = 0; i < longRow.outputLength(); ++i)
      longRow.storeSum<LoggedMemory>(i, sum += longRow.item(i));
  }

  bool isCapturing(c10::Device /*device*/) const override { return false; }

 private:
  template <class Kernel>
  void runAll(const Kernel& kernel) const {
    const int64_t blocks = cuda::blocksFor(kernel.workItems(), maxBlocks_);
    launches() += blocks > 0 ? 1 : 0;
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t thread = 0; thread < cuda::kBlockThreads; ++thread)
        cuda::runThread<LoggedMemory>(kernel, blocks, block, thread);
    }
  }

  int64_t maxBlocks_;
};

}  // namespace recfuse::test
