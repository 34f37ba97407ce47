// torch's ops for attention, spelled out. A pass later finds attention however it was spelled.
#include <cmath>

#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

using enum Operation;
using SoftmaxKind = op::Softmax::Kind;

double usualScale(const Call& call, const View& query) {
  return 1 / std::sqrt(call.to.sizes.fix(call.to.sizes.product(query.sizes.back())));
}

View scoresOf(const Call& call, const View& query, const View& key, double scale) {
  return call.map(Mul, timesView(call, query, swapLastTwo(call, key)), scale);
}

Results importAttention(Call& call) {
  require(call.setting("dropout_p") == 0, "it drops out");
  const View query = factorOf(call, call[0]);
  // Where an operand is empty, torch broadcasts none.
  const auto leadingSizes = [&](size_t i) {
    return call[i].tensor().sizes().slice(0, call[i].tensor().dim() - 2);
  };
  const bool broadcasts = leadingSizes(0) != leadingSizes(1) || leadingSizes(0) != leadingSizes(2);
  for (size_t i = 0; broadcasts && i < 3; ++i) {
    for (const Extent& size : call.view(i).sizes) call.to.sizes.forbidZero(size);
  }
  View scores =
      scoresOf(call, query, factorOf(call, call[1]),
               call.given("scale") != nullptr ? call.setting("scale") : usualScale(call, query));
  if (call.setting("is_causal") != 0)
    scores = call.map(Where, lowerTriangleOf(call, scores, 0), scores, -INFINITY);
  if (const Tracked* mask = call.given("attn_mask")) {
    const View hiding = mask->dtype() == c10::kBool
                            ? call.map(Where, call.floats(*mask), 0.0, -INFINITY)
                            : call.floats(*mask);
    scores = call.map(Add, scores, hiding);
  }
  return timesView(call, softmaxOf(call, scores, scores.rank() - 1, SoftmaxKind::ZerosIfAllHidden),
                   factorOf(call, call[2]));
}

// As [batch, heads, queries, keys]. torch's fused ops hide a key wherever their mask is not 0.
View hiddenByMask(const Call& call, const Tracked& mask, const View& scores) {
  enum MaskType : uint8_t { kForAllRows, kOfKeys, kWhole };
  const auto type = static_cast<int64_t>(call.setting("mask_type", -1));
  View view = call.to.operand(mask, c10::kBool);
  require(type >= kForAllRows && type <= kWhole && view.rank() == (type == kWhole ? 4 : 2),
          "its mask is of no known kind");
  const std::vector<int64_t> places = type == kForAllRows ? std::vector<int64_t>{2, 3}
                                      : type == kOfKeys   ? std::vector<int64_t>{0, 3}
                                                          : std::vector<int64_t>{0, 1, 2, 3};
  for (size_t i = 0; i < places.size(); ++i)
    call.to.sizes.equate(view.sizes[i], scores.sizes[places[i]]);
  return type == kOfKeys ? call.to.unsqueezed(call.to.unsqueezed(view, 1), 1) : view;
}

// The projected result, and the weights of each head.
std::pair<View, View> attendWithHeads(const Call& call, const std::array<View, 3>& inputs,
                                      int64_t heads) {
  const auto width = static_cast<int64_t>(call.setting("embed_dim"));
  std::array<View, 3> parts;
  View projected;
  for (int64_t i = 0; i < 3; ++i) {
    for (const Extent& size : inputs[i].sizes) call.to.sizes.forbidZero(size);
    for (size_t at = 0; at < 3; ++at)
      call.to.sizes.equate(inputs[i].sizes[at], inputs[0].sizes[at]);
    if (i == 0 || inputs[i].value != inputs[i - 1].value)
      projected = layerOf(call, inputs[i], *call.given("qkv_weight"), call.given("qkv_bias"));
    const View own = call.to.sliced(projected, 2, {i * width}, {width});
    parts[i] = call.to.transposed(
        call.to.regrouped(own, {own.sizes[0], own.sizes[1], {{heads}}, {{width / heads}}}), 1, 2);
  }
  View scores = scoresOf(call, parts[0], parts[1], usualScale(call, parts[0]));
  if (const Tracked* mask = call.given("mask"))
    scores = call.map(Where, hiddenByMask(call, *mask, scores), -INFINITY, scores);
  const View weights = softmaxOf(call, scores, 3, SoftmaxKind::Plain);
  const View mixed =
      call.to.flattened(call.to.transposed(timesView(call, weights, parts[2]), 1, 2), 2, 3);
  return {layerOf(call, mixed, *call.given("proj_weight"), call.given("proj_bias")), weights};
}

Results importHeads(Call& call) {
  const auto heads = static_cast<int64_t>(call.setting("num_head"));
  auto [result, weights] = attendWithHeads(
      call, {call.floats(call[0]), call.floats(call[1]), call.floats(call[2])}, heads);
  if (call.setting("need_weights") == 0) return result;
  if (call.setting("average_attn_weights") != 0) {
    weights = call.to.squeezed(
        call.map(Div, call.to.reduced(Add, weights, {1}), static_cast<double>(heads)), 1);
  }
  return std::vector<Tracked>{{{}, result}, {{}, weights}};
}

Results importEncoderLayer(Call& call) {
  const auto given = [&](const char* name, int which) {
    return call.given(fmt::format("{}_{}", name, which));
  };
  const auto withResidual = [&](const View& x, int which, const auto& body) {
    const auto normalized = [&](const View& view) {
      return layerNormOf(call, view, 1, call.setting("eps"), given("norm_weight", which),
                         given("norm_bias", which));
    };
    return call.setting("norm_first") != 0 ? call.map(Add, body(normalized(x)), x)
                                           : normalized(call.map(Add, body(x), x));
  };
  const View attended = withResidual(call.floats(call[0]), 1, [&](const View& x) {
    return attendWithHeads(call, {x, x, x}, static_cast<int64_t>(call.setting("num_heads"))).first;
  });
  return withResidual(attended, 2, [&](const View& x) {
    const View hidden = call.map(call.setting("use_gelu") != 0 ? Gelu : Relu,
                                 layerOf(call, x, *given("ffn_weight", 1), given("ffn_bias", 1)));
    return layerOf(call, hidden, *given("ffn_weight", 2), given("ffn_bias", 2));
  });
}

const OpRows kAttentionRows{
    {{"scaled_dot_product_attention"}, {importAttention, kMultiplies}},
    {{"_native_multi_head_attention"}, {importHeads, kMultiplies}},
    {{"_transformer_encoder_layer_fwd"}, {importEncoderLayer, kMultiplies}},
};

}  // namespace
}  // namespace recfuse::rows
