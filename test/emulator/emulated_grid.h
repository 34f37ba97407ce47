// The grid that tests put under CPU tensors. It runs the kernels' real source, block after block.
#pragma once

#include "ops/cuda/grid.h"
#include "test/emulator/memory.h"
#include "test/emulator/threads.h"

namespace recfuse::emulator {

class EmulatedGrid final : public cuda::Grid {
 public:
  struct Launch {
    const cuda::KernelEntry* kernel;
    std::vector<char> arguments;
    uint32_t blocks;

    // From this block on.
    void run(uint32_t first = 0) const {
      for (uint32_t block = first; block < blocks; ++block) {
        const auto failure = runBlock(block, [&] { kernel->onHost(arguments.data()); });
        endBlock();
        TORCH_CHECK(!failure, *failure, ", in block ", block);
      }
    }
  };

  EmulatedGrid() { cuda::installGrid(c10::kCPU, this); }
  EmulatedGrid(const EmulatedGrid&) = delete;
  EmulatedGrid& operator=(const EmulatedGrid&) = delete;
  ~EmulatedGrid() override { cuda::installGrid(c10::kCPU, nullptr); }

  void run(c10::Device /*device*/, const cuda::KernelEntry& kernel, const void* arguments,
           size_t bytes, uint32_t blocks) const override {
    const auto* first = static_cast<const char*>(arguments);
    launches.push_back({&kernel, {first, first + bytes}, blocks});
    if (!onlyRecords) launches.back().run();
  }
  bool isCapturing(c10::Device /*device*/) const override { return capturing; }

  mutable std::vector<Launch> launches;
  bool capturing = false;
  bool onlyRecords = false;
};

}  // namespace recfuse::emulator
