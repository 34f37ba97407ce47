// recfuse::request_matches: what a fast path takes for granted about a request.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ops/core/plan_text.h"

namespace recfuse {

// constant + the sum of coefficient * measure.
struct LinearSum {
  int64_t constant = 0;
  std::vector<std::pair<size_t, int64_t>> terms;  // (measure, coefficient), by measure

  auto operator<=>(const LinearSum&) const = default;
};

enum class Relation : uint8_t { Zero, NonZero, Positive };

struct Condition {
  LinearSum sum;
  Relation relation = Relation::Zero;

  auto operator<=>(const Condition&) const = default;
};

inline bool satisfies(int64_t value, Relation relation) {
  return relation == Relation::Positive ? value > 0 : (value == 0) == (relation == Relation::Zero);
}

// A bit for each c10::ScalarType.
using DtypeSet = uint32_t;
inline constexpr DtypeSet kAnyDtype = ~DtypeSet{0};

constexpr DtypeSet dtypeBit(c10::ScalarType dtype) {
  // Only kAnyDtype has the top bit, which stands for all the newer dtypes.
  return DtypeSet{1} << (static_cast<int>(dtype) < 31 ? static_cast<int>(dtype) : 31);
}

enum class Presence : uint8_t { Present, Absent, None };

// A place in the request: an item of an earlier part. Part 0 is the tuple of arguments. No two
// parts may be the same object.
struct RequestPart {
  size_t parent = 0;
  int64_t index = 0;
  std::optional<std::string> key;  // for a dict or an object, instead of the index
  Presence presence = Presence::Present;
  DtypeSet dtypes = kAnyDtype;
  bool contiguous = false;
  std::optional<std::string> text;  // what a string must equal
  bool namesModelDevice = false;    // for a Device
};

struct Measure {
  enum class Kind : uint8_t {
    Rank,
    Numel,
    Size,
    Length,
    Scalar,
    Quotient,
    // Of two counts. A negative one counts as 0, and one over kMaxPlanValue fails the guard.
    Product,
    // The number in an int32 or int64 tensor of one element.
    Item,
    // Of an int32 or int64 vector on the CPU with no negative element: its sum, and one more than
    // its largest.
    Total,
    Span,
  };
  Kind kind = Kind::Rank;
  size_t part = 0;
  int64_t parameter = 0;  // the dimension, or the divisor
  // Sums of earlier measures: the dividend, or the two factors.
  std::vector<LinearSum> operands;

  auto operator<=>(const Measure&) const = default;
};

enum class DeviceRule : uint8_t { Any, Cpu, Cuda };

struct RequestPlan {
  static constexpr int64_t kVersion = 3;

  // Unless Any: the model is on a device of this type, and every tensor part is on that device.
  DeviceRule device = DeviceRule::Any;
  std::vector<RequestPart> parts{1};
  std::vector<Measure> measures;
  std::vector<Condition> conditions;

  void write(PlanWriter& writer) const;
  static RequestPlan read(PlanReader& reader);
};

// recfuse::dict_values: the keys to read.
struct KeysPlan {
  static constexpr int64_t kVersion = 1;

  std::vector<std::string> keys;

  void write(PlanWriter& writer) const;
  static KeysPlan read(PlanReader& reader);
};

}  // namespace recfuse
