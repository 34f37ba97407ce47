// The IR: a list of typed values, each made by one op from values before it.
//
// The inputs of an op have its rank unless it says otherwise, and an axis of width 1 among them is
// repeated as far as the result needs. Nothing here knows a processor, or a size of the request.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <variant>

#include "ops/precision.h"
#include "ops/rows/ir/expression.h"
#include "ops/rows/ir/signature.h"

namespace recfuse::rows {

using ValueId = int;

struct WeightMatrix {
  // Row `row` takes row `from` of the weights, with this sign.
  struct Term {
    int64_t row;
    int64_t from;
    int64_t sign;
  };
  int source = kNone;
  bool transposed = false;  // the weights have a row for each output
  std::vector<Term> terms;  // empty for the weights as they are
  // For weights that are a stack of matrices: the dimension of the stack, and which of them.
  int64_t stack = kNone;
  int64_t layer = 0;
  // If not 0, it has only this many of the weights' rows, from `firstRow` on.
  int64_t rows = 0;
  int64_t firstRow = 0;

  // The matrices that these weights are multiplied by, before the terms are taken. A product with
  // them gives NaN for an infinite sum, as a later layer does when it adds infinities of both
  // signs.
  std::vector<WeightMatrix> then;

  using WeightsOf = std::function<at::Tensor(int source)>;
  // In float32, with a row for each input: its own weights, those times the others, and the terms.
  at::Tensor given(const at::Tensor& weights) const;
  at::Tensor merged(const WeightsOf& weightsOf) const;
  at::Tensor from(const WeightsOf& weightsOf) const;
  std::vector<int> sources() const;
};

// The sources of a batch norm. It may lack the first two.
struct Statistics {
  int weight = kNone;
  int bias = kNone;
  int mean = kNone;
  int variance = kNone;
  double epsilon = 0;
};

namespace op {

struct Input {
  int source;
};
struct Literal {
  at::Tensor values;
};
struct SizeOf {
  Axis size;
};
// 0, 1, 2 and so on, along its one axis.
struct Positions {};

struct Transpose {
  std::vector<int> order;
};
// Adds or drops axes of width 1, and splits or merges fixed ones.
struct Reshape {};
struct Repeat {};
struct Slice {
  int axis;
  Axis start;
  int64_t stride = 1;
};
struct Pick {
  int axis;
  std::vector<int64_t> positions;
};
struct Concat {
  int axis;
};

// The positions that its second input names. That has no axes but the batch and this one.
struct Take {
  int axis;
};
// Along the last axis, `value` replaces the elements that its second input names.
struct Scatter {
  float value;
};
// Its input, of which no element may be 0. If one is, torch raises.
struct Check {};

struct Cast {};
struct Map {
  Operation operation;
};
struct Reduce {
  // Of a sum along one axis. It may reach past the end.
  struct Part {
    int64_t start;
    int64_t end;
  };
  Operation operation;
  std::vector<int> axes;
  std::optional<Part> part;
};
// The sum of the products of two values.
struct Contract {
  int axis;
};
struct Softmax {
  enum class Kind : uint8_t { Plain, Log, ZerosIfAllHidden };
  int axis;
  Kind kind = Kind::Plain;
};
// Without its weight and bias.
struct LayerNorm {
  std::vector<int> axes;
  double epsilon;
};
// Along the last axis.
struct BatchNorm {
  Statistics statistics;
};
// The last axis of the first input times weights, plus the other inputs.
struct Product {
  static constexpr size_t kMostInputs = 4;
  static constexpr int64_t kDeepestWithFactors = 512;

