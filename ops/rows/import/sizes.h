// The sizes of a request, as variables, and what the model's calls say of them.
//
// Two sizes become one axis only where a call needs them to be equal, and a size becomes a fixed
// width only where a call needs that width. Each such fact holds for the request at hand, and
// goes into the program's signature.
#pragma once

#include "ops/rows/ir/signature.h"

namespace recfuse::rows {

// One of torch's sizes: a product of axes, the outermost first.
using Extent = Axes;

inline constexpr const char* kMixesRows = "it mixes the rows of the batch";

class Sizes {
 public:
  Axis addVariable(int64_t value);

  // As it is known so far.
  Axis resolve(Axis axis) const;
  // The same, with no axis of width 1 beside others.
  Extent resolve(const Extent& extent) const;
  // In the request at hand.
  int64_t valueOf(Axis axis) const;
  int64_t valueOf(const Extent& extent) const;

  // For a number that becomes a size. A size of 1 is fixed, since it broadcasts. So is a size of 0,
  // on which torch allows more than on others.
  Axis asSize(Axis number);
  // A size of 0 stays a variable, which can have no other value.
  int64_t fix(Axis axis, const char* ifBatch = kMixesRows);
  void equate(Axis a, Axis b);
  void equate(const Extent& a, const Extent& b);
  void restrict(Axis axis, Range range);
  void forbidZero(const Extent& extent);
  // For all variables that are not fixed yet.
  void forbidOne();
  void markBatch(Axis axis);
  // An op reads across it, so it can be no batch.
  void span(Axis axis);

  Axis sum(const std::vector<Formula::Term>& terms);
  Axis product(const Extent& extent);
  // Of a size, rounded up.
  Axis quotient(Axis size, int64_t divisor);

  // Facts after a mark can be taken back.
  size_t mark() const { return undo_.size(); }
  void takeBack(size_t mark);

  // Numbers the variables that are left, and adds them and the formulas to the signature.
  void finish(Signature& signature);
  // As the finished signature has it.
  Axis finished(Axis axis) const;

 private:
  struct State {
    int64_t value;
    int sameAs = kNone;
    int formula = kNone;
    Range range;
    bool isFixed = false;
    bool isBatch = false;
    bool isSpanned = false;
  };

  State& change(int variable);
  Axis define(Formula formula);

  std::vector<State> states_;
  std::vector<Formula> formulas_;
  std::vector<std::pair<int, State>> undo_;
  std::vector<int> numbers_;
};

}  // namespace recfuse::rows
