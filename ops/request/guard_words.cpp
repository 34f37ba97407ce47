#include "ops/request/guard_words.h"

#include <ATen/core/functional.h>
#include <fmt/ranges.h>

namespace recfuse {
namespace {

std::string describeTerms(const LinearSum& sum, const std::vector<std::string>& measures) {
  std::string text;
  for (const auto& [measure, coefficient] : sum.terms) {
    if (!text.empty() || coefficient < 0) text += coefficient < 0 ? " - " : " + ";
    if (std::abs(coefficient) != 1) text += fmt::format("{} * ", std::abs(coefficient));
    text += measures[measure];
  }
  return text;
}

std::string describeMeasure(const Measure& measure, const std::string& part,
                            const std::vector<std::string>& earlier) {
  const auto operands = c10::fmap(measure.operands, [&](const LinearSum& sum) {
    const std::string terms = describeTerms(sum, earlier);
    if (sum.constant != 0) return fmt::format("({} + {})", terms, sum.constant);
    return sum.terms.size() == 1 && sum.terms[0].second == 1 ? terms : "(" + terms + ")";
  });
  switch (measure.kind) {
    case Measure::Kind::Rank: return part + ".dim()";
    case Measure::Kind::Numel: return part + ".numel()";
    case Measure::Kind::Size: return fmt::format("{}.size({})", part, measure.parameter);
    case Measure::Kind::Length: return fmt::format("len({})", part);
    case Measure::Kind::Scalar: return part;
    case Measure::Kind::Item: return fmt::format("int({})", part);
    case Measure::Kind::Total: return part + ".sum()";
    case Measure::Kind::Span: return fmt::format("({}.max() + 1)", part);
    case Measure::Kind::Product: return fmt::format("{} * {}", operands[0], operands[1]);
    case Measure::Kind::Quotient: break;
  }
  return fmt::format("({} // {})", operands[0], measure.parameter);
}

std::vector<std::string> describePart(const RequestPart& part) {
  if (part.presence != Presence::Present)
    return {part.presence == Presence::Absent ? "absent" : "None"};
  std::vector<std::string> dtypes;
  for (int code = 0; part.dtypes != kAnyDtype && code <= static_cast<int>(c10::kBFloat16); ++code) {
    const auto dtype = static_cast<c10::ScalarType>(code);
    if ((part.dtypes & dtypeBit(dtype)) != 0) dtypes.emplace_back(c10::toString(dtype));
  }
  std::vector<std::string> traits;
  if (!dtypes.empty()) traits.push_back(fmt::format("{}", fmt::join(dtypes, " or ")));
  if (part.contiguous) traits.emplace_back("contiguous");
  if (part.namesModelDevice) traits.emplace_back("the model's device");
  if (part.text) traits.push_back(fmt::format("{:?}", *part.text));
  if (traits.empty() && part.key) traits.emplace_back("present");
  return traits;
}

}  // namespace

std::vector<std::string> guardInWords(const RequestPlan& plan,
                                      const std::function<std::string(int64_t)>& argumentName,
                                      const std::function<bool(size_t part)>& isObject) {
  std::vector<std::string> lines{
      plan.device != DeviceRule::Any ? "the request is on the model's device" : ""};
  std::vector<std::string> parts(1);
  for (const RequestPart& part : c10::ArrayRef(plan.parts).slice(1)) {
    std::string step = fmt::format("[{}]", part.index);
    if (part.key) step = isObject(part.parent) ? "." + *part.key : fmt::format("[{:?}]", *part.key);
    parts.push_back(part.parent == 0 ? argumentName(part.index) : parts[part.parent] + step);
    const std::vector<std::string> traits = describePart(part);
    lines.push_back(
        traits.empty() ? "" : fmt::format("{} is {}", parts.back(), fmt::join(traits, ", and ")));
  }
  std::vector<std::string> measures;
  for (const Measure& measure : plan.measures)
    measures.push_back(describeMeasure(measure, parts[measure.part], measures));
  for (const auto& [sum, relation] : plan.conditions) {
    const char* sign = relation == Relation::Positive ? ">"
                       : relation == Relation::Zero   ? "=="
                                                      : "!=";
    lines.push_back(fmt::format("{} {} {}", describeTerms(sum, measures), sign, -sum.constant));
  }
  return lines;
}

}  // namespace recfuse
