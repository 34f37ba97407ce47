// fb::clip_ranges, fb::gather_ranges, a cast of the lengths and their scan, as one op.
#include <ATen/ops/empty.h>

#include "ops/core/op_family.h"
#include "ops/cuda/grid.h"
#include "ops/jagged/jagged_plan.h"
#include "ops/jagged/ranges.h"
#include "ops/offsets/offsets.h"

namespace recfuse {
namespace {

// The number of values, or -1 if a range lies outside the `size` that there are.
template <class Index, class Length>
int64_t sumRanges(const Index* pair, int64_t rows, int64_t perRow, int64_t maxLength, int64_t size,
                  Length* sums) {
  // Unsigned, so that bad ranges may wrap. Each bad one sets the top bit.
  uint64_t total = 0;
  uint64_t signs = 0;
  const auto clip = [&](const Index* range) {
    const auto length = static_cast<uint64_t>(std::min<int64_t>(range[1], maxLength));
    const auto start = static_cast<uint64_t>(length == 0 ? 0 : int64_t{range[0]});
    signs |= start | length | (start + length) | (static_cast<uint64_t>(size) - (start + length));
    total += length;
    return length;
  };
  if (perRow == 1) {
    for (int64_t row = 0; row < rows; ++row) sums[row] = static_cast<Length>(clip(pair + 2 * row));
  }
  for (int64_t row = 0; perRow != 1 && row < rows; ++row) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < perRow; ++i, pair += 2) sum += clip(pair);
    sums[row] = static_cast<Length>(sum);
  }
  return signs >> 63 == 0 ? static_cast<int64_t>(total) : -1;
}

template <class Index>
void copyRanges(const Index* pair, int64_t count, int64_t maxLength, const at::Tensor& data,
                const at::Tensor& values) {
  constexpr int64_t kBlock = 64;
  const int64_t elementSize = data.element_size();
  const char* from = bytesOf(data);
  char* to = bytesOf(values);
  const int64_t lastBlockFrom = data.numel() * elementSize - kBlock;
  const int64_t lastBlockTo = values.numel() * elementSize - kBlock;
  for (int64_t i = 0, written = 0; i < count; ++i, pair += 2) {
    const int64_t bytes = std::min<int64_t>(pair[1], maxLength) * elementSize;
    const int64_t start = (bytes == 0 ? 0 : pair[0]) * elementSize;
    // Ranges are short and uneven. A fixed size needs no branch, and the next range overwrites the
    // excess.
    if (bytes <= kBlock && start <= lastBlockFrom && written <= lastBlockTo) [[likely]] {
      std::memcpy(to + written, from + start, kBlock);
    } else {
      std::copy_n(from + start, bytes, to + written);
    }
    written += bytes;
  }
}

class RangesKernel final : public FusedKernel {
 public:
  explicit RangesKernel(RangesPlan plan) : plan_(plan) {}

