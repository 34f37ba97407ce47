#include "runtime/vetted_kernels.h"

#include <torch/csrc/jit/runtime/static/ops.h>

#include <algorithm>

namespace recfuse {
namespace {

// test/runtime/test_engines.py reads this list, and tries each entry with every dtype and layout.
// Among the others, stack garbles a strided input, div drops precision, diff crashes on an empty
// tensor, and clamp with tensors for bounds does not promote. to.prim_dtype can crash torch itself.
const Names kVettedKernels{"aten::add.Scalar",
                           "aten::add.Tensor",
                           "aten::addmm",
                           "aten::bmm",
                           "aten::cat",
                           "aten::clamp",
                           "aten::clone",
                           "aten::dim",
                           "aten::flatten.using_ints",
                           "aten::gt.Scalar",
                           "aten::gt.Tensor",
                           "aten::index.Tensor",
                           "aten::index.Tensor_hacked_twin",
                           "aten::len.Tensor",
                           "aten::linear",
                           "aten::matmul",
                           "aten::mean",
                           "aten::mean.dim",
                           "aten::mm",
                           "aten::mul.Scalar",
                           "aten::mul.Tensor",
                           "aten::narrow",
                           "aten::numel",
                           "aten::permute",
                           "aten::relu",
                           "aten::reshape",
                           "aten::select.int",
                           "aten::sigmoid",
                           "aten::size",
                           "aten::size.int",
                           "aten::slice.Tensor",
                           "aten::softmax.int",

                           "aten::split.Tensor",
                           "aten::split.sizes",
                           "aten::squeeze",
                           "aten::squeeze.dim",
                           "aten::sub.Scalar",
                           "aten::sub.Tensor",
                           "aten::sum",
                           "aten::sum.dim_IntList",
                           "aten::t",
                           "aten::tanh",
                           "aten::to.device",
                           "aten::to.dtype",
                           "aten::to.other",
                           "aten::to.prim_Device",

                           "aten::transpose.int",
                           "aten::unsqueeze",
                           "aten::view"};

// These never look into the tensors that they pass on.
bool onlyHandlesContainer(const Node* node) {
  return (isOp(node, "aten::__getitem__") || isOp(node, "aten::len")) && !isTensor(node->input(0));
}

}  // namespace

std::string overloadOf(const Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr ? c10::toString(schema->operator_name()) : std::string(nameOf(node));
}

bool hasUnvettedKernel(const Node* node) {
  const std::string name(nameOf(node));
  // It looks up a negative dimension before the start of the sizes.
  if (name == "aten::narrow" && constantInt(node->input(1)).value_or(-1) < 0) return true;
  const auto holds = [](const Value* value) { return holdsTensor(value->type()); };
  return !node->kind().is_prim() && !name.starts_with("recfuse::") &&
         (std::ranges::any_of(node->inputs(), holds) ||
          std::ranges::any_of(node->outputs(), holds)) &&
         (jit::SROperatorRegistry()->Has(name) || jit::SRNativeOperatorRegistry()->Has(name)) &&
         !onlyHandlesContainer(node) && !kVettedKernels.contains(overloadOf(node));
}

}  // namespace recfuse
