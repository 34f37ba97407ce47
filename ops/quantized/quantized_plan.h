// recfuse::quantized_lookup: calls of FBGEMM's table-batched lookup, each with the steps that lead
// up to it, pooled straight into the columns of a regrouping.
#pragma once

#include <algorithm>
#include <array>

#include "ops/jagged/jagged_plan.h"
#include "ops/quantized/quantized_job.h"
#include "ops/regroup/column_plan.h"

namespace recfuse {

// These three are numbered as FBGEMM's, and so in a plan.
inline constexpr std::array kFbgemmPoolings{Pooling::Sum, Pooling::Mean, Pooling::None};
inline constexpr std::array kFbgemmRowTypes{Number::F32, Number::F16, Number::Int8, Number::Int4,
                                            Number::Int2};
inline constexpr int64_t kCheckCountsRepairs = 1;

inline int64_t fbgemmNumberOf(Pooling pooling) {
  return std::ranges::find(kFbgemmPoolings, pooling) - kFbgemmPoolings.begin();
}
inline int64_t fbgemmNumberOf(Number rowType) {
  return std::ranges::find(kFbgemmRowTypes, rowType) - kFbgemmRowTypes.begin();
}

// The dtypes of a result, with their numbers in FBGEMM's SparseType.
inline constexpr std::array<std::pair<c10::ScalarType, int64_t>, 3> kResultTypes{
    {{c10::kFloat, 0}, {c10::kHalf, 1}, {c10::kBFloat16, 5}}};

inline std::optional<c10::ScalarType> dtypeOfSparseType(int64_t number) {
  for (const auto& [dtype, sparseType] : kResultTypes) {
    if (sparseType == number) return dtype;
  }
  return std::nullopt;
}

enum class Pruning : uint8_t { None, Array, Hash };

struct QuantizedFeature {
  int64_t start = 0;  // of its table, in bytes
  int64_t width = 0;
  Number rowType = Number::Int8;

  // Its rows end on a whole byte.
  bool isValid() const { return width > 0 && width * bitsOf(rowType) % 8 == 0; }
};

// Whether each row of a matrix of bytes has room for one of FBGEMM's, of the type with that number.
bool holdsRows(const at::Tensor& bytes, int64_t width, int64_t rowType);

// fbgemm::bounds_check_indices. Takes the next of the op's `warnings`.
struct BoundsCheck {
  int64_t mode = 0;
  bool seesWeights = false;
  std::vector<int64_t> rows;  // for each feature
};

// One call of FBGEMM's op. The fields are in the order of the steps.
struct TableBatch {
  // It takes this many of the op's `bags`. Several parts stand for their cat.
  size_t idParts = 1;
  size_t boundParts = 1;
  size_t weightParts = 0;
  // If not empty, each feature has a part of ids and one of lengths. Those that are marked here
  // stand for their tile(), whose count is the next of the op's `sizes`.
  std::vector<bool> tiled;

  // Without its scan. If `sized`, its size hint is the next of the op's `sizes`.
  std::optional<JaggedPlan> permute;
  std::vector<int64_t> order;
  bool sized = false;
  // If present, the bounds are lengths. Else they are offsets.
  std::optional<ScanSpec> scan;

  std::optional<BoundsCheck> checkBeforePruning;
  Pruning pruning = Pruning::None;
  std::vector<int64_t> mapStarts;  // for each feature, and the end
  std::optional<BoundsCheck> check;

  // Their rows are the next of the op's `tables`. With pruning, the map follows.
  std::vector<QuantizedFeature> features;
  int64_t rowAlignment = 1;
  Pooling pooling = Pooling::Sum;
  c10::ScalarType dtype = c10::kFloat;

  size_t partCount() const { return idParts + boundParts + weightParts; }
  size_t tableCount() const { return pruning == Pruning::None ? 1 : 2; }
  size_t checkCount() const { return (checkBeforePruning ? 1 : 0) + (check ? 1 : 0); }
  bool takesSize() const { return sized || !tiled.empty(); }
  bool canTile() const;
  int64_t rowBytes(const QuantizedFeature& feature) const;
  // Of the result.
  int64_t width() const;
};

struct QuantizedPlan {
  static constexpr int64_t kVersion = 2;

  std::vector<TableBatch> batches;
  // Its first sources are the batches, and the rest are the op's `others`.
  ColumnPlan columns;

  void write(PlanWriter& writer) const;
  static QuantizedPlan read(PlanReader& reader);
};

}  // namespace recfuse
