// Follows calls of torch's ops, and drafts the steps that do the same for any batch.
//
// Beside each value goes a twin: a real tensor with a batch of two, on which the real op is run. So
// torch itself decides each dtype, and refuses the calls that it would refuse.
#pragma once

#include <ATen/core/ivalue.h>

#include <variant>

#include "ops/lowering/steps.h"
#include "ops/rows/rows_plan.h"

namespace recfuse::rows {

// The twin is the value itself.
struct Known {};
// No step can compute it.
struct Opaque {};
// A tensor source. Whether its first size is the batch is open until an op needs to know.
struct Whole {
  int source;
  bool tiled = false;  // it is repeated for each row of the batch
};
// An int source.
struct Count {
  int source;
};
// The offsets of some lengths.
struct Scan {
  Whole lengths;
  bool complete;
};
// The offsets of bags of one length.
struct EvenOffsets {
  Extent total;
  int64_t length;
};
// The rows of a table for ids that are whole, and so may be jagged.
struct Sequence {
  size_t index;
};

struct Tracked {
  c10::IValue twin;
  std::variant<Known, Opaque, Whole, Count, Scan, EvenOffsets, Sequence, Extent, Rows,
               std::vector<Tracked>>
      what;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&what);
  }
  bool isKnown() const;
  c10::ScalarType dtype() const { return twin.toTensor().scalar_type(); }
};

struct LoweringOptions {
  bool computesOnce = true;
  bool skipsPadding = true;
  // Without this, only steps that give torch's own bits are made.
  bool mayRound = true;
  // A size of the request that is among these is taken for the steps of a history.
  std::vector<int64_t> historySizes;
};

class Lowering {
 public:
  explicit Lowering(LoweringOptions options) : options(std::move(options)) {}

  // The next source. Of a tensor that is no weight, only the sizes, strides and dtype are read.
  Tracked addSource(const Source& source, const c10::IValue& value);
  // Raises Declined, or what the op itself raises. `entry` gives the operands' values.
  std::vector<Tracked> call(const OpCall& call, const std::function<Tracked(size_t)>& entry);
  void addOutput(const Tracked& value);
  Program finish();

  // A number or a tensor, in whichever storage it has.
  Rows rowsOf(const Tracked& value);
  // The same, with the steps of a history as an axis.
  Rows withSteps(const Tracked& value);
  // Cast to `dtype`, in the storage that steps compute in.
  Rows operand(const Tracked& value, c10::ScalarType dtype);
  Rows cast(Rows rows, c10::ScalarType from, c10::ScalarType to);
  Rows number(double value);
  // Of the request at hand, or 0 if nothing has told it yet.
  int64_t batch() const { return batch_; }
  // The step that follows is not sure to give torch's bits.
  void rounds() const { require(options.mayRound, "it would round in another way"); }

  // The weight that the value is, if it may be packed.
  std::optional<int> packable(const Tracked& value) const;
  bool isWeight(const Whole& whole) const { return sources_[whole.source].isWeight; }
  ExpectedTensor& expected(const Whole& whole);
  // The rows that the tensor's first size, less `extra`, stands for.
  Extent firstSize(const Whole& whole, int64_t extra = 0);
  int fixedAxis(int64_t size, int source = -1);

  struct Lookup {
    Table table;
    int64_t width;
    Whole ids;
    std::optional<Rows> rows;
    bool isChecked = false;
  };
  Rows lookUp(Table table, int64_t width, Rows ids);

  const LoweringOptions options;
  Draft draft;
  std::vector<Lookup> sequences;
  // The sizes that might be histories.
  std::vector<int64_t> longSizes;

 private:
  struct SourceState {
    Source::Kind kind;
    bool isWeight;
    int64_t firstSize = 0;  // or the value of a number
    size_t expected = 0;
    int registerId = -1;
  };

  Tracked addTensor(const at::Tensor& tensor);
  Tracked trackOperand(const Operand& operand, const c10::TypePtr& formal, bool takesSizes,
                       const std::function<Tracked(size_t)>& entry);
  Tracked asSize(const Count& count);
  Rows open(const Whole& whole);
  void agreeOnBatch(int64_t size);
  void checkAgainstTwin(const Tracked& result) const;

  std::vector<SourceState> sources_;
  int64_t batch_ = 0;
  std::map<std::pair<int64_t, int>, int> fixedAxes_;
};

// The twin's size in place of the batch.
inline constexpr int64_t kTwinBatch = 2;

}  // namespace recfuse::rows
