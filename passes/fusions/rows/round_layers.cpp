#include "passes/fusions/rows/region_plan.h"

namespace recfuse {
namespace {

// A view of an attribute, such as its transpose, goes by that attribute's name.
std::string nameOfWeights(const IValue& weights, const ModuleState& state) {
  std::string own = weights.isTensor() ? state.nameOfTensor(weights.toTensor()) : "";
  if (!own.empty()) return own;
  for (const jit::NameValue& attribute : state.module().named_attributes()) {
    if (weights.isAliasOf(attribute.value)) return attribute.name;
  }
  return "computed weights";
}

}  // namespace

std::vector<Layer> roundLayers(RegionPlan& planned, rows::Program& program,
                               const Rewriter& rewriter) {
  if (!planned.plan.approximates) return {};
  const Rounding& rounding = rewriter.settings.rounding;
  std::vector<Layer> layers;
  std::map<int, size_t> bySource;
  for (const rows::Value& value : program.values) {
    const auto* product = value.as<rows::op::Product>();
    if (product == nullptr) continue;
    const int source = product->matrix.source;
    const auto [found, isNew] = bySource.try_emplace(source, layers.size());
    if (isNew) {
      const IValue& weights = planned.outlines[source];
      const at::Tensor matrix = product->matrix.given(rows::weightsIn(weights));
      layers.push_back({nameOfWeights(weights, rewriter.state), matrix.size(0), matrix.size(1),
                        Precision::Float32,
                        product->hasFactors ? "it takes in an item's factors instead"
                                            : "it is too small to gain"});
    }
    if (!rows::gainsByRounding(program, value)) continue;
    Layer& layer = layers[found->second];
    const size_t number = rewriter.remarks.layers.size() + found->second;
    const bool isKept = rounding.kept.contains(number);
    layer.reason = isKept ? rounding.kept.at(number) : "";
    layer.precision = isKept ? Precision::Float32 : rounding.precision;
    planned.plan.sources[source].precision = layer.precision;
    planned.plan.sources[source].layer = number;
  }
  rows::setPrecisions(program, planned.plan);
  return layers;
}

}  // namespace recfuse
