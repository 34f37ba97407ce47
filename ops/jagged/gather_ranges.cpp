// fb::clip_ranges, fb::gather_ranges, a cast of the lengths and their scan, as one op.
#include "ops/core/op_family.h"
#include "ops/jagged/device_gather.h"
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
    std::optional<ScanSpec> spec = plan_.offsets;
    if (spec) spec->castBefore = spec->castBefore.value_or(ranges.scalar_type());
    const auto scan = spec ? prepareScan(*spec, lengths, device, outputs, 2) : std::nullopt;
    if (cuda::hasGrid(device)) {
      gatherOnGrid(data.contiguous(), ranges.contiguous(), maxLength, lengths, scan, outputs);
    } else {
      gatherOnCpu(data.contiguous(), ranges.contiguous(), maxLength, lengths, outputs);
      if (scan) runScans(*scan, device);
    }
    if (spec && !scan) outputs.adopt(2, scanReference(*spec, lengths));
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    at::Tensor ranges = arguments[1].toTensor();
    cuda::requireNoCapture(ranges.device(), kReadsSize);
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

  static void gatherOnGrid(const at::Tensor& data, const at::Tensor& ranges, int64_t maxLength,
                           const at::Tensor& lengths, const std::optional<ScanJob>& scan,
                           Outputs& outputs) {
    const c10::Device device = data.device();
    const DeviceStarts starts(ranges.numel() / 2, device);
    const cuda::SumRanges sum{integersOf(ranges), maxLength, data.numel(), starts.view()};
    cuda::launch(device, cuda::sumRangesKernel, sum, sum.output.chunks.count);
    const int64_t total = starts.readTotal(kReadsSize);
    // Some range is bad, and this names it.
    if (total < 0) gatherRangesReference(data, clipRangesReference(ranges, maxLength));
    cuda::GatherValues gather{
        .output = sum.output,
        .step = 1,
        .segments = sum.output.items,
        .outputSize = total,
        .ranges = sum.ranges,
        .itemsPerLength = ranges.size(1),
        .lengthCount = lengths.numel(),
        .lengths = integersOf(lengths),
        .offsets = scan.value_or(ScanJob{}),
        .to = {bytesOf(outputs.make(0, {total}, data.scalar_type(), device))},
        .from = {
            {1, static_cast<int32_t>(data.element_size()), {0, data.numel()}, {bytesOf(data)}}}};
    launchGather(gather, device);
  }

  static constexpr const char* kReadsSize = "gather_ranges reads the size of its result back";

  RangesPlan plan_;
};

}  // namespace

const OpFamily kGatherRanges({.name = "gather_ranges",
                              .parameters = "Tensor data, Tensor ranges, int? max_length=None",
                              .parse = parseKernel<RangesKernel, RangesPlan>,
                              .maxOutputs = 3});

}  // namespace recfuse