  size_t outputCount() const override { return plan_.outputCount(); }

  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    const at::Tensor& data = arguments[0].toTensor();
    const at::Tensor& ranges = arguments[1].toTensor();
    const int64_t maxLength = arguments[2].toOptional<int64_t>().value_or(INT64_MAX);
    checkRangeData(data, ranges);
    const c10::Device device = data.device();
    const c10::ScalarType lengthsType = plan_.lengthsCast.value_or(ranges.scalar_type());
    // With so few values no row's length wraps, and one dtype of lengths is as good as the other.
    const bool small =
        ranges.size(1) == 0 || std::min(data.numel(), maxLength) <= INT32_MAX / ranges.size(1);
    if (!isPlain(data, device) || !isPlain(ranges, device) || !isPlanDtype(data.scalar_type()) ||
        !isIndexType(lengthsType) || !small || maxLength < 0) {
      return false;
    }
    const at::Tensor& lengths = outputs.make(1, {ranges.size(0)}, lengthsType, device);
    if (const cuda::Grid* grid = cuda::gridFor(device)) {
      gatherOnGrid(*grid, data.contiguous(), ranges.contiguous(), maxLength, lengths, outputs);
    } else {
      gatherOnCpu(data.contiguous(), ranges.contiguous(), maxLength, lengths, outputs);
    }
    if (plan_.offsets) {
      ScanSpec scan = *plan_.offsets;
      scan.castBefore = scan.castBefore.value_or(ranges.scalar_type());
      scanInto(scan, lengths, outputs, 2);
    }
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    at::Tensor ranges = arguments[1].toTensor();
    if (!arguments[2].isNone()) ranges = clipRangesReference(ranges, arguments[2].toInt());
    const auto [values, lengths] = gatherRangesReference(arguments[0].toTensor(), ranges);
    std::vector<at::Tensor> results{values, castIfAsked(lengths, plan_.lengthsCast)};
    if (plan_.offsets) results.push_back(scanReference(*plan_.offsets, lengths));
    return results;
  }

  Outline outline(const Arguments& arguments) const override {
    const at::Tensor& data = arguments[0].toTensor();
    const at::Tensor& ranges = arguments[1].toTensor();
    checkRangeData(data, ranges);
    const at::Tensor lengths = ranges.new_empty_symint({ranges.sym_size(0)});
    std::vector<at::Tensor> results{data.new_empty({0}), castIfAsked(lengths, plan_.lengthsCast)};
    if (plan_.offsets) results.push_back(scanReference(*plan_.offsets, lengths));
    return {results, {0}};
  }

 private:
  static void gatherOnCpu(const at::Tensor& data, const at::Tensor& ranges, int64_t maxLength,
                          const at::Tensor& lengths, Outputs& outputs) {
    withTyped(integersOf(ranges), [&](const auto* pairs) {
      const int64_t total = withTyped(integersOf(lengths), [&](auto* sums) {
        return sumRanges(pairs, ranges.size(0), ranges.size(1), maxLength, data.numel(), sums);
      });
      // Some range is bad, and this names it.
      if (total < 0) gatherRangesReference(data, clipRangesReference(ranges, maxLength));
      copyRanges(pairs, ranges.numel() / 2, maxLength, data,
                 outputs.make(0, {total}, data.scalar_type(), c10::kCPU));
    });
  }

  static void gatherOnGrid(const cuda::Grid& grid, const at::Tensor& data, const at::Tensor& ranges,
                           int64_t maxLength, const at::Tensor& lengths, Outputs& outputs) {
    const at::Tensor clipped = ranges.select(2, 1).to(c10::kLong).clamp_max(maxLength).contiguous();
    const at::Tensor starts = ranges.select(2, 0).to(c10::kLong).masked_fill(clipped.eq(0), 0);
    const at::Tensor ends = flatOffsets(clipped);
    // The size must come back to the host anyway, and a bad range comes with it as -1.
    const at::Tensor outside =
        starts.minimum(clipped).lt(0).logical_or(clipped.gt(starts.neg().add(data.numel())));
    const auto total = ends[-1].masked_fill(outside.any(), -1).item<int64_t>();
    if (total < 0) gatherRangesReference(data, clipRangesReference(ranges, maxLength));
    lengths.copy_(clipped.sum(1));
    const at::Tensor& values = outputs.make(0, {total}, data.scalar_type(), data.device());
    grid.launch(data.device(),
                cuda::GatherKernel{.streams = {{bytesOf(data), bytesOf(values),
                                                static_cast<int32_t>(data.element_size())}},
                                   .inputStarts = integersOf(ranges),
                                   .outputStarts = integersOf(ends),
                                   .inputStep = 2,
                                   .outputStep = 1,
                                   .inputSegments = clipped.numel(),
                                   .outputSegments = clipped.numel(),
                                   .inputSize = data.numel(),
                                   .outputSize = total});
  }

  RangesPlan plan_;
};

}  // namespace

const OpFamily kGatherRanges({.name = "gather_ranges",
                              .parameters = "Tensor data, Tensor ranges, int? max_length=None",
                              .parse = parseKernel<RangesKernel, RangesPlan>,
                              .maxOutputs = 3});

}  // namespace recfuse
