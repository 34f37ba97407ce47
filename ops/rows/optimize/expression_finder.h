// Follows a value back through views and elementwise ops, and writes those down as an expression.
#pragma once

#include <map>

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

// How a value lies among the axes of the op that is being put together.
struct Placed {
  struct Place {
    int axis = kNone;  // of the op, or kNone for a width of 1
    Axis start{0};     // where the op's positions start in it

    auto operator<=>(const Place&) const = default;
  };
  ValueId value;
  std::vector<Place> places;

  auto operator<=>(const Placed&) const = default;
  // Which of its own axes lies there, or kNone.
  int axisAt(int axis) const;
};

class ExpressionFinder {
 public:
  ExpressionFinder(Program& program, Axes axes) : program_(program), axes_(std::move(axes)) {}
  ExpressionFinder(const ExpressionFinder&) = delete;
  ExpressionFinder& operator=(const ExpressionFinder&) = delete;
  virtual ~ExpressionFinder() = default;

 protected:
  // The node that computes it.
  int nodeFor(const Placed& placed);
  int addNode(ExpressionNode node);
  // An input of an op that keeps its axes, but for the one that it sums over, which goes to
  // `summed`.
  Placed inputOf(const Placed& placed, size_t input, int summed = kNone) const;
  // What the views before it show.
  Placed throughViews(Placed placed) const;
  // With the op's axes.
  ValueId arranged(const Placed& placed);

  // Whether it is large enough to be computed a block at a time.
  virtual bool isInside(const Placed& placed) const = 0;
  // For a value that is inside, and no view, map or cast. Empty if it must be an operand.
  virtual std::optional<int> specialNode(const Placed& placed) = 0;

  Program& program_;
  Axes axes_;
  Expression nodes_;
  // The inputs of the op. Operands are added behind those that are there.
  std::vector<ValueId> inputs_;
  // For the nodes that are operands.
  std::map<int, Placed> operands_;

 private:
  std::map<Placed, int> known_;
};

}  // namespace recfuse::rows
