#include "ops/rows/ir/tensor_ops.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/where.h>

#include "ops/rows/ir/binding.h"

namespace recfuse::rows {
namespace {

// The keys or items run along the last axis of all the tensors here.
Tensor evaluateNodes(const Expression& nodes, const Tensor& dots,
                     const std::vector<Tensor>& operands, const LookUp& lookUp) {
  using Kind = ExpressionNode::Kind;
  std::vector<Tensor> results;
  const auto make = [&](const ExpressionNode& node, const std::vector<Tensor>& in) {
    switch (node.kind) {
      case Kind::Dot: return dots;
      case Kind::Operand: return operands[node.operand];
      case Kind::Map: return mapTensors(node.operation, in);
      case Kind::Cast: return castTensor(in[0], node.type);
      case Kind::Lookup: return lookUp(node.table, in[0].flatten()).view(in[0].sizes());
      case Kind::Softmax: return in[0].softmax(-1);
      case Kind::SafeSoftmax: return safeSoftmax(in[0], -1);
      default: return in[0].amax(-2, true);
    }
  };
  for (const ExpressionNode& node : nodes) {
    const auto in = c10::fmap(node.inputs, [&](int at) { return results[at]; });
    results.push_back(make(node, in).to(dtypeOf(node.type)));
  }
  return results.back();
}

}  // namespace

Tensor mapTensors(Operation operation, const std::vector<Tensor>& x) {
  switch (operation) {
    case Operation::Add:
    case Operation::AddInOrder: return x[0].add(x[1]);
    case Operation::Sub: return x[0].sub(x[1]);
    case Operation::Mul: return x[0].mul(x[1]);
    case Operation::Div: return x[0].div(x[1]);
    case Operation::Remainder: return x[0].remainder(x[1]);
    case Operation::FloorDiv: return x[0].floor_divide(x[1]);
    case Operation::BitAnd: return x[0].bitwise_and(x[1]);
    case Operation::BitOr: return x[0].bitwise_or(x[1]);
    case Operation::BitXor: return x[0].bitwise_xor(x[1]);
    case Operation::Max: return x[0].maximum(x[1]);
    case Operation::FirstMax: return at::where(x[1].gt(x[0]), x[1], x[0]);
    case Operation::Min: return x[0].minimum(x[1]);
    case Operation::Less: return x[0].lt(x[1]);
    case Operation::AtMost: return x[0].le(x[1]);
    case Operation::Equal: return x[0].eq(x[1]);
    case Operation::Unequal: return x[0].ne(x[1]);
    case Operation::Prelu: return at::where(x[0].gt(0), x[0], x[0].mul(x[1]));
    case Operation::Pow: return x[0].pow(x[1]);
    case Operation::Where: return at::where(x[0].ne(0), x[1], x[2]);
    case Operation::MulAdd: return x[2].addcmul(x[0], x[1]);
    case Operation::Normalize: return x[3].addcmul(x[0].sub(x[1]), x[2]);
    case Operation::Relu: return x[0].relu();
    case Operation::Abs: return x[0].abs();
    case Operation::RoundToHalf: return x[0].to(c10::kHalf).to(c10::kFloat);
    case Operation::RoundToBfloat16: return x[0].to(c10::kBFloat16).to(c10::kFloat);
    case Operation::Sqrt: return x[0].sqrt();
    case Operation::Exp: return x[0].exp();
    case Operation::Expm1: return x[0].expm1();
    case Operation::Log: return x[0].log();
    case Operation::Log1p: return x[0].log1p();
    case Operation::Tanh: return x[0].tanh();
    case Operation::Erf: return x[0].erf();
    case Operation::Gelu: return at::gelu(x[0]);
    case Operation::Silu: return x[0].mul(x[0].sigmoid());
    case Operation::Sigmoid: break;
  }
  return x[0].sigmoid();
}

Tensor castTensor(const Tensor& tensor, Number type) {
  if (tensor.is_floating_point() && type != Number::F32)
    require(tensor.abs().lt(std::ldexp(1, bitsOf(type) - 1)).all().item<bool>(), kBadCast);
  return tensor.to(dtypeOf(type));
}

Tensor safeSoftmax(const Tensor& scores, int64_t axis) {
  return scores.softmax(axis).masked_fill(scores.eq(-INFINITY).all(axis, true), 0);
}

Tensor attendTensors(const op::Attend& own, const std::vector<Tensor>& inputs,
                     const LookUp& lookUp) {
  const Tensor dots =
      inputs[op::Attend::Queries].select(-2, 0).matmul(inputs[op::Attend::Keys].select(-3, 0).mT());
  const auto operands = c10::fmap(inputs, [](const Tensor& each) { return each.select(-1, 0); });
  return evaluateNodes(own.weights, dots, operands, lookUp)
      .matmul(inputs[op::Attend::Values].select(-3, 0))
      .unsqueeze(-2);
}

Tensor recurTensors(const op::Recur& own, const std::vector<Tensor>& inputs,
                    const Tensor& weights) {
  const Tensor& all = inputs[op::Recur::Gates];
  const int64_t length = all.size(-2);
  const int64_t width = weights.size(0);
  Tensor state = inputs[op::Recur::Start];
  std::vector<Tensor> states(length);
  for (int64_t step = 0; step < length; ++step) {
    const int64_t position = own.reversed ? length - 1 - step : step;
    const Tensor output = state.narrow(-1, 0, width);
    const auto x = all.narrow(-2, position, 1).split(width, -1);
    const auto h = output.matmul(weights).add(inputs[op::Recur::Bias]).split(width, -1);
    const auto gate = [&](size_t i) { return x[i].add(h[i]).sigmoid(); };
    Tensor next;
    if (own.isLstm) {
      const Tensor cell =
          gate(1).mul(state.narrow(-1, width, width)).add(gate(0).mul(x[2].add(h[2]).tanh()));
      next = at::cat({gate(3).mul(cell.tanh()), cell}, -1);
    } else {
      const Tensor fresh = x[2].add(gate(0).mul(h[2])).tanh();
      next = output.sub(fresh).mul(gate(1)).add(fresh);
    }
    const Tensor isReal = inputs[op::Recur::Lengths].gt(position);
    states[position] = at::where(isReal, next, 0);
    state = at::where(isReal, next, state);
  }
  return at::cat(states, -2);
}

Tensor scatterTensors(const Tensor& tensor, const Tensor& positions, float value) {
  std::vector<int64_t> sizes = at::infer_size(tensor.sizes().slice(0, tensor.dim() - 1),
                                              positions.sizes().slice(0, tensor.dim() - 1));
  sizes.push_back(-1);
  return tensor.expand(sizes).scatter(-1, positions.expand(sizes), value);
}

Tensor bestOfTensors(const op::Best& own, const std::vector<Tensor>& inputs, const Tensor& weights,
                     int64_t count, const LookUp& lookUp) {
  Tensor scores = inputs[op::Best::Queries];
  if (own.items) {
    const Tensor items = own.items->given(weights).narrow(1, own.firstItem, own.itemCount);
    scores = evaluateNodes(own.scores, scores.matmul(items), inputs, lookUp);
  }
  if (own.ifSeen) scores = scatterTensors(scores, inputs[op::Best::Seen], *own.ifSeen);
  const auto [sorted, positions] = scores.sort(std::optional(true), -1, true);
  const Tensor bits = sorted.narrow(-1, 0, count).contiguous().view(c10::kInt).to(c10::kLong);
  return bits.bitwise_left_shift(32).add(positions.narrow(-1, 0, count));
}

Tensor unpackTensor(const Tensor& best, Number type) {
  return type == Number::F32 ? best.bitwise_right_shift(32).to(c10::kInt).view(c10::kFloat)
                             : best.bitwise_and(INT32_MAX);
}

}  // namespace recfuse::rows