  WeightMatrix matrix;
  std::optional<Statistics> normalization;
  bool relu = false;
  // If given, the last input is a mask with one element for each row, and the rows where it is not
  // this become zeros.
  std::optional<bool> neededIf;
  // A processor may multiply more precisely.
  Precision precision = Precision::Float32;
  // If so, its last operand is not added. The first columns of the input times that one are further
  // columns.
  bool hasFactors = false;
};

// The exponential of a float that is this much below 0 is 0.
inline constexpr float kUnderflow = 104;
// The last three axes are queries, keys and columns. The result is the sum, over the keys, of
// weights times values. The weights follow from the dot products of queries and keys.
struct Attend {
  enum Input : uint8_t { Queries, Keys, Values, QueryPositions, FirstOperand };
  Expression weights;
  // Keys that are proven to have a weight of 0: those after their query, and those outside the
  // window of their history.
  bool hidesLater = false;
  bool hidesOutside = false;
  // No such key has a higher score. Under a softmax, the proof needs another that is far above it.
  float ceiling = -INFINITY;
  // The proofs rest on the result of one query, which if later keys are hidden, is the first.
  bool needsFirst = false;
  // What the queries outside the window get. Unless that is proven, nothing reads them.
  float ifOutside = 0;
};
// The last two axes are positions and columns. The result has the state after each position, which
// for an LSTM is its output and then its cell. Positions past a length are zeros.
struct Recur {
  enum Input : uint8_t { Gates, Bias, Start, Lengths };
  WeightMatrix matrix;
  bool isLstm = false;
  bool reversed = false;
};
// The best of the last axis, in order. Each is an integer that holds its score and its position.
// With `items`, the scores are an expression of dot products. The last two axes of the queries are
// then interests and columns, and those of the operands, interests and items.
struct Best {
  enum Input : uint8_t { Queries, Seen };
  int64_t itemCount;
  std::optional<WeightMatrix> items;
  int64_t firstItem = 0;
  Expression scores;
  // If given, the score of the items that the second input names.
  std::optional<float> ifSeen;
  // If given, no score falls as a dot product rises, as long as these nodes are positive.
  std::optional<std::vector<int>> risesIfPositive;
};
// The scores or the positions in a result of Best, by its type.
struct Unpack {};

// It adds the axis of the table's columns.
struct Lookup {
  Table table;
  bool isInRange = false;  // whatever the request
};
// An integer for each element: the one at that place in a vector of weights, or the place where
// torch's binary search for it ends.
struct MapIds {
  int source;
  IdMap kind;
};
// [rows, positions, columns] of a jagged tensor. If its items are the table, they are its rows.
struct Pad {
  Table table;
  int jagged;
  float filler;
};
// [rows, columns].
struct Pool {
  Table table;
  int jagged;
  Pooling pooling = Pooling::Sum;
  int weights = kNone;
  int64_t paddingId = -1;
  float ifEmpty = 0;
  bool keepsNan = false;
};

}  // namespace op

using Op = std::variant<op::Input, op::Literal, op::SizeOf, op::Positions, op::Transpose,
                        op::Reshape, op::Repeat, op::Slice, op::Pick, op::Concat, op::Cast, op::Map,
                        op::Reduce, op::Contract, op::Softmax, op::LayerNorm, op::BatchNorm,
                        op::Product, op::Lookup, op::Pad, op::Pool, op::Take, op::Scatter,
                        op::Check, op::Attend, op::Recur, op::Best, op::Unpack, op::MapIds>;

struct Value {
  Op op;
  std::vector<ValueId> inputs;
  // Ops compute in F32 and I64. A bool is 0 or 1 in any type.
  Number type = Number::F32;
  Axes axes;
  // If not 0, the proofs behind what is skipped take it that no element is larger, or for a
  // softmax, that its largest input is not. A row of the batch in which one is, skips nothing.
  float limit = 0;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&op);
  }
  template <class... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(op) || ...);
  }
  int rank() const { return static_cast<int>(axes.size()); }
  bool readsTable() const { return is<op::Lookup, op::Pad, op::Pool>(); }
  // Such as for a bad id, whether or not its rows are needed. The signature checks those of a pad.
  bool mayRaise() const {
    if (const auto* map = as<op::MapIds>()) return map->kind == IdMap::At;
    const auto* lookup = as<op::Lookup>();
    return lookup != nullptr ? !lookup->isInRange : is<op::Pool, op::Check>();
  }
  bool hasBatch() const { return std::ranges::any_of(axes, &Axis::isBatch); }
  // Those of a product, without its mask.
  std::span<const ValueId> operands() const;
};

