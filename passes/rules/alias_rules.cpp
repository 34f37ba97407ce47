// Ops that reshape an input, or return one, though their schemas do not say so.
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool mayHaveOneOperand(Node* einsum, size_t /*input*/) {
  const auto operands = listElements(argument(einsum, "tensors"));
  return !operands || operands->size() < 2;
}

const RuleRows kAliasRules{
    {{"aten::resize_", "aten::resize_as_", "aten::squeeze_", "aten::swapaxes_", "aten::swapdims_",
      "aten::t_", "aten::transpose_", "aten::unsqueeze_"},
     {.traits = kReshapes}},
    {{"aten::as_strided_"}, {.traits = kReshapes | kReadsLayout}},
    {{"aten::set_", "aten::set_data", "aten::shallow_copy_data_"},
     {.traits = kReshapes | kReadsLayout | kTakesMemory, .writes = firstInput}},
    {{"aten::einsum"}, {.returns = mayHaveOneOperand}},
    {{"aten::_cast_Byte",
      "aten::_cast_Char",
      "aten::_cast_Double",
      "aten::_cast_Float",
      "aten::_cast_Half",
      "aten::_cast_Int",
      "aten::_cast_Long",
      "aten::_cast_Short",
      "aten::_pack_padded_sequence",
      "aten::_pad_packed_sequence",
      "aten::_unsafe_view",
      "aten::alpha_dropout",
      "aten::atleast_1d",
      "aten::atleast_2d",
      "aten::atleast_3d",
      "aten::broadcast_tensors",
      "aten::cartesian_prod",
      "aten::conj_physical",
      "aten::data",
      "aten::dequantize",
      "aten::feature_alpha_dropout",
      "aten::feature_dropout",
      "aten::flatten_dense_tensors",
      "aten::lift",
      "aten::meshgrid",
      "aten::sum_to_size",
      "aten::to_dense",
      "aten::to_dense_backward",
      "aten::to_mkldnn_backward",
      "aten::unflatten_dense_tensors",
      "aten::unsafe_chunk",
      "aten::unsafe_split",
      "aten::unsafe_split_with_sizes",
      "prim::data"},
     {.returns = anyInput}},
};

}  // namespace
}  // namespace recfuse
