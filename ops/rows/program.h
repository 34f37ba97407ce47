// A row program: steps that run a few dozen rows at a time, through registers that stay in cache.
// It holds for all requests that have its signature, whatever their batch.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ops/rows/row_jobs.h"

namespace recfuse::rows {

inline constexpr int kNoAxis = -1;

// Which rows a value has. With neither, it is computed once for the request. An axis runs along
// the steps of a history, and has one row for each run of steps that are copies of each other.
struct Domain {
  bool batch = false;
  int axis = kNoAxis;

  auto operator<=>(const Domain&) const = default;
  bool hasSteps() const { return axis != kNoAxis; }
  bool contains(Domain other) const {
    return (batch || !other.batch) && (axis == other.axis || !other.hasSteps());
  }
};

// A size: `fixed`, times the batch and the steps of an axis if so marked. Its index runs over them
// in the order: `outer`, the batch, the steps, and the rest of `fixed`.
struct Extent {
  int64_t fixed = 1;
  bool batch = false;
  int axis = kNoAxis;
  int64_t outer = 1;

  bool operator==(const Extent&) const = default;
  bool isFixed() const { return !batch && axis == kNoAxis; }
};

struct Register {
  enum class Home : uint8_t {
    Arena,
    Source,
    Output,
    Literal,
    Pack,
    Number,    // the value of an int source
    Size,      // of axis `index`, or of the batch
    Position,  // of the first step of each run
  };
  Home home = Home::Arena;
  Storage storage = Storage::F32;
  Domain domain;
  int64_t width = 1;
  // Among those of its home. In the arena, how many bytes of each row lie before it.
  int64_t index = 0;
};

struct Reference {
  int registerId = -1;
  std::vector<int32_t> offsets;
  bool splat = false;
  // If not 0, the register holds all the steps in one row, this many elements apart.
  int64_t stepStride = 0;
};

enum class Action : uint8_t {
  Map,
  MapIntegers,
  Convert,
  Copy,
  ReduceGroups,
  ReduceAdjacent,
  ReduceSteps,
  Spread,  // writes each run of steps to all its places in an output
  Lookup,
  Pad,
  Pool,
  Multiply,
  MultiplyWithin,
};

struct Table {
  int source = -1;
  TableType type = TableType::F32;
};

// Items, such as ids, and the lengths or offsets that divide them among the rows.
struct Jagged {
  enum class Bounds : uint8_t { Lengths, Offsets, Starts };
  int items = -1;
  int bounds = -1;
  Bounds kind = Bounds::Lengths;
  bool batch = false;

  bool operator==(const Jagged&) const = default;
};

struct Step {
  Action action = Action::Map;
  Operation operation = Operation::Add;
  // The rows that it goes through.
  Domain domain;
  int64_t groups = 1;
  int64_t width = 1;
  int64_t depth = 1;
  int result = -1;
  int64_t resultColumn = 0;
  std::vector<Reference> operands;
  std::vector<int32_t> lengths;  // for Copy

  Table table;
  // If not 0, this many lookups in float32 tables, from this one on, run as one.
  int64_t lookupsAlongside = 0;
  int jagged = -1;
  int itemWeights = -1;
  int64_t paddingId = -1;
  float filler = 0;  // for padding, or an empty bag
  bool mean = false;

  int pack = -1;
  int normalization = -1;  // the pack of its scales; that of its shifts follows
  bool relu = false;
  Reference mask;  // if given, only rows where it is `neededIf` are multiplied
  bool neededIf = true;
  int64_t matrices = 1;
};

// What is computed ahead from weights.
struct Pack {
  enum class Kind : uint8_t { Matrix, Scale, Shift };
  // Row `row` of the packed matrix takes row `from` of the weights, with this sign.
  struct Term {
    int64_t row;
    int64_t from;
    int64_t sign;
  };
  Kind kind = Kind::Matrix;
  // A matrix; or the weight, bias, mean and variance of a batch norm, with -1 for none.
  std::vector<int> sources;
  bool transposed = false;  // the matrix has a row for each output
  int64_t depth = 0;
  std::vector<Term> terms;
  double epsilon = 0;
};

// Rows of a matrix that multiplied a - b, and now go to a and to b.
struct Distribution {
  int source = -1;
  bool transposed = false;
  std::vector<int64_t> differences;
  std::vector<int64_t> others;  // those that multiplied a and b already

  // Where a is near b, the new terms cancel. That costs no precision if terms as large were there.
  bool roundsAsBefore(const at::Tensor& weights) const;
};

// 0 if the tensor is contiguous. Otherwise it tells which views of it torch would refuse.
inline uint64_t layoutOf(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return 0;
  uint64_t layout = 1;
  for (int64_t i = 1; i < tensor.dim(); ++i) {
    const int64_t outer = tensor.stride(i - 1);
    layout = layout * 5 + (outer == tensor.stride(i) * tensor.size(i) ? 0
                           : outer == 0                               ? 1
                           : outer > tensor.stride(i)                 ? 2
                                                                      : 3);
  }
  return layout;
}

struct ExpectedTensor {
  // What the first size may be in place of a number.
  static constexpr int64_t kAny = -1;
  static constexpr int64_t kBatch = -2;
  static constexpr int64_t kBatchAndOne = -3;

  int source = -1;
  c10::ScalarType dtype = c10::kFloat;
  c10::SmallVector<int64_t, 4> sizes;
  uint64_t layout = 0;
  bool isTable = false;  // its rows may lie apart
  bool isRead = false;   // if not, it is only packed or measured
};

struct ExpectedNumber {
  int source = -1;
  // Empty for any value.
  std::optional<Extent> size;
};

struct Output {
  std::vector<Extent> sizes;
  c10::ScalarType dtype = c10::kFloat;
  Storage storage = Storage::F32;
  // The program writes it as it is returned: in that dtype, by rows and then by steps.
  bool direct = true;
  // Unless it is contiguous: its dimensions, from the innermost in memory outwards.
  std::vector<int64_t> order;
};

// A step from which the runs of an axis follow, since equal steps give equal rows.
struct Boundary {
  enum class Kind : uint8_t { Everywhere, Lengths, Elements, Threshold };
  Kind kind = Kind::Everywhere;
  int axis = 0;
  int jagged = -1;
  Reference values;
  int64_t shift = 0;  // from a threshold to the first step that differs
};

// Steps along an axis run on fewer rows of the batch at a time than those before and after them.
struct Stage {
  std::vector<Step> before;
  std::vector<Step> along;
  std::vector<Step> after;
  std::vector<Boundary> boundaries;
  int64_t rowBytes = 0;
  std::vector<int64_t> stepBytes;  // for each axis

  template <class Visit>
  void forEachStep(const Visit& visit) const {
    for (const auto* steps : {&before, &along, &after}) {
      for (const Step& step : *steps) visit(step);
    }
  }
};

struct Program {
  std::vector<ExpectedTensor> tensors;
  std::vector<ExpectedNumber> numbers;
  // The size of each axis, or 0 if a number gives it.
  std::vector<int64_t> axes;
  std::vector<Jagged> jaggeds;
  std::vector<Register> registers;
  std::vector<at::Tensor> literals;
  std::vector<Pack> packs;
  std::vector<Distribution> distributions;
  std::vector<Output> outputs;
  Stage once;
  Stage batch;
  int64_t tileRows = 1;
  // For one row of the batch, roughly in multiplications, and for one of its steps.
  int64_t rowWork = 0;
  int64_t stepWork = 0;
  // For remarks: a size that products span, and why it is not taken for a history.
  std::string whyNoHistory;
};

}  // namespace recfuse::rows
