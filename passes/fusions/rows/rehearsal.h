// Runs a fast path on a sample, to see the shape and dtype of each value.
//
// What it sees only chooses the calls that go into a row program. The op checks each request by
// itself, so no answer rests on this.
#pragma once

#include "passes/fusions/rewriter.h"

namespace recfuse {

class Rehearsal {
 public:
  explicit Rehearsal(Rewriter& rewriter);

  // For a branch that this one did not take, that of a sample which does. Empty if there is none.
  std::optional<Rehearsal> otherFor(const Block* branch, Rewriter& rewriter);

  // A meta tensor, an int or a TorchBind object. Null if the sample did not get there.
  const IValue* find(const Value* value) const;
  // If it finds nothing: the op that was left out, and from which the value follows. Else null.
  const char* hiderOf(const Value* value) const;
  bool reaches(const Value* value) const { return seen_.contains(value->unique()); }
  // The rows of the method's results.
  int64_t batch() const { return batch_; }
  void show(const Value* fresh, IValue outline) { seen_[fresh->unique()] = std::move(outline); }

 private:
  Rehearsal() = default;

  std::unordered_set<const Block*> taken_;
  int branchesTried_ = 0;
  std::unordered_map<size_t, IValue> seen_;
  std::unordered_map<size_t, const char*> hiders_;
  int64_t batch_ = 0;
};

}  // namespace recfuse
