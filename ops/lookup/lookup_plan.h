// recfuse::pooled_lookup: features pooled straight into the columns of a regrouping.
#pragma once

#include "ops/lookup/pool_job.h"
#include "ops/offsets/scan_plan.h"
#include "ops/regroup/column_plan.h"

namespace recfuse {

// Takes the next of the op's inputs: ids, then bounds (unless OnePerBag), then weights and
// sizes (if any).
struct BagSource {
  Bounds bounds = Bounds::Lengths;
  // For Lengths: what made offsets of them.
  ScanSpec scan;
  // If not 0, the ids of this many keys lie end to end, and the lengths are [keys, batch].
  size_t packedKeys = 0;
  bool weighted = false;
  // A host tensor says how many ids each packed key has. Otherwise its lengths do.
  bool sized = false;

  auto operator<=>(const BagSource&) const = default;

  size_t weightsInput() const { return bounds == Bounds::OnePerBag ? 1 : 2; }
  size_t sizesInput() const { return weightsInput() + (weighted ? 1 : 0); }
  size_t inputCount() const { return sizesInput() + (sized ? 1 : 0); }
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
  static constexpr int64_t kVersion = 1;

  std::vector<BagSource> bags;
  std::vector<LookupFeature> features;
  // Its first sources are the features. The others take the inputs that the bags left.
  ColumnPlan columns;

  void write(PlanWriter& writer) const;
  static LookupPlan read(PlanReader& reader);
};

}  // namespace recfuse
