// What a rewrite did, and what it left alone.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/export.h"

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
};

}  // namespace recfuse
