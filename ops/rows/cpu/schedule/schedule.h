// A program as steps for the CPU. They run a few dozen rows at a time, through registers that stay
// in the cache. A schedule holds for every size of its batches and histories.
#pragma once

#include <algorithm>

#include "ops/rows/ir/program.h"

namespace recfuse::rows {

// Which rows a register has. With neither, it is computed once for the request. A history has one
// row for each run of equal positions.
struct Domain {
  int batch = kNone;  // its variable
  int history = kNone;

  auto operator<=>(const Domain&) const = default;
  bool hasBatch() const { return batch != kNone; }
  bool hasHistory() const { return history != kNone; }
};

struct Register {
  enum class Home : uint8_t {
    Arena,
    Source,
    Output,
    Literal,
    Pack,
    Variable,
    Position,  // the first of each run
  };
  Home home = Home::Arena;
  Number type = Number::F32;
  Domain domain;
  int64_t width = 1;
  // Among those of its home. In the arena, how many bytes of each row lie before it.
  int64_t index = 0;
  // A row of a source or an output has `width` elements this many times, for a whole history.
  Axis times;
  char* literal = nullptr;
};

// Group g of a row starts `offsets[g]` elements into it.
struct Reference {
  int registerId = kNone;
  std::vector<int32_t> offsets;
  bool splat = false;
  // If not 0, one row of the register holds all positions, this many elements apart.
  int64_t positionStride = 0;
};

namespace step {

struct Map {
  Operation operation;
};
// In these two, group g goes `targets[g]` elements into the result, if they are given.
struct Convert {
  std::vector<int32_t> targets;
};
struct Copy {
  std::vector<int32_t> lengths;  // if empty, each group is one float
  std::vector<int32_t> targets;
};
struct ReduceGroups {
  Operation operation;
  int64_t depth;
};
struct ReduceAdjacent {
  Operation operation;
  int64_t depth;
};
// Over a history: of one operand, or of the products of two.
struct ReduceRuns {
  Operation operation;
  std::optional<op::Reduce::Part> part;
};
// Writes each run to all its positions in an output.
struct Spread {};
struct Lookup {
  Table table;
  // If not 0, this many lookups in float32 tables, from this one on, run as one.
  int64_t alongside = 0;
};
// Its operands are those of the IR's product.
struct Multiply {
  int pack;
  int64_t depth;
  int normalization = kNone;  // its pack
  bool relu = false;
  std::optional<bool> neededIf;
  int rounded = kNone;  // its pack
  bool isMerged = false;
  int64_t factors = 0;   // they count in the depth
  int64_t inStride = 1;  // along the depth
};
struct MultiplyWithin {
  int64_t depth;
  int64_t matrices;
  int64_t stride;    // between the rows of a right operand
  int64_t inStride;  // along the depth of a left one
};

struct Softmax {
  bool isSafe;
};
struct LayerNorm {
  float epsilon;
};
// These two write nothing. The first has the rows with a larger element computed in full.
struct Guard {
  float limit;
};
struct Check {};
struct Unpack {};

// The steps from here on walk along an axis, which is a history or lies in the row. The
// `positionStride` of each operand is along that axis, and the last operand is the result.
struct Take {
  Axis length;
  int64_t count;
};
struct Scatter {
  float value;
  int64_t count;
};
// A group is a head.
struct Attend {
  op::Attend op;
  Axis queries;
  Axis keys;
  int64_t depth;
  // For each operand, along the queries and along the keys.
  std::vector<std::array<int64_t, 2>> strides;
};
struct Recur {
  int pack;
  bool isLstm;
  bool reversed;
  Axis length;
  int64_t depth;
};
// Its operands have a group for each interest of each of the result's.
struct Best {
  op::Best op;
  int64_t interests;
  int64_t depth;
  int64_t seenCount;
};

}  // namespace step

using Action = std::variant<step::Map, step::Convert, step::Copy, step::ReduceGroups,
                            step::ReduceAdjacent, step::ReduceRuns, step::Spread, step::Lookup,
                            op::MapIds, op::Pad, op::Pool, step::Multiply, step::MultiplyWithin,
                            step::Softmax, step::LayerNorm, step::Guard, step::Check, step::Unpack,
                            step::Take, step::Scatter, step::Attend, step::Recur, step::Best>;

// For each of its rows, it writes `groups` of `width` elements side by side.
struct Step {
  Action action;
  Domain domain;
  int64_t groups = 1;
  int64_t width = 1;
  std::vector<Reference> operands;
  int result = kNone;
  int64_t resultColumn = 0;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&action);
  }
  bool walks() const {
    static constexpr size_t kWalkingSteps = 5;
    return action.index() >= std::variant_size_v<Action> - kWalkingSteps;
  }
};

struct RoundedMatrix {
  WeightMatrix matrix;
  Precision precision;
};
// What is computed ahead from weights. Statistics become means, scales and shifts, end to end.
using Pack = std::variant<WeightMatrix, Statistics, RoundedMatrix>;

// A change of the IR's history, and where to read it.
struct Boundary {
  Change change;
  int history = kNone;
  int jagged = kNone;
  Reference values;
  int64_t width = 1;
};

// The steps of one batch, or those that run once. Steps along a history run on fewer rows of the
// batch at a time than those before and after them.
struct Stage {
  int batch = kNone;
  std::vector<Step> before;
  std::vector<Step> along;
  std::vector<Step> after;
  std::vector<Boundary> boundaries;
  int64_t rowBytes = 0;
  std::vector<int64_t> runBytes;  // for each history
  int64_t tileRows = 1;
  // A tile should have a multiple of this many.
  int64_t wholeRows = 1;
  int64_t fewestRuns = 0;
  // For one row of the batch, roughly in multiplications, and for one of its positions.
  int64_t rowWork = 0;
  int64_t positionWork = 0;

  template <class Visit>
  void forEachStep(const Visit& visit) const {
    for (const auto* steps : {&before, &along, &after}) {
      for (const Step& step : *steps) visit(step);
    }
  }
};

struct Schedule {
  // The variables that lie inside a row, and the values for which the steps are laid out.
  std::vector<std::pair<int, int64_t>> laidOutFor;
  std::vector<Register> registers;
  std::vector<at::Tensor> literals;
  std::vector<Pack> packs;
  // The first runs once.
  std::vector<Stage> stages;

  bool holdsFor(std::span<const int64_t> variables) const {
    return std::ranges::all_of(
        laidOutFor, [&](const auto& each) { return variables[each.first] == each.second; });
  }
};

// Raises Declined if a row is too large.
Schedule makeSchedule(const Program& program, std::span<const int64_t> variables);
std::string toText(const Schedule& schedule);
std::string toText(const Schedule& schedule, const Step& step);

}  // namespace recfuse::rows
