// recfuse::grouped_lookups: calls of aten::embedding and aten::embedding_bag, each with a result of
// its own.
#pragma once

#include <vector>

#include "ops/core/kernel_types.h"
#include "ops/core/plan_text.h"

namespace recfuse {

// Takes the next of the op's inputs: ids, then for a bag its offsets, and weights if it has any.
struct GroupedLookup {
  Pooling pooling = Pooling::None;
  size_t table = 0;
  bool castsIds = false;  // to int64
  bool includesLastOffset = false;
  bool weighted = false;
  std::optional<int64_t> paddingId;
  std::string name;  // for errors

  size_t inputCount() const { return pooling == Pooling::None ? 1 : weighted ? 3 : 2; }
};

struct LookupGroupPlan {
  static constexpr int64_t kVersion = 1;

  std::vector<GroupedLookup> lookups;

  void write(PlanWriter& writer) const {
    writer.count(lookups.size());
    for (const GroupedLookup& lookup : lookups) {
      writer.choice(lookup.pooling).count(lookup.table).flag(lookup.castsIds);
      writer.flag(lookup.includesLastOffset).flag(lookup.weighted);
      writer.flag(lookup.paddingId.has_value());
      if (lookup.paddingId) writer.integer(*lookup.paddingId);
      writer.text(lookup.name);
    }
  }
  static LookupGroupPlan read(PlanReader& reader) {
    LookupGroupPlan plan;
    plan.lookups.resize(reader.count("lookup count", 1));
    for (GroupedLookup& lookup : plan.lookups) {
      lookup.pooling = reader.choice("lookup kind", Pooling::None);
      lookup.table = reader.index("lookup's table", kMaxPlanItems);
      lookup.castsIds = reader.flag("cast of the ids");
      lookup.includesLastOffset = reader.flag("last offset");
      lookup.weighted = reader.flag("lookup weights");
      reader.require(!lookup.weighted || lookup.pooling == Pooling::Sum, "lookup weights");
      if (reader.flag("padding")) lookup.paddingId = reader.integer("padding id");
      lookup.name = reader.text("lookup name");
    }
    return plan;
  }
};

}  // namespace recfuse
