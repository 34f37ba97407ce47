#include "ops/weights/weights_plan.h"

#include <c10/util/ArrayRef.h>

namespace recfuse {
namespace {

// Entry 0 only marks the device, so 0 can stand for none.
std::optional<size_t> readOptionalEntry(PlanReader& reader, const WeightsPlan& plan) {
  const size_t entry = reader.index("entry", plan.entryCount);
  return entry > 0 ? std::optional(entry) : std::nullopt;
}

int64_t readDigest(PlanReader& reader) { return reader.integer("digest", 0, INT64_MAX); }

}  // namespace

std::string WeightsPlan::pathOf(size_t part) const {
  std::string path;
  for (; part > 0; part = parts[part].parent) {
    const ModulePart& each = parts[part];
    path.insert(0, each.name.empty() ? "[" + std::to_string(each.position) + "]"
                                     : (each.parent > 0 ? "." : "") + each.name);
  }
  return path;
}

void WeightsPlan::write(PlanWriter& writer) const {
  writer.count(entryCount).count(parts.size() - 1);
  for (const ModulePart& part : c10::ArrayRef(parts).slice(1)) {
    writer.count(part.parent).text(part.name).count(part.position).integer(part.digest);
    writer.count(part.entry.value_or(0)).flag(part.onlyShares).flag(part.itemsMayChange);
  }
  writer.count(sources.size());
  for (const WeightSource& source : sources) writer.count(source.entry).integer(source.digest);
  writer.count(steps.size());
  for (const WeightStep& step : steps) {
    writeOperands(writer.text(step.op).text(step.overload), step.operands);
    writer.count(step.results.size());
    for (const StepResult& result : step.results)
      writer.count(result.entry.value_or(0)).integer(result.digest).flag(result.kept);
  }
}

WeightsPlan WeightsPlan::read(PlanReader& reader) {
  WeightsPlan plan{static_cast<size_t>(reader.integer("entry count", 1, kMaxPlanItems))};
  for (size_t left = reader.count("part count"); left > 0; --left) {
    plan.parts.push_back({reader.index("parent", plan.parts.size()), reader.text("name"),
                          static_cast<size_t>(reader.integer("position")), readDigest(reader),
                          readOptionalEntry(reader, plan), reader.flag("sharing"),
                          reader.flag("change of items")});
  }
  plan.sources.resize(reader.count("source count"));
  for (WeightSource& source : plan.sources)
    source = {reader.index("source", plan.entryCount), readDigest(reader)};
  plan.steps.resize(reader.count("step count"));
  for (WeightStep& step : plan.steps) {
    step = {reader.text("op"), reader.text("overload"), readOperands(reader, plan.entryCount)};
    step.results.resize(reader.count("result count"));
    for (StepResult& result : step.results)
      result = {readOptionalEntry(reader, plan), readDigest(reader), reader.flag("keeping")};
  }
  return plan;
}

}  // namespace recfuse