// Where a position of a history may differ from the one before it, or what its window holds.
struct Change {
  enum class Kind : uint8_t {
    Everywhere,
    Length,     // up to the length of the rows that `value` pads
    Elements,   // where the elements of `value` do
    Threshold,  // at the position `value` + `shift`

    Unlike,    // the positions where `value` is not `shift`
    Before,    // those before `value` + `shift`
    From,      // those from there on
    Named,     // those in `value`
    Changing,  // those between the first change and the last
    Start,     // all before the others that it holds
  };
  Kind kind = Kind::Everywhere;
  ValueId value = kNone;
  int64_t shift = 0;

  bool operator==(const Change&) const = default;
  bool isOfWindow() const { return kind >= Kind::Unlike; }
};

// An axis whose equal positions at either end are computed once.
struct History {
  Axis size;
  std::vector<Change> changes;
  // If given, each row of this batch has a window. Positions outside it may differ, but in nothing
  // that is read, so they count as equal. What has no batch is computed for all positions.
  int windowedBatch = kNone;
};

struct Output {
  // Its axes are in the order of the result's memory.
  ValueId value = kNone;
  c10::ScalarType dtype = c10::kFloat;
  // For each dimension of the result, the axes that make it up.
  struct Dimension {
    int first;
    int count;
  };
  std::vector<Dimension> dimensions;
};

struct Program {
  Signature signature;
  std::vector<Value> values;
  std::vector<History> histories;
  std::vector<Output> outputs;

  const Value& operator[](ValueId id) const { return values[id]; }
  ValueId size() const { return static_cast<ValueId>(values.size()); }
  ValueId add(Value value);

  // These add nothing that would change nothing.
  ValueId reshape(ValueId input, Axes axes);
  ValueId repeat(ValueId input, Axes axes);
  ValueId transpose(ValueId input, std::vector<int> order);
  ValueId cast(ValueId input, Number type);
  ValueId slice(ValueId input, op::Slice slice, Axis length);
  ValueId pick(ValueId input, op::Pick pick);
  // For pieces of fixed widths, if `length` is not given.
  ValueId concat(std::vector<ValueId> pieces, int axis, std::optional<Axis> length = std::nullopt);
  ValueId map(Operation operation, std::vector<ValueId> operands);
  // With `rank` axes. Axis i goes to places[i], or if that is kNone, has a width of 1.
  ValueId arranged(ValueId input, const std::vector<int>& places, int rank);
  // `positions` has any rank, and its axis `axis` is its only one but a batch.
  ValueId take(ValueId input, int axis, ValueId positions);

  // The axes that the values are repeated to.
  Axes commonAxes(std::span<const ValueId> ids) const;
};

// How an op reads one axis of one of its inputs.
struct AxisUse {
  enum class Kind : uint8_t {
    Each,        // each position by itself, for the same position of the result
    Sums,        // all positions alike
    Rearranges,  // it picks, joins or regroups them, or each has a weight of its own
    Scans,       // in order, each with those before it
    Takes,       // a few that the request names
  };
  Kind kind = Kind::Each;
  // The axis of the result, if there is one.
  int result = kNone;
  // It cannot read the axis as a history.
  bool needsRow = false;
};
std::vector<AxisUse> usesOf(const Program& program, const Value& value, size_t input);
// The axis of an input that becomes that of the result, one position at a time. Else kNone.
int axisBehind(const Program& program, const Value& value, size_t input, int axis);

// Adjacent axes of a reshape's input, and those of its result that have the same elements. Neither
// starts or ends with an axis of width 1.
struct Regrouping {
  int from;
  int fromEnd;
  int to;
  int toEnd;
};
std::vector<Regrouping> regroupingsOf(const Axes& from, const Axes& to);

c10::ScalarType dtypeOf(Number type);

// Raises c10::Error, which means a fault in the importer or in a pass.
void verify(const Program& program);
std::string toText(const Program& program);

}  // namespace recfuse::rows
