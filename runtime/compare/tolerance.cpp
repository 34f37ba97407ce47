#include "runtime/compare/tolerance.h"

#include <bit>

#include "ops/core/plan_text.h"

namespace recfuse {
namespace {

constexpr const char* kToleranceMark = "recfuse_tolerance";

double readLimit(PlanReader& reader) {
  return std::bit_cast<double>(reader.integer("limit", 0, INT64_MAX));
}

}  // namespace

void Tolerance::write(PlanWriter& writer) const {
  writer.choice(precision).flag(given.has_value());
  if (given) writer.integer(std::bit_cast<int64_t>(std::abs(*given)));
  writer.count(limits.size());
  for (const auto& [place, limit] : limits)
    writer.text(place).integer(std::bit_cast<int64_t>(limit));
}

Tolerance Tolerance::read(PlanReader& reader) {
  Tolerance tolerance{reader.choice("precision", Precision::Int8)};
  if (reader.flag("presence of a tolerance")) tolerance.given = readLimit(reader);
  for (size_t left = reader.count("limit count"); left > 0; --left) {
    const std::string place = reader.text("place");
    tolerance.limits[place] = readLimit(reader);
  }
  return tolerance;
}

std::optional<Tolerance> toleranceOf(const torch::jit::Module& module) {
  const auto text = module.type()->findConstant(kToleranceMark);
  return text ? std::optional(decodePlan<Tolerance>(text->toStringRef())) : std::nullopt;
}

void setTolerance(torch::jit::Module& module, const Tolerance& tolerance) {
  module.type()->addConstant(kToleranceMark, encodePlan(tolerance));
}

}  // namespace recfuse
