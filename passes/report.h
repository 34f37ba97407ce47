// What a rewrite did, and what it left alone.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/export.h"
#include "ops/precision.h"

namespace recfuse {

// A mistake that the user can mend. The message names the cause and the cure.
class RECFUSE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Remark {
  std::string pass;
  // False for a near match, whose message gives the reason.
  bool applied = false;
  std::string message;
  // "file:line" in the model's source, and the text of that line. Empty if unknown.
  std::string location;
  std::string source;
};

// By op kind. Nested blocks count, and constants do not.
using NodeCounts = std::map<std::string, int64_t>;

// The products of a row program with one tensor of weights.
struct Layer {
  // As in state_dict(), where that has it.
  std::string name;
  int64_t inputs = 0;
  int64_t outputs = 0;
  Precision precision = Precision::Float32;
  // Why it stays in float32.
  std::string reason;
};

// How far the results of a model are from those of the original.
struct Changes {
  // Too few to judge by.
  static constexpr int64_t kFewRows = 100;

  int64_t rows = 0;
  // Of the floats.
  double largest = 0;
  double mean = 0;
  // The widest of the limits, which is the tolerance if that was given.
  double limit = 0;
  // If there are integers that rank, such as the items of a top-k: the share that stayed.
  std::optional<double> itemsKept;
};

// Describes `forward`. If that has a guard, the remarks are of its fast path on the CPU.
struct Report {
  NodeCounts before;
  NodeCounts after;
  NodeCounts fastPath;
  // What the guard checks, in words. Empty if there is no guard.
  std::vector<std::string> guard;
  std::vector<Remark> remarks;
  // For each row program: its calls, its IR and its steps, as text for people.
  std::vector<std::string> programs;
  // These two are given if a precision was asked for. The changes are those on the samples.
  std::vector<Layer> layers;
  std::optional<Changes> changes;
};

}  // namespace recfuse
