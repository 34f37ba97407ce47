#include "ops/core/plan_text.h"

#include <algorithm>
#include <charconv>

namespace recfuse {

PlanWriter& PlanWriter::integer(int64_t value) {
  text_ += ' ';
  text_ += std::to_string(value);
  return *this;
}

PlanWriter& PlanWriter::text(std::string_view value) {
  count(value.size());
  text_ += ':';
  text_ += value;
  return *this;
}

PlanWriter& PlanWriter::dtype(std::optional<c10::ScalarType> value) {
  return value ? choice(*value) : integer(-1);
}

PlanReader::PlanReader(std::string_view text, int64_t newestVersion)
    : rest_(text), size_(text.size()) {
  skip('v', "version");
  version_ = digits("version");
  TORCH_CHECK(version_ <= newestVersion,
              "recfuse: the model was written by a newer recfuse (plan v", version_,
              "; this release reads up to v", newestVersion, "). Upgrade recfuse.");
  require(version_ >= 1, "version");
}

int64_t PlanReader::integer(const char* what, int64_t min, int64_t max) {
  skip(' ', what);
  const int64_t value = digits(what);
  require(min <= value && value <= max, what);
  return value;
}

size_t PlanReader::index(const char* what, size_t size) {
  return static_cast<size_t>(integer(what, 0, static_cast<int64_t>(size) - 1));
}

size_t PlanReader::count(const char* what, int64_t min) {
  // Each item takes some text, so a damaged count cannot ask for much memory.
  const auto most = std::min(kMaxPlanItems, static_cast<int64_t>(rest_.size()));
  return static_cast<size_t>(integer(what, min, most));
}

std::string PlanReader::text(const char* what) {
  const size_t length = count(what);
  skip(':', what);
  require(length <= rest_.size(), what);
  std::string value(rest_.substr(0, length));
  rest_.remove_prefix(length);
  return value;
}

std::optional<c10::ScalarType> PlanReader::dtype(const char* what) {
  const int64_t code = integer(what, -1, static_cast<int64_t>(c10::kBFloat16));
  if (code < 0) return std::nullopt;
  const auto value = static_cast<c10::ScalarType>(code);
  require(isPlanDtype(value), what);
  return value;
}

void PlanReader::require(bool holds, const char* what) const {
  TORCH_CHECK(holds, "recfuse: damaged plan (", what, ", at byte ", size_ - rest_.size(),
              "). Rewrite the model from its original.");
}

int64_t PlanReader::digits(const char* what) {
  int64_t value = 0;
  const auto parsed = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
  require(parsed.ec == std::errc(), what);
  rest_.remove_prefix(static_cast<size_t>(parsed.ptr - rest_.data()));
  return value;
}

void PlanReader::skip(char expected, const char* what) {
  require(rest_.starts_with(expected), what);
  rest_.remove_prefix(1);
}

bool isPlanDtype(c10::ScalarType dtype) {
  return dtype <= c10::kDouble || dtype == c10::kBool || dtype == c10::kBFloat16;
}

}  // namespace recfuse
