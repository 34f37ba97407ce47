// The unfused range ops in ATen calls, for the fused op's odd cases and the fb:: library.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/repeat_interleave.h>

#include "ops/core/tensors.h"

namespace recfuse {

inline void checkRanges(const at::Tensor& ranges) {
  TORCH_CHECK(ranges.dim() == 3 && ranges.sym_size(2) == 2 && isIndexType(ranges.scalar_type()),
              "ranges must be int32 or int64 of shape [N, M, 2], but are ", ranges.dtype(),
              " of shape ", ranges.sym_sizes());
}

inline void checkRangeData(const at::Tensor& data, const at::Tensor& ranges) {
  checkRanges(ranges);
  TORCH_CHECK(data.dim() == 1 && data.device() == ranges.device(),
              "the data must be 1-D and on the device of its ranges, but has shape ",
              data.sym_sizes());
}

// An empty range is skipped wherever it starts, as in Caffe2.
inline void checkRange(int64_t start, int64_t length, int64_t size) {
  TORCH_CHECK(length == 0 || (start >= 0 && length > 0 && start <= size && length <= size - start),
              "the range of ", length, " values from ", start, " lies outside the ", size,
              " values of the data");
}

// Calls visit(row, start, length) for each range of a contiguous CPU tensor, clipped.
template <class Visit>
void forEachRange(const at::Tensor& ranges, int64_t maxLength, const Visit& visit) {
  const int64_t rows = ranges.size(0);
  const int64_t perRow = ranges.size(1);
  withTyped(integersOf(ranges), [&](const auto* pair) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < perRow; ++i, pair += 2) {
        visit(row, int64_t{pair[0]}, std::min<int64_t>(pair[1], maxLength));
      }
    }
  });
}

inline at::Tensor clipRangesReference(const at::Tensor& ranges, int64_t maxLength) {
  checkRanges(ranges);
  at::Tensor clipped = ranges.clone(at::MemoryFormat::Contiguous);
  clipped.select(2, 1).copy_(clipped.select(2, 1).to(c10::kLong).clamp_max(maxLength));
  return clipped;
}

// The values, and the lengths of each row.
inline std::tuple<at::Tensor, at::Tensor> gatherRangesReference(const at::Tensor& data,
                                                                const at::Tensor& ranges) {
  checkRangeData(data, ranges);
  forEachRange(ranges.cpu().contiguous(), INT64_MAX, [&](int64_t, int64_t start, int64_t length) {
    checkRange(start, length, data.numel());
  });
  const at::Tensor pairs = ranges.reshape({-1, 2}).to(c10::kLong);
  const at::Tensor lengths = pairs.select(1, 1);
  const at::Tensor shifts = pairs.select(1, 0).add(lengths).sub(lengths.cumsum(0));
  const at::Tensor positions = shifts.repeat_interleave(lengths);
  return {data.index_select(0, positions.add(at::arange(positions.numel(), positions.options()))),
          ranges.select(2, 1).sum({1}, false, ranges.scalar_type())};
}

}  // namespace recfuse
