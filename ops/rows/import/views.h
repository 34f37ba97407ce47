// torch's dimensions and broadcasting, in terms of the IR's axes.
#pragma once

#include "ops/rows/import/sizes.h"
#include "ops/rows/ir/program.h"

namespace recfuse::rows {

// A value as the model sees it: its axes, in order, grouped into dimensions.
struct View {
  ValueId value = kNone;
  std::vector<Extent> sizes;

  int64_t rank() const { return std::ssize(sizes); }
  // The first of the dimension's axes.
  int axisOf(int64_t dimension) const;
  std::vector<int> axesOf(const std::vector<int64_t>& dimensions) const;
};

class ViewBuilder {
 public:
  // Adds a value with these sizes.
  View add(Op op, std::vector<ValueId> inputs, Number type, std::vector<Extent> own);
  Number typeOf(const View& view) const { return program[view.value].type; }
  bool isOne(const Extent& size) const { return sizes.valueOf(size) == 1; }

  // For float32 or int64 elements.
  View literal(const at::Tensor& values);
  View number(double value);
  View valueOfSize(const Extent& size);

  View permuted(const View& view, const std::vector<int64_t>& order);
  View transposed(const View& view, int64_t a, int64_t b);
  View unsqueezed(const View& view, int64_t dimension);
  View squeezed(const View& view, int64_t dimension);
  // With the dimensions from `first` to `last` as one.
  View flattened(const View& view, int64_t first, int64_t last);
  // With one axis for that dimension, which is no batch.
  View merged(const View& view, int64_t dimension);
  // For sizes that are made of the view's own axes, or that split or merge fixed ones.
  View regrouped(const View& view, std::vector<Extent> own);
  // The axes of `all`, dealt out to the wanted sizes. A size of -1 takes what the others leave.
  std::vector<Extent> split(const Extent& all, const std::vector<Extent>& wanted);
  View reshaped(const View& view, const std::vector<Extent>& wanted);
  // A size of -1 stays.
  View expanded(View view, const std::vector<Extent>& wanted);
  View tiled(View view, const std::vector<Extent>& counts);
  // The dimension must have one axis.
  View sliced(View view, int64_t dimension, Axis start, Axis length, int64_t stride = 1);
  View concatenated(std::vector<View> pieces, int64_t dimension);

  // Gives all the same axes, or widths of 1 where torch repeats them, in each dimension but
  // `except`. Returns the sizes that they are repeated to.
  std::vector<Extent> align(std::span<View> all, int64_t except = -1);

  View converted(const View& view, Number type) {
    return {program.cast(view.value, type), view.sizes};
  }
  // The operands are all F32 or all I64, and so is the result.
  View mapped(Operation operation, std::vector<View> operands);
  // For F32. The dimensions stay, with a size of 1.
  View reduced(Operation operation, const View& view, const std::vector<int64_t>& dimensions);
  // Sums the products of two, which are broadcast, over the adjacent dimensions from `first` to
  // `last`, and drops those.
  View contracted(View left, View right, int64_t first, int64_t last);
  // The axes of the dimensions, which an op reads across.
  std::vector<int> across(const View& view, const std::vector<int64_t>& dimensions);

  Program program;
  Sizes sizes;

 private:
  View repeated(const View& view, std::vector<Extent> own);
  Extent withFewestAxes(const Extent& size);
};

}  // namespace recfuse::rows
