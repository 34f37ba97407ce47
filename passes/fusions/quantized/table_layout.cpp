#include "passes/fusions/quantized/table_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace recfuse {
namespace {

void requireLayout(bool holds, const char* obstacle) {
  if (!holds) throw UnknownLayout(obstacle);
}

int64_t settingOf(Node* lookup, const char* name, int64_t ifNone = -1) {
  const Value* value = argument(lookup, name);
  if (!isGiven(value)) return ifNone;
  if (const auto number = constantInt(value)) return *number;
  throw UnknownLayout(fmt::format("its {} is not a constant", name));
}

std::vector<int64_t> tableOf(Node* lookup, Recipes& recipes, const char* name,
                             c10::ScalarType dtype) {
  if (auto numbers = recipes.integersOf(argument(lookup, name), dtype)) return std::move(*numbers);
  throw UnknownLayout(
      fmt::format("its {} are not a constant tensor of dtype {}", name, c10::toString(dtype)));
}

std::vector<int64_t> featureWidths(Node* lookup, Recipes& recipes, Pooling pooling,
                                   size_t features) {
  if (pooling == Pooling::None) {
    int64_t widest = 0;
    for (const char* name : {"max_int2_D", "max_int4_D", "max_int8_D", "max_float8_D",
                             "max_float16_D", "max_float32_D"})
      widest = std::max(widest, settingOf(lookup, name));
    requireLayout(widest <= kMaxPlanValue, "its rows are too wide");
    std::vector widths(features, widest);
    return widths;
  }
  const std::vector<int64_t> columns = tableOf(lookup, recipes, "D_offsets", c10::kInt);
  requireLayout(columns.size() == features + 1 && columns[0] == 0 &&
                    columns.back() == settingOf(lookup, "total_D"),
                "its D_offsets do not fit its tables and its total_D");
  std::vector<int64_t> widths;
  for (size_t i = 0; i < features; ++i) widths.push_back(columns[i + 1] - columns[i]);
  return widths;
}

Value* holderOfRows(Node* lookup, Recipes& recipes, size_t features) {
  constexpr int64_t kHost = 3;
  const std::vector<int64_t> places = tableOf(lookup, recipes, "weights_placements", c10::kInt);
  const auto isManaged = [](int64_t place) { return place == 1 || place == 2; };
  const bool onHost = places == std::vector(features, kHost);
  requireLayout(onHost || (places.size() == features && std::ranges::all_of(places, isManaged)),
                "its tables are placed on a GPU, or in two kinds of memory");
  return argument(lookup, onHost ? "dev_weights" : "uvm_weights");
}

}  // namespace

void readFeatures(Node* lookup, Recipes& recipes, TableBatch& batch) {
  const int64_t pooling = settingOf(lookup, "pooling_mode");
  requireLayout(pooling >= 0 && pooling < std::ssize(kFbgemmPoolings),
                "its pooling mode is unknown");
  batch.pooling = kFbgemmPoolings[pooling];
  batch.rowAlignment = settingOf(lookup, "row_alignment", 1);
  requireLayout(batch.rowAlignment > 0 && batch.rowAlignment <= kMaxPlanValue &&
                    std::has_single_bit(static_cast<uint64_t>(batch.rowAlignment)),
                "its row alignment is not a power of two");

  const std::vector<int64_t> starts = tableOf(lookup, recipes, "weights_offsets", c10::kLong);
  const std::vector<int64_t> types = tableOf(lookup, recipes, "weights_tys", c10::kByte);
  requireLayout(!starts.empty() && std::ssize(starts) <= kMaxPlanItems &&
                    types.size() == starts.size() && std::ranges::min(starts) >= 0,
                "its weights_offsets and weights_tys do not fit each other");
  requireLayout(std::ranges::max(types) < std::ssize(kFbgemmRowTypes),
                "its rows are not float32, float16, int8, int4 or int2");
  const std::vector<int64_t> widths = featureWidths(lookup, recipes, batch.pooling, starts.size());
  for (size_t i = 0; i < starts.size(); ++i)
    batch.features.push_back({starts[i], widths[i], kFbgemmRowTypes[types[i]]});
  requireLayout(std::ranges::all_of(batch.features, &QuantizedFeature::isValid),
                "a table has no columns, or its rows end inside a byte");
}

Value* readTableLayout(Node* lookup, Recipes& recipes, TableBatch& batch) {
  const Value* weights = argument(lookup, "indice_weights");
  requireLayout(!isGiven(weights) || isTensor(weights), "its weights may be None");
  readFeatures(lookup, recipes, batch);
  const auto dtype = dtypeOfSparseType(settingOf(lookup, "output_dtype"));
  requireLayout(dtype.has_value(), "its result is not float32, float16 or bfloat16");
  batch.dtype = *dtype;
  requireLayout(batch.width() > 1,
                "its result has one column, which FBGEMM adds up in another order");
  return holderOfRows(lookup, recipes, batch.features.size());
}

}  // namespace recfuse
