// A regrouping of columns (dimension 1): every spelling of one lowers to this.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/core/plan_text.h"

namespace recfuse {

enum class Broadcast : uint8_t { None, Tile, Expand };

struct ColumnSource {
  int64_t width = 0;
  // Otherwise the source may be wider.
  bool exactWidth = true;
  // The source is this many consecutive inputs, side by side.
  size_t parts = 1;
  // Each broadcast source takes the next of the op's `repeats`.
  Broadcast broadcast = Broadcast::None;
  std::optional<c10::ScalarType> cast;
};

struct ColumnRun {
  size_t source = 0;
  int64_t column = 0;
  int64_t width = 0;
};

// Its runs lie side by side, so no column is left out or written twice.
using ColumnOutput = std::vector<ColumnRun>;

struct ColumnPlan {
  static constexpr int64_t kVersion = 1;

  std::vector<ColumnSource> sources;
  std::vector<ColumnOutput> outputs;
  // Applied after the sources' dtypes were promoted, as aten::cat does.
  std::optional<c10::ScalarType> cast;
  // As permute_multi_embedding instead: one floating dtype, and the first source sets the rows.
  bool fbgemmRules = false;

  size_t inputCount() const;
  size_t repeatCount() const;
  void write(PlanWriter& writer) const;
  static ColumnPlan read(PlanReader& reader);
};

int64_t widthOf(const ColumnOutput& output);

// Extends the last run where it can, and drops an empty one.
void appendRun(ColumnOutput& output, ColumnRun run);

// Takes many windows out of one output, each in logarithmic time.
class ColumnSlicer {
 public:
  explicit ColumnSlicer(ColumnOutput output);
  void appendWindow(ColumnOutput& to, int64_t column, int64_t width) const;

 private:
  ColumnOutput runs_;
  std::vector<int64_t> ends_;
};

// The same regrouping with an input for each source, given the width of every input.
ColumnPlan splitParts(const ColumnPlan& plan, const std::vector<int64_t>& inputWidths);

// The same regrouping, whose source i is source order[i] of `plan`.
ColumnPlan reorderSources(const ColumnPlan& plan, const std::vector<size_t>& order);

// The plan that gathers `groups` of keys from inputs that hold `keys` of `widths`. A key that
// occurs twice means its first occurrence.
ColumnPlan planForKeys(const std::vector<std::vector<std::string>>& keys,
                       const std::vector<std::vector<int64_t>>& widths,
                       const std::vector<std::vector<std::string>>& groups);

}  // namespace recfuse
