// librecfuse_fb.so: the unfused fb:: ops, for hosts that lack them. It is a library of its own
// because a second definition of a schema aborts the process.
#include <torch/library.h>

#include "ops/jagged/ranges.h"
#include "ops/offsets/scan_reference.h"

namespace recfuse {
namespace {

bool hasLoop(const at::Tensor& tensor) {
  return isPlain(tensor, c10::kCPU) && tensor.is_contiguous() && isPlanDtype(tensor.scalar_type());
}

at::Tensor lengthsToOffsets(const at::Tensor& lengths, bool includeLastOffset) {
  if (!hasLoop(lengths) || !isIndexType(lengths.scalar_type()) || lengths.dim() != 1) {
    return scanReference(
        {includeLastOffset ? ScanKind::Complete : ScanKind::Exclusive, ScanRules::Fb}, lengths);
  }
  const int64_t count = lengths.numel();
  at::Tensor offsets = lengths.new_empty({count + (includeLastOffset ? 1 : 0)});
  withTyped(integersOf(lengths), [&]<class Index>(const Index* from) {
    auto* to = offsets.mutable_data_ptr<Index>();
    uint64_t total = 0;
    for (int64_t i = 0; i < count; ++i) {
      to[i] = static_cast<Index>(total);
      total += static_cast<uint64_t>(from[i]);
    }
    if (includeLastOffset) to[count] = static_cast<Index>(total);
  });
  return offsets;
}

at::Tensor clipRanges(const at::Tensor& ranges, int64_t maxLength) {
  if (!hasLoop(ranges)) return clipRangesReference(ranges, maxLength);
  checkRanges(ranges);
  at::Tensor clipped = ranges.new_empty(ranges.sizes());
  withTyped(integersOf(clipped), [&]<class Index>(Index* to) {
    forEachRange(ranges, maxLength, [&](int64_t, int64_t start, int64_t length) {
      *to++ = static_cast<Index>(start);
      *to++ = static_cast<Index>(length);
    });
  });
  return clipped;
}

std::tuple<at::Tensor, at::Tensor> gatherRanges(const at::Tensor& data, const at::Tensor& ranges) {
  if (!hasLoop(data) || !hasLoop(ranges)) return gatherRangesReference(data, ranges);
  checkRangeData(data, ranges);
  at::Tensor lengths = ranges.new_zeros({ranges.size(0)});
  const int64_t size = data.numel();
  int64_t total = 0;
  withTyped(integersOf(lengths), [&]<class Index>(Index* sums) {
    forEachRange(ranges, INT64_MAX, [&](int64_t row, int64_t start, int64_t length) {
      checkRange(start, length, size);
      sums[row] = static_cast<Index>(sums[row] + length);
      total += length;
    });
  });
  at::Tensor values = data.new_empty({total});
  const int64_t elementSize = data.element_size();
  const char* from = bytesOf(data);
  char* to = bytesOf(values);
  forEachRange(ranges, INT64_MAX, [&](int64_t, int64_t start, int64_t length) {
    if (length > 0) to = std::copy_n(from + start * elementSize, length * elementSize, to);
  });
  return {values, lengths};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fb, library) {
  library.def("lengths_to_offsets(Tensor lengths, bool include_last_offset) -> Tensor",
              lengthsToOffsets);
  library.def("clip_ranges(Tensor ranges, int max_length) -> Tensor", clipRanges);
  library.def("gather_ranges(Tensor data, Tensor ranges) -> (Tensor, Tensor)", gatherRanges);
}

}  // namespace recfuse
