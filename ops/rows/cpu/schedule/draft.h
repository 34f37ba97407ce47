// A schedule in the making.
//
// When a concat needs values side by side, the registers that hold them are laid side by side, and
// the steps that wrote them write there in the first place.
#pragma once

#include <map>

#include "ops/rows/cpu/schedule/layout.h"

namespace recfuse::rows {

struct DraftRegister : Register {
  int parent = kNone;
  int64_t column = 0;  // in the parent
};

struct DraftStep : Step {
  // The steps whose results it reads.
  std::vector<int> writers;

  // Adds an operand with a group for each element of `outer`.
  void read(const Layout& layout, c10::ArrayRef<int> outer, bool splat = false);
};

class Draft {
 public:
  int addRegister(const Register& own);
  // The register that holds it in the end, and the column there.
  std::pair<int, int64_t> locate(int registerId) const;
  Number typeOf(const Layout& layout) const { return registers[layout.registerId].type; }

  // In a new register, with the axes of `like`, dense in that order.
  Layout fresh(Number type, Layout like, c10::ArrayRef<int> order);
  Layout literal(const at::Tensor& values, Layout like);
  // Makes the step write `result`, unless that has no elements.
  Layout add(DraftStep step, Layout result);

  // The same elements as that type, dense in that order. Repeats across rows stay repeats.
  Layout dense(const Layout& layout, c10::ArrayRef<int> order,
               std::optional<Number> type = std::nullopt);
  // A copy, if the places of that dimension would make its readers visit short groups.
  Layout settled(const Layout& layout, int dimension);
  // `whole` has the axes of the result.
  Layout concat(std::vector<Layout> pieces, int dimension, const Layout& whole);
  void addOutput(const Layout& layout, int index);

  // The operands are broadcast, and all F32 or all I64.
  Layout map(Operation operation, std::vector<Layout> operands);
  Layout number(float value, const Layout& like);
  Layout reduce(Operation operation, Layout layout, const std::vector<int>& dimensions);
  Layout sumPart(Layout layout, int dimension, op::Reduce::Part part);
  Layout mapIds(const op::MapIds& own, const Layout& ids);
  Layout contract(Layout left, Layout right, int dimension);
  // `operands` are those of the IR's product, with its mask. `result` has the axes of the result.
  Layout multiply(step::Multiply action, std::vector<Layout> operands, const Layout& result);

  // A step that takes each line along that dimension as one group.
  Layout alongLines(Action action, const Layout& layout, int dimension);
  // Returns the layout, whose readers now wait for a step that reads all its elements.
  Layout inspected(Action action, Layout layout);
  Layout unpack(const Layout& best, Number type);

  // These take the inputs of their op, and a layout with the axes of its result.
  Layout take(Layout source, const Layout& positions, int dimension, const Layout& result);
  Layout scatter(float value, std::vector<Layout> inputs, const Layout& result);
  Layout attend(const op::Attend& own, std::vector<Layout> inputs, const Layout& result);
  Layout recur(const op::Recur& own, int pack, std::vector<Layout> inputs, const Layout& result);
  Layout best(const op::Best& own, std::vector<Layout> inputs, const Layout& result);

  // Without its registers and stages.
  Schedule schedule;
  std::vector<DraftRegister> registers;
  std::vector<DraftStep> steps;
  // Each with the rows that it holds for.
  std::vector<std::pair<Domain, Boundary>> boundaries;

 private:
  // The rows in which its elements differ.
  Layout withOwnRows(Layout layout) const;
  void copy(const Layout& from, Layout& to, c10::ArrayRef<int> order);
  bool joinEarlierCast(const Layout& from, Layout& to);
  void addCopy(DraftStep step, std::vector<int32_t> targets, Layout& to);
  std::optional<Layout> joinedInPlace(const std::vector<Layout>& pieces, int dimension) const;
  void fill(Layout& target, const std::vector<Layout>& pieces);
  // Reads the operands as a map does. Returns the order of the result's dimensions.
  Order readElements(DraftStep& step, std::vector<Layout>& operands);
  Layout reduceWithinRows(Operation operation, Layout layout, const Order& summed);
  Layout reduceRuns(step::ReduceRuns action, std::vector<Layout> operands, int dimension);
  std::optional<Layout> multiplyWithinRows(Layout left, Layout right, int dimension);

  // Adds an operand with a group for each element of `outer`, which has the sizes of `like`.
  void readAlong(DraftStep& step, const Layout& layout, int dimension, const Layout& like,
                 c10::ArrayRef<int> outer);
  // With even strides in the last `count` dimensions, and if `hasColumns`, adjacent in the last.
  Layout walkable(const Layout& layout, int count, bool hasColumns);

  // For the register of a source, the step that casts its single columns.
  std::map<int, int> castsOfColumns_;
};

// Puts the steps in stages, and gives the registers their memory.
Schedule makeStages(Draft draft, size_t histories);

}  // namespace recfuse::rows
