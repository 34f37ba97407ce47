// recfuse.Weights: what the fast paths of a module take from it, and how they use it.
//
// A fast path reads tensors from a list. Its entries are those of `recfuse_constants`, with the
// module's present weights and the results of the steps filled in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/core/operand_plan.h"

namespace recfuse {

// A digest that every value has. See digest.h.
inline constexpr int64_t kAnyDigest = 0;

// An attribute or an item of an earlier part. Part 0 is the module.
struct ModulePart {
  size_t parent = 0;
  std::string name;     // empty for an item
  size_t position = 0;  // of an item; in a dict, by the order of its keys
  int64_t digest = kAnyDigest;
  // The entry that this tensor is. With `onlyShares`, a write to it only tells of one to that
  // entry.
  std::optional<size_t> entry;
  bool onlyShares = false;
  // For a container that a method of a submodule could change.
  bool itemsMayChange = false;
};

// An entry whose elements went into a step, or into the code.
struct WeightSource {
  size_t entry = 0;
  // Of the elements, if the code holds them.
  int64_t digest = kAnyDigest;
};

struct StepResult {
  std::optional<size_t> entry;
  int64_t digest = kAnyDigest;
  // If not, only later steps read it.
  bool kept = false;
};

// One call of an op, on weights and the results of earlier steps.
struct WeightStep {
  std::string op;
  std::string overload;
  std::vector<Operand> operands;
  // One for each tensor that it returns.
  std::vector<StepResult> results;
};

struct WeightsPlan {
  static constexpr int64_t kVersion = 1;

  size_t entryCount = 1;
  std::vector<ModulePart> parts{1};
  std::vector<WeightSource> sources;
  std::vector<WeightStep> steps;

  // Such as "sparse.tables.user_id.weight".
  std::string pathOf(size_t part) const;

  void write(PlanWriter& writer) const;
  static WeightsPlan read(PlanReader& reader);
};

}  // namespace recfuse
