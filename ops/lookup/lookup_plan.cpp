#include "ops/lookup/lookup_plan.h"

#include <algorithm>

namespace recfuse {

void LookupPlan::write(PlanWriter& writer) const {
  writer.count(bags.size());
  for (const BagSource& source : bags) {
    writer.choice(source.bounds);
    if (source.bounds == Bounds::Lengths) source.scan.write(writer);
    writer.count(source.packedKeys).flag(source.weighted);
    if (source.packedKeys > 0) writer.flag(source.sized);
  }
  writer.count(features.size());
  for (const LookupFeature& feature : features) {
    writer.count(feature.bags).count(feature.key).count(feature.table);
    writer.flag(feature.mean).flag(feature.weighted).text(feature.name);
  }
  columns.write(writer);
}

LookupPlan LookupPlan::read(PlanReader& reader) {
  LookupPlan plan;
  plan.bags.resize(reader.count("bag source count", 1));
  for (BagSource& source : plan.bags) {
    source.bounds = reader.choice("bounds", Bounds::OnePerBag);
    const bool hasLengths = source.bounds == Bounds::Lengths;
    if (hasLengths) source.scan = ScanSpec::read(reader);
    reader.require(source.scan.kind != ScanKind::Inclusive, "scan kind");
    const bool canPack = hasLengths && source.scan.kind == ScanKind::Complete;
    source.packedKeys = reader.index("packed keys", canPack ? kMaxPlanItems : 1);
    source.weighted = reader.flag("bag weights");
    source.sized = source.packedKeys > 0 && reader.flag("bag sizes");
  }
  plan.features.resize(reader.count("feature count", 1));
  for (LookupFeature& feature : plan.features) {
    feature.bags = reader.index("feature's bags", plan.bags.size());
    const BagSource& source = plan.bags[feature.bags];
    feature.key = reader.index("feature's key", std::max<size_t>(source.packedKeys, 1));
    feature.table = reader.index("feature's table", kMaxPlanItems);
    feature.mean = reader.flag("pooling mode");
    feature.weighted = reader.flag("feature weights");
    reader.require(!feature.weighted || (source.weighted && !feature.mean), "feature weights");
    feature.name = reader.text("feature name");
  }
  plan.columns = ColumnPlan::read(reader);
  reader.require(plan.columns.sources.size() >= plan.features.size(), "source count");
  for (size_t i = 0; i < plan.features.size(); ++i) {
    const ColumnSource& source = plan.columns.sources[i];
    reader.require(source.parts == 1 && source.broadcast == Broadcast::None, "feature's source");
  }
  return plan;
}

}  // namespace recfuse
