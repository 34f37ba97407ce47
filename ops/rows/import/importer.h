// Follows calls of torch's ops, and writes the IR that does the same for any sizes.
//
// Beside each value goes a twin: a real tensor, on which the real op is run. So torch itself
// decides each dtype, and refuses the calls that it would refuse.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include "ops/rows/import/rows_plan.h"
#include "ops/rows/import/views.h"

namespace recfuse::rows {

// torch itself refuses a call, for the sizes at hand.
struct Raises : Declined {
  using Declined::Declined;
};

// The calls on twins are no part of any request.
struct TwinModes {
  c10::InferenceMode inference;
  at::RecordFunctionGuard unrecorded{false};
  c10::impl::ExcludeDispatchKeyGuard noAutocast{c10::autocast_dispatch_keyset};
};

// The IR has no value for it.
struct Opaque {};
// A tensor source. Whether its first size is a batch is open until an op needs to know.
struct Whole {
  int source;
  Axis copies;  // of a vector that is tiled
};
// The offsets of some lengths.
struct Scan {
  Whole lengths;
  bool complete;
};
// 0, `length`, twice that and so on, up to `total`.
struct EvenOffsets {
  Extent total;
  Extent length;
};
// A source that is a layer which torch quantized.
struct QuantizedLayer {
  int source;
};
// The rows of a table for ids that are whole, and so may be jagged.
struct Sequence {
  size_t index;
};

struct Tracked {
  c10::IValue twin;
  std::variant<Opaque, Whole, Scan, EvenOffsets, QuantizedLayer, Sequence, Extent, View,
               std::vector<Tracked>>
      what;
  // If given, the twin is the value itself wherever these sizes are as in the request at hand.
  std::optional<Axes> settledBy;

  static Tracked known(c10::IValue value) { return {std::move(value), Opaque{}, Axes{}}; }

  template <class T>
  const T* as() const {
    return std::get_if<T>(&what);
  }
  bool isKnown() const { return settledBy && settledBy->empty(); }
  const at::Tensor& tensor() const;
  c10::ScalarType dtype() const { return tensor().scalar_type(); }
};

struct ImportOptions {
  // Only what gives torch's own bits is taken.
  bool exact = false;
  bool approximates = false;
  // Tensors that have another number of rows than the first are left to another program.
  bool oneBatch = false;
  // The request is taken for one row, so a first size over 1 is that of some heads.
  bool oneRow = false;
};

class Importer : public ViewBuilder {
 public:
  explicit Importer(ImportOptions options) : options_(options) {}

  // The next source. Of a tensor that is no weight, only the sizes, strides and dtype are read.
  Tracked addSource(const Source& source, const c10::IValue& value);
  // Raises Declined. `entry` gives the operands' values.
  std::vector<Tracked> call(const OpCall& call, const std::function<Tracked(size_t)>& entry);
  void addOutput(const Tracked& value);
  Program finish();

  // A number or a tensor, in whichever type it is held.
  View viewOf(const Tracked& value);
  // Cast to `dtype`, in the type that ops compute in.
  View operand(const Tracked& value, c10::ScalarType dtype);
  View cast(const View& view, c10::ScalarType from, c10::ScalarType to);
  // Fixes the sizes that the value follows from. False if it depends on more than sizes.
  bool settle(const Tracked& value);
  // The op that follows is not sure to give torch's bits.
  void rounds() const { require(!options_.exact, "it would round in another way"); }
  bool approximates() const { return options_.approximates; }
  // As a tensor of that dtype would hold it.
  View rounded(const View& view, c10::ScalarType dtype);
  // Of the request at hand, or 0 if nothing has told it yet.
  int64_t batch() const { return batch_; }

  // The weight that the value is, if it may be packed.
  std::optional<int> packable(const Tracked& value) const;
  bool isWeight(int source) const { return sources_[source].isWeight; }
  ExpectedTensor& expected(const Whole& whole);
  // Takes the number for the rows of a tensor of the request.
  Axis asRows(Axis number);

  struct Lookup {
    Table table;
    int64_t width;
    Whole ids;
    std::optional<View> rows;
    bool isChecked = false;
  };
  View lookUp(Table table, int64_t width, const View& ids);
  std::vector<Lookup> sequences;

 private:
  struct SourceState {
    Source::Kind kind;
    bool isWeight;
    size_t expected = 0;
    ValueId value = kNone;
  };

  Tracked addTensor(const at::Tensor& tensor);
  Tracked trackOperand(const Operand& operand, const c10::TypePtr& formal,
                       const std::function<Tracked(size_t)>& entry);
  Extent rowsOf(const ExpectedTensor& tensor);
  View open(const Whole& whole);
  void checkAgainstTwin(const Tracked& result) const;

  ImportOptions options_;
  std::vector<SourceState> sources_;
  int64_t batch_ = 0;
  Axis batchAxis_;
};

// The program for requests whose sources are like `values`. Raises Declined if there is none.
Program importPlan(const RowsPlan& plan, const std::vector<c10::IValue>& values);

}  // namespace recfuse::rows
