// The host's share of the two launches in jagged_cuda.h.
#pragma once

#include <ATen/ops/empty.h>

#include <numeric>
#include <span>

#include "ops/cuda/grid.h"
#include "ops/jagged/jagged_cuda.h"
#include "ops/jagged/joined_tensor.h"

namespace recfuse {

// The memory that the first launch hands to the second.
class DeviceStarts {
 public:
  DeviceStarts(int64_t items, c10::Device device)
      : items_(items),
        chunks_(cuda::Chunks::of(items + 1)),
        memory_(at::empty({chunks_.count + items + 1}, at::dtype(c10::kLong).device(device))) {}

  cuda::Starts view() const {
    auto* sums = memory_.mutable_data_ptr<int64_t>();
    return {items_, chunks_, sums + chunks_.count, sums};
  }

  // Waits for the device, for the reason given. -1 if a length is bad.
  int64_t readTotal(const char* why) const {
    cuda::requireNoCapture(memory_.device(), why);
    const at::Tensor copy = memory_.narrow(0, 0, chunks_.count).cpu();
    const std::span sums(copy.const_data_ptr<int64_t>(), static_cast<size_t>(chunks_.count));
    return std::ranges::min(sums) < 0 ? -1 : std::reduce(sums.begin(), sums.end());
  }

 private:
  int64_t items_;
  cuda::Chunks chunks_;
  at::Tensor memory_;
};

// It must have been made for no more parts than fit.
inline void describeParts(const JoinedTensor& tensor, cuda::Parts& parts) {
  parts.elementSize = static_cast<int32_t>(tensor.model().element_size());
  for (const JoinedTensor::Piece& piece : tensor.pieces()) {
    parts.data[parts.count] = piece.data;
    parts.starts[++parts.count] = piece.end;
  }
}

inline void launchGather(const cuda::GatherValues& gather, c10::Device device) {
  const int64_t items = std::max(
      {gather.outputSize, gather.lengthCount, gather.offsets.rows * (gather.offsets.length + 1)});
  // Even with nothing to write, one block checks the lengths.
  cuda::launch(device, cuda::gatherValuesKernel, gather,
               cuda::blocksFor(std::max<int64_t>(items, 1),
                               int64_t{cuda::GatherValues::kPerThread} * cuda::kBlockThreads));
}

}  // namespace recfuse
