#include "ops/request/request_plan.h"

#include <limits>

namespace recfuse {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

void writeSum(PlanWriter& writer, const LinearSum& sum) {
  writer.integer(sum.constant).count(sum.terms.size());
  for (const auto& [measure, coefficient] : sum.terms) writer.count(measure).integer(coefficient);
}

LinearSum readSum(PlanReader& reader, size_t measures) {
  LinearSum sum{.constant = reader.integer("constant", -kLargest, kLargest)};
  sum.terms.resize(reader.count("term count"));
  for (auto& [measure, coefficient] : sum.terms) {
    measure = reader.index("measure", measures);
    coefficient = reader.integer("coefficient", -kLargest, kLargest);
  }
  return sum;
}

void writeOptionalText(PlanWriter& writer, const std::optional<std::string>& text) {
  writer.flag(text.has_value());
  if (text) writer.text(*text);
}

std::optional<std::string> readOptionalText(PlanReader& reader, const char* what) {
  if (!reader.flag(what)) return std::nullopt;
  return reader.text(what);
}

}  // namespace

void RequestPlan::write(PlanWriter& writer) const {
  writer.choice(device).count(parts.size() - 1);
  for (size_t i = 1; i < parts.size(); ++i) {
    const RequestPart& part = parts[i];
    writeOptionalText(writer.count(part.parent).integer(part.index), part.key);
    writer.choice(part.presence).integer(static_cast<int32_t>(part.dtypes)).flag(part.contiguous);
    writeOptionalText(writer, part.text);
    writer.flag(part.namesModelDevice);
  }
  writer.count(measures.size());
  for (const Measure& measure : measures) {
    writer.choice(measure.kind).count(measure.part).integer(measure.parameter);
    for (const LinearSum& operand : measure.operands) writeSum(writer, operand);
  }
  writer.count(conditions.size());
  for (const Condition& condition : conditions) {
    writeSum(writer.choice(condition.relation), condition.sum);
  }
}

RequestPlan RequestPlan::read(PlanReader& reader) {
  RequestPlan plan;
  plan.device = reader.choice("device rule", DeviceRule::Cuda);
  plan.parts.resize(reader.count("part count") + 1);
  for (size_t i = 1; i < plan.parts.size(); ++i) {
    plan.parts[i] = {reader.index("part's parent", i),
                     reader.integer("part's index"),
                     readOptionalText(reader, "part's key"),
                     reader.choice("presence", Presence::None),
                     static_cast<DtypeSet>(reader.integer("dtypes", -1)),
                     reader.flag("contiguity"),
                     readOptionalText(reader, "part's text"),
                     reader.version() >= 2 && reader.flag("part's device")};
  }
  plan.measures.resize(reader.count("measure count"));
  for (size_t i = 0; i < plan.measures.size(); ++i) {
    Measure& measure = plan.measures[i];
    measure.kind = reader.choice("measure kind", Measure::Kind::Span);
    const bool divides = measure.kind == Measure::Kind::Quotient;
    measure.part = reader.index("measure's part", plan.parts.size());
    measure.parameter = reader.integer("measure's parameter", divides ? 1 : 0, kLargest);
    measure.operands.resize(measure.kind == Measure::Kind::Product ? 2 : divides ? 1 : 0);
    for (LinearSum& operand : measure.operands) operand = readSum(reader, i);
  }
  plan.conditions.resize(reader.count("condition count"));
  for (Condition& condition : plan.conditions) {
    condition.relation = reader.choice("relation", Relation::Positive);
    condition.sum = readSum(reader, plan.measures.size());
  }
  return plan;
}

void KeysPlan::write(PlanWriter& writer) const {
  writer.count(keys.size());
  for (const std::string& key : keys) writer.text(key);
}

KeysPlan KeysPlan::read(PlanReader& reader) {
  KeysPlan plan;
  plan.keys.resize(reader.count("key count"));
  for (std::string& key : plan.keys) key = reader.text("key");
  return plan;
}

}  // namespace recfuse
