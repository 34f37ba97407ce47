// Arithmetic, comparisons and activations.
#include <ATen/ops/result_type.h>

#include <numbers>

#include "ops/lowering/op_table.h"

namespace recfuse::rows {
namespace {

using enum Operation;

OpLowering computes(std::function<Results(Call&)> lower) {
  return {OpLowering::Role::Computes, std::move(lower)};
}

// In the dtype of the result.
Rows operandOf(const Call& call, const Tracked& value) {
  require(call.twins[0].isTensor() && call.dtype() != c10::kBool, "it computes with no numbers");
  return call.lowering.operand(value, call.dtype());
}

Rows wrapped(const Call& call, const Rows& rows) {
  return call.dtype() == c10::kInt ? converted(call.draft, rows, Storage::I32) : rows;
}

OpLowering sum(Operation operation, size_t first) {
  return computes([=](Call& call) {
    const Rows left = operandOf(call, call[first]);
    const Rows right = operandOf(call, call[1 - first]);
    const double alpha = call.constant("alpha").toOptional<at::Scalar>().value_or(1).toDouble();
    if (alpha == 1) return wrapped(call, call.map(operation, left, right));
    require(call.dtype() == c10::kFloat, "it scales integers");
    call.lowering.rounds();
    return call.map(MulAdd, right, operation == Add ? alpha : -alpha, left);
  });
}

OpLowering binary(Operation operation) {
  return computes([=](Call& call) {
    require(call.arguments.size() == 2, "it is not elementwise");
    return wrapped(call, call.map(operation, operandOf(call, call[0]), operandOf(call, call[1])));
  });
}

Results lowerMul(Call& call) {
  const auto isSize = [](const Tracked& value) { return value.as<Extent>() != nullptr; };
  const bool isWhole =
      call.twins[0].isInt() || (call.twins[0].isTensor() && call.dtype() == c10::kLong &&
                                call.twins[0].toTensor().dim() == 0);
  if (!isWhole || (!isSize(call[0]) && !isSize(call[1]))) return binary(Mul).lower(call);
  return Tracked{{}, productOf(std::array{extentOf(call[0]), extentOf(call[1])})};
}

Results lowerDiv(Call& call) {
  require(call.twins[0].isTensor() && call.given("rounding_mode") == nullptr,
          "it rounds its quotient");
  return call.map(Div, call.floats(call[0]), call.floats(call[1]));
}

Results lowerRemainder(Call& call) {
  const int64_t divisor = extentOf(call[1]).fixed;
  require(call[1].isKnown() && divisor > 0 && divisor <= INT32_MAX && call.twins[0].isTensor() &&
              isIndexType(call.dtype()),
          "it divides no integers by a positive constant");
  return binary(Remainder).lower(call);
}

Results lowerPow(Call& call) {
  require(call.twins[0].isTensor(), "it computes with no tensor");
  const Rows base = call.floats(call[0]);
  const double exponent =
      call[1].isKnown() && !call[1].twin.isTensor() ? call[1].twin.toScalar().toDouble() : 0;
  if (exponent == 2) return call.map(Mul, base, base);
  call.lowering.rounds();
  if (exponent == 3) return call.map(Mul, call.map(Mul, base, base), base);
  if (exponent == 0.5) return call.map(Sqrt, base);
  if (exponent == -0.5) return call.map(Div, 1.0, call.map(Sqrt, base));
  return call.map(Pow, base, call.floats(call[1]));
}

// The bound comes first, so that a tie keeps the sign of a zero.
Results lowerClamp(Call& call) {
  Rows rows = operandOf(call, call[0]);
  for (const auto& [name, operation] :
       {std::pair("min", Max), {"min_val", Max}, {"max", Min}, {"max_val", Min}}) {
    const Tracked* bound = call.given(name);
    if (bound == nullptr) continue;
    if (bound->twin.isTensor() && call.dtype() == c10::kFloat) call.lowering.rounds();
    rows = call.map(operation, operandOf(call, *bound), rows);
  }
  return rows;
}

Results lowerRelu(Call& call) {
  const Rows rows = operandOf(call, call[0]);
  return call.dtype() == c10::kFloat ? call.map(Relu, rows)
                                     : call.map(Max, rows, operandOf(call, {0}));
}

Results lowerPrelu(Call& call) {
  const Rows rows = call.floats(call[0]);
  Rows slopes = call.floats(call[1]);
  if (slopes.places.numel() == 1) slopes = reshaped(call.draft, slopes, {});
  while (slopes.rank() > 0 && slopes.rank() < rows.rank() - 1)
    slopes = unsqueezed(slopes, slopes.rank());
  return call.map(Prelu, rows, slopes);
}

OpLowering comparison(Operation operation, size_t first) {
  return computes([=](Call& call) {
    require(call[0].twin.isTensor(), "it compares no tensor");
    const at::Tensor& left = call[0].twin.toTensor();
    const c10::ScalarType dtype = call[1].twin.isTensor()
                                      ? at::result_type(left, call[1].twin.toTensor())
                                      : at::result_type(left, call[1].twin.toScalar());
    return call.map(operation, call.lowering.operand(call[first], dtype),
                    call.lowering.operand(call[1 - first], dtype));
  });
}

Rows truthOf(const Call& call, const Tracked& value) {
  require(call.twins[0].isTensor() && call.dtype() == c10::kBool, "it works on bits");
  return call.lowering.operand(value, c10::kBool);
}

OpLowering logical(Operation operation) {
  return computes([=](Call& call) {
    return call.map(operation, truthOf(call, call[0]), truthOf(call, call[1]));
  });
}

Rows choose(const Call& call, const Tracked& test, const Tracked& ifTrue, const Tracked& ifFalse) {
  const Rows first = call.lowering.operand(ifTrue, call.dtype());
  return call.map(Where,
                  converted(call.draft, call.lowering.withSteps(test), call.draft.storageOf(first)),
                  first, call.lowering.operand(ifFalse, call.dtype()));
}

// A function of floats that rounds as torch's does only within a few units in the last place.
OpLowering function(Rows (*body)(const Call& call, const Rows& x)) {
  return computes([=](Call& call) {
    require(call.twins[0].isTensor(), "it computes with no tensor");
    call.lowering.rounds();
    return body(call, call.floats(call[0]));
  });
}

template <Operation Kind>
Rows apply(const Call& call, const Rows& x) {
  return call.map(Kind, x);
}

double settingOf(const Call& call, const char* name) {
  return call.constant(name).toScalar().toDouble();
}

Rows gelu(const Call& call, const Rows& x) {
  const Rows half = call.map(Mul, x, 0.5);
  if (call.constant("approximate").toStringRef() == "none")
    return call.map(Mul, half,
                    call.map(Add, call.map(Erf, call.map(Mul, x, std::numbers::sqrt2 / 2)), 1.0));
  const Rows cubic = call.map(MulAdd, call.map(Mul, call.map(Mul, x, x), x), 0.044715, x);
  const Rows inner = call.map(Mul, cubic, std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return call.map(Mul, half, call.map(Add, call.map(Tanh, inner), 1.0));
}

Rows softplus(const Call& call, const Rows& x) {
  const Rows scaled = call.map(Mul, x, settingOf(call, "beta"));
  const Rows smooth =
      call.map(Div, call.map(Log1p, call.map(Exp, scaled)), settingOf(call, "beta"));
  return call.map(Where, call.map(Less, settingOf(call, "threshold"), scaled), x, smooth);
}

Rows scaledElu(const Call& call, const Rows& x, double alpha, double scale, double inputScale) {
  const Rows below = call.map(Expm1, call.map(Mul, x, inputScale));
  return call.map(Where, call.map(Less, x, 0.0), call.map(Mul, below, alpha * scale),
                  call.map(Mul, x, scale));
}

Rows elu(const Call& call, const Rows& x) {
  return scaledElu(call, x, settingOf(call, "alpha"), settingOf(call, "scale"),
                   settingOf(call, "input_scale"));
}

Rows selu(const Call& call, const Rows& x) {
  return scaledElu(call, x, 1.6732632423543772, 1.0507009873554805, 1);
}

Rows relu6(const Call& call, const Rows& x) { return call.map(Min, 6.0, call.map(Max, 0.0, x)); }

Rows hardsigmoid(const Call& call, const Rows& x) {
  return call.map(Div, relu6(call, call.map(Add, x, 3.0)), 6.0);
}

Rows mish(const Call& call, const Rows& x) {
  return call.map(Mul, x, call.map(Tanh, call.map(Log1p, call.map(Exp, x))));
}

Rows addcmul(const Call& call, const Rows& x) {
  return call.map(MulAdd, call.map(Mul, call.floats(call[1]), settingOf(call, "value")),
                  call.floats(call[2]), x);
}

const OpLowerings kElementwiseLowerings{
    {{"add"}, sum(Add, 0)},
    {{"sub"}, sum(Sub, 0)},
    {{"rsub"}, sum(Sub, 1)},
    {{"mul", "multiply"}, computes(lowerMul)},
    {{"div", "true_divide"}, computes(lowerDiv)},
    // Traced models divide their fixed sizes with it.
    {{"floor_divide"},
     computes([](Call&) -> Results { throw Declined("it rounds its quotient"); })},
    {{"remainder"}, computes(lowerRemainder)},
    {{"pow"}, computes(lowerPow)},
    {{"square"}, computes([](Call& call) {
       return call.map(Mul, call.floats(call[0]), call.floats(call[0]));
     })},
    {{"neg"}, computes([](Call& call) {
       return wrapped(call, call.map(Mul, operandOf(call, call[0]), operandOf(call, {-1})));
     })},
    {{"abs"}, computes([](Call& call) { return call.map(Abs, call.floats(call[0])); })},
    {{"maximum"}, binary(Max)},
    {{"minimum"}, binary(Min)},
    {{"clamp", "clip", "clamp_min", "clamp_max", "hardtanh"}, computes(lowerClamp)},

    {{"lt"}, comparison(Less, 0)},
    {{"gt"}, comparison(Less, 1)},
    {{"le"}, comparison(AtMost, 0)},
    {{"ge"}, comparison(AtMost, 1)},
    {{"eq"}, comparison(Equal, 0)},
    {{"ne"}, comparison(Unequal, 0)},
    {{"__and__", "bitwise_and", "logical_and"}, logical(Min)},
    {{"__or__", "bitwise_or", "logical_or"}, logical(Max)},
    {{"bitwise_not", "logical_not"},
     computes([](Call& call) { return call.map(Equal, truthOf(call, call[0]), 0.0); })},
    {{"where"}, computes([](Call& call) { return choose(call, call[0], call[1], call[2]); })},
    {{"masked_fill"}, computes([](Call& call) { return choose(call, call[1], call[2], call[0]); })},

    {{"relu"}, computes(lowerRelu)},
    {{"prelu"}, computes(lowerPrelu)},
    {{"leaky_relu"}, computes([](Call& call) {
       return call.map(Prelu, call.floats(call[0]), call.floats(call[1]));
     })},
    {{"sigmoid"}, function(apply<Sigmoid>)},
    {{"tanh"}, function(apply<Tanh>)},
    {{"exp"}, function(apply<Exp>)},
    {{"expm1"}, function(apply<Expm1>)},
    {{"log"}, function(apply<Log>)},
    {{"log1p"}, function(apply<Log1p>)},
    {{"erf"}, function(apply<Erf>)},
    {{"sqrt"}, function(apply<Sqrt>)},
    {{"rsqrt"}, function([](const Call& call, const Rows& x) {
       return call.map(Div, 1.0, call.map(Sqrt, x));
     })},
    {{"reciprocal"},
     function([](const Call& call, const Rows& x) { return call.map(Div, 1.0, x); })},
    {{"silu"}, function([](const Call& call, const Rows& x) {
       return call.map(Mul, x, call.map(Sigmoid, x));
     })},
    {{"gelu"}, function(gelu)},
    {{"softplus"}, function(softplus)},
    {{"elu"}, function(elu)},
    {{"selu"}, function(selu)},
    {{"relu6"}, function(relu6)},
    {{"hardsigmoid"}, function(hardsigmoid)},
    {{"hardswish"}, function([](const Call& call, const Rows& x) {
       return call.map(Mul, x, hardsigmoid(call, x));
     })},
    {{"mish"}, function(mish)},
    {{"addcmul"}, function(addcmul)},
};

}  // namespace
}  // namespace recfuse::rows
