// recfuse::row_program: calls of torch's ops that treat each row of a batch by itself.
//
// The plan holds the model's own calls. The kernel imports them as a program, and makes them as
// they are for a request that no program covers.
#pragma once

#include "ops/core/operand_plan.h"
#include "ops/precision.h"

namespace recfuse::rows {

struct Source {
  enum class Kind : uint8_t {
    Weight,
    PackedWeight,  // the cache is made anew when this one changes
    Request,
    Input,
    Other,         // an int, or the packed weights of one of torch.ao's modules
    Length,        // as Other; only plans of version 1 have it
    Integers,      // a tensor that the plan itself holds
    ScoredWeight,  // items that are scored where they lie, so an update costs nothing
  };
  Kind kind = Kind::Input;
  size_t index = 0;  // in the op's argument for that kind
  at::Tensor integers;
  // An int or a meta tensor like a sample's, for which the first program is made. Else None.
  c10::IValue sample;
  // Of the products with these weights, and their number in the report of the rewrite.
  Precision precision = Precision::Float32;
  size_t layer = 0;

  bool isWeight() const { return kind <= Kind::PackedWeight || kind == Kind::ScoredWeight; }
};

// Whether a plan can hold the value as a sample.
bool isSmallSample(const c10::IValue& value);

// Its operands name sources, and after those, the results of earlier calls.
struct OpCall {
  std::string op;
  std::string overload;
  std::vector<Operand> operands;
  // A list counts as its items.
  size_t results = 1;
  std::string feature;  // for errors
};

struct RowsPlan {
  static constexpr int64_t kVersion = 3;

  std::vector<Source> sources;
  std::vector<OpCall> calls;
  std::vector<size_t> outputs;
  // The weight that recfuse::row_cache made, or 0 if nothing is packed.
  size_t cache = 0;
  bool computesOnce = true;
  bool skipsPadding = true;
  // Each request gets the bits that the calls would give.
  bool exact = false;
  // The model has a tolerance, and so the program may hold layers that torch quantized.
  bool approximates = false;

  void write(PlanWriter& writer) const;
  static RowsPlan read(PlanReader& reader);
  // One line for each call.
  std::string toText() const;

  // Takes a value for each source through make(call, entry), and returns those of the outputs.
  // Each value is freed after its last reader, as the interpreter would.
  template <class T, class Make>
  std::vector<T> follow(std::vector<T> values, const Make& make) const {
    std::vector<size_t> readers;
    const auto count = [&](size_t entry) {
      readers.resize(std::max(readers.size(), entry + 1));
      ++readers[entry];
    };
    for (const OpCall& call : calls) forEachEntry(call.operands, count);
    for (const size_t output : outputs) count(output);
    const std::function<T(size_t)> take = [&](size_t entry) {
      return --readers[entry] == 0 ? std::move(values[entry]) : values[entry];
    };
    for (const OpCall& call : calls) {
      for (T& result : make(call, take)) values.push_back(std::move(result));
    }
    return c10::fmap(outputs, take);
  }
};

}  // namespace recfuse::rows
