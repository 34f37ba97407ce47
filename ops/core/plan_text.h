// The encoding shared by all plans: a version such as "v1", then integers and length-prefixed
// strings, each after one space. Plans are stored in model files, so the reader trusts nothing.
//
// A plan is a struct with kVersion, write(PlanWriter&) and a static read(PlanReader&). It is
// written at kVersion, and read() must take each earlier version too.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace recfuse {

// Bounds every width and index, so that their sums and products stay far from overflow.
inline constexpr int64_t kMaxPlanValue = (int64_t{1} << 31) - 1;
inline constexpr int64_t kMaxPlanItems = int64_t{1} << 20;

class PlanWriter {
 public:
  explicit PlanWriter(int64_t version) : text_("v" + std::to_string(version)) {}

  PlanWriter& integer(int64_t value);
  PlanWriter& count(size_t value) { return integer(static_cast<int64_t>(value)); }
  PlanWriter& flag(bool value) { return integer(value ? 1 : 0); }
  PlanWriter& text(std::string_view value);
  PlanWriter& dtype(std::optional<c10::ScalarType> value);
  template <class Enum>
  PlanWriter& choice(Enum value) {
    return integer(static_cast<int64_t>(value));
  }
  const std::string& str() const { return text_; }

 private:
  std::string text_;
};

// Every method raises c10::Error on text that does not fit. `what` names the field.
class PlanReader {
 public:
  PlanReader(std::string_view text, int64_t newestVersion);

  int64_t version() const { return version_; }

  int64_t integer(const char* what, int64_t min = 0, int64_t max = kMaxPlanValue);
  // An index into something of `size` items.
  size_t index(const char* what, size_t size);
  // The length of a sequence that follows.
  size_t count(const char* what, int64_t min = 0);
  bool flag(const char* what) { return integer(what, 0, 1) == 1; }
  std::string text(const char* what);
  std::optional<c10::ScalarType> dtype(const char* what);
  template <class Enum>
  Enum choice(const char* what, Enum last) {
    return static_cast<Enum>(integer(what, 0, static_cast<int64_t>(last)));
  }
  void require(bool holds, const char* what) const;
  void finish() const { require(rest_.empty(), "text after the end"); }

 private:
  int64_t digits(const char* what);
  void skip(char expected, const char* what);

  std::string_view rest_;
  size_t size_;
  int64_t version_ = 0;
};

// The dtypes that a plan may name.
bool isPlanDtype(c10::ScalarType dtype);

template <class Plan>
std::string encodePlan(const Plan& plan) {
  PlanWriter writer(Plan::kVersion);
  plan.write(writer);
  return writer.str();
}

template <class Plan>
Plan decodePlan(std::string_view text) {
  PlanReader reader(text, Plan::kVersion);
  Plan plan = Plan::read(reader);
  reader.finish();
  return plan;
}

}  // namespace recfuse
