#include "ops/rows/cpu/rounded_packs.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>

#include "ops/core/tensors.h"

namespace recfuse::rows {
namespace {

constexpr double kSmallestScale = 0x1p-60;
constexpr double kLargestScale = 0x1p60;

// How large the weights of each input are, with all outputs counted alike.
at::Tensor factorsOf(const at::Tensor& matrix) {
  const at::Tensor sizes = matrix.abs();
  const auto inverse = [](const at::Tensor& all) {
    return all.clamp_min(kSmallestScale).reciprocal_();
  };
  const at::Tensor ofInputs = sizes.mean(1);
  const at::Tensor ofOutputs = sizes.t().mv(inverse(ofInputs)).div_(sizes.size(0));
  return sizes.mv(inverse(ofOutputs))
      .div_(sizes.size(1))
      .clamp_min_(kSmallestScale)
      .mul_(ofInputs.ne(0));
}

// Without VNNI, two neighbours are multiplied by levels of up to 255, and summed in 16 bits. So
// their own levels may not add up to more than 128. It is as much as 7 bits would allow at worst.
at::Tensor scalesOf(const at::Tensor& matrix) {
  constexpr double kMostLevel = 127;
  const at::Tensor pairs = matrix.slice(0, 0, INT64_MAX, 2).add(matrix.slice(0, 1, INT64_MAX, 2));
  return pairs.abs_()
      .amax(0)
      .maximum(matrix.abs().amax(0))
      .div_(kMostLevel)
      .clamp_min_(kSmallestScale);
}

struct Parts {
  RoundedWeights weights;
  std::vector<at::Tensor> tensors;
  std::shared_ptr<InputCounts> counts;
};

}  // namespace

at::Tensor packRounded(const at::Tensor& matrix, Dot dot, std::shared_ptr<InputCounts> counts) {
  const int64_t depth = matrix.size(0);
  const int64_t width = matrix.size(1);
  at::Tensor factors = factorsOf(matrix);
  if (!(factors.max().item<double>() <= kLargestScale)) return {};
  // Powers of two leave weights that were bfloat16 as they are.
  if (!takesBytes(dot)) factors = factors.log2().round_().exp2_();
  const int64_t together = takesBytes(dot) ? 4 : 2;
  const PanelShape shape = panelShape();
  at::Tensor levels =
      at::constant_pad_nd(matrix.div(factors.masked_fill(factors.eq(0), 1).unsqueeze(1)),
                          {0, shape.padded(width) - width, 0, -depth & (together - 1)});
  at::Tensor scales;
  at::Tensor sums;
  if (takesBytes(dot)) {
    scales = scalesOf(levels);
    sums = levels.div_(scales).round_().sum(0);
  }
  levels =
      levels.to(takesBytes(dot) ? c10::kChar : c10::kBFloat16).t().contiguous().view(c10::kInt);
  std::vector<at::Tensor> panels;
  for (int64_t panel = 0; panel < shape.countFor(width); ++panel)
    panels.push_back(levels.slice(0, shape.startOf(panel, width), shape.startOf(panel + 1, width))
                         .t()
                         .flatten());

  const auto parts = std::make_shared<Parts>(Parts{.counts = std::move(counts)});
  const auto kept = [&](const at::Tensor& part) {
    return part.defined() ? bytesOf(parts->tensors.emplace_back(part.contiguous())) : nullptr;
  };
  const auto floats = [&](const at::Tensor& part) { return reinterpret_cast<float*>(kept(part)); };
  parts->weights = {dot,
                    kept(at::cat(panels)),
                    floats(at::constant_pad_nd(factors, {0, roundedDepth(depth) - depth})),
                    floats(scales),
                    floats(sums),
                    parts->counts.get()};
  return at::from_blob(&parts->weights, {sizeof(RoundedWeights)}, [parts](void*) {}, c10::kByte);
}

}  // namespace recfuse::rows
