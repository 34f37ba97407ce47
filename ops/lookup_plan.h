// recfuse::pooled_lookup: features pooled straight into the columns of a regrouping.
#pragma once

#include "ops/column_plan.h"
#include "ops/scan_plan.h"

namespace recfuse {

// Takes the next of the op's inputs: ids, then bounds (unless OnePerBag), then weights (if any).
struct BagSource {
  Bounds bounds = Bounds::Lengths;
  // For Lengths: what made offsets of them.
  ScanSpec scan;
  // If not 0, the ids of this many keys lie end to end, and the lengths are [keys, batch].
  size_t packedKeys = 0;
  bool weighted = false;

  size_t inputCount() const {
    return (bounds == Bounds::OnePerBag ? 1U : 2U) + (weighted ? 1U : 0U);
  }
};

struct LookupFeature {
  size_t bags = 0;
  size_t key = 0;
  size_t table = 0;
  bool mean = false;
  bool weighted = false;
  std::string name;  // for errors
};

struct LookupPlan {
  std::vector<BagSource> bags;
  std::vector<LookupFeature> features;
  // Its first sources are the features. The others take the inputs that the bags left.
  ColumnPlan columns;

  void write(PlanWriter& writer) const;
  static LookupPlan read(PlanReader& reader);
};

}  // namespace recfuse
