// Arithmetic, comparisons and activations.
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/result_type.h>

#include <cfloat>
#include <numbers>

#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

using enum Operation;

// In place, an op computes in the dtype of all its operands, and then narrows the result.
c10::ScalarType dtypeOfOperands(const Call& call) {
  at::native::ResultTypeState state;
  for (const Tracked& argument : call.arguments) {
    if (argument.twin.isTensor())
      state = at::native::update_result_type_state(argument.tensor(), state);
  }
  const c10::ScalarType all = at::native::result_type(state);
  const bool widens = call.dtype() == c10::kInt
                          ? all == c10::kLong
                          : c10::isReducedFloatingType(call.dtype()) && all == c10::kFloat;
  if (widens && all == c10::kFloat) call.to.rounds();
  return widens && call.op.schema().is_mutable() ? all : call.dtype();
}

View operandOf(const Call& call, const Tracked& value) {
  require(call.dtype() != c10::kBool, "it computes with no numbers");
  return call.to.operand(value, dtypeOfOperands(call));
}

bool computesSize(const Call& call) {
  const auto isSize = [](const Tracked& value) {
    return value.as<Extent>() != nullptr || (value.isKnown() && isInteger(value.twin));
  };
  return isInteger(call.twins[0]) && isSize(call[0]) && isSize(call[1]);
}

OpRow sum(Operation operation, size_t first) {
  const auto import = [=](Call& call) -> Results {
    const double alpha = call.setting("alpha", 1);
    if (alpha == 1 && computesSize(call)) {
      const auto term = [&](size_t i) { return call.to.sizes.product(call.integer(call[i])); };
      return Tracked{{},
                     Extent{call.to.sizes.sum(
                         {{1, term(first)}, {operation == Add ? 1 : -1, term(1 - first)}})}};
    }
    const View left = operandOf(call, call[first]);
    const View right = operandOf(call, call[1 - first]);
    if (alpha == 1) return wrapped(call, call.map(operation, left, right));
    require(isKernelFloat(call.dtype()), "it scales integers");
    call.to.rounds();
    return call.map(MulAdd, right, operation == Add ? alpha : -alpha, left);
  };
  return {import, kCounts};
}

OpRow binary(Operation operation) {
  return {[=](Call& call) {
    require(call.arguments.size() == 2, "it is not elementwise");
    return wrapped(call, call.map(operation, operandOf(call, call[0]), operandOf(call, call[1])));
  }};
}

// torch does not round a lone factor or divisor to a half first.
View scaleHalves(const Call& call, Operation operation) {
  const bool isLone = !call[1].twin.isTensor() || call[1].tensor().dim() == 0 ||
                      (call[1].isKnown() && call[1].tensor().numel() == 1);
  // Any other is rounded, unless the request leaves it one element.
  require(isLone || call[1].dtype() == call.dtype() || call[1].dtype() == c10::kBool,
          "it scales halves by another dtype");
  return call.map(operation, operandOf(call, call[0]), call.floats(call[1]));
}

Results importMul(Call& call) {
  if (call.twins[0].isTensor() && call.dtype() == c10::kBool)
    return call.map(Min, call.to.operand(call[0], c10::kBool),
                    call.to.operand(call[1], c10::kBool));
  if (call.twins[0].isTensor() && c10::isReducedFloatingType(call.dtype()))
    return scaleHalves(call, Mul);
  if (!computesSize(call)) return binary(Mul).import(call);
  Extent product = call.integer(call[0]);
  product.append(call.integer(call[1]));
  return Tracked{{}, product};
}

Results importDiv(Call& call) {
  if (call.given("rounding_mode") != nullptr)
    return roundedQuotient(call, call.constant("rounding_mode").toStringRef() == "trunc");
  if (c10::isReducedFloatingType(call.dtype())) return scaleHalves(call, Div);
  return call.map(Div, call.floats(call[0]), call.floats(call[1]));
}

Results importPow(Call& call) {
  const View base = call.floats(call[0]);
  const double exponent =
      call[1].isKnown() && !call[1].twin.isTensor() ? call[1].twin.toScalar().toDouble() : 0;
  if (exponent == 2) return call.map(Mul, base, base);
  call.to.rounds();
  if (exponent == 3) return call.map(Mul, call.map(Mul, base, base), base);
  if (exponent == 0.5) return call.map(Sqrt, base);
  if (exponent == -0.5) return call.map(Div, 1.0, call.map(Sqrt, base));
  return call.map(Pow, base, call.floats(call[1]));
}

// The bound comes first, so that a tie keeps the sign of a zero.
Results importClamp(Call& call) {
  View view = operandOf(call, call[0]);
  for (const auto& [name, operation] :
       {std::pair("min", Max), {"min_val", Max}, {"max", Min}, {"max_val", Min}}) {
    const Tracked* bound = call.given(name);
    if (bound == nullptr) continue;
    if (bound->twin.isTensor() && call.dtype() == c10::kFloat) call.to.rounds();
    view = call.map(operation, operandOf(call, *bound), view);
  }
  return wrapped(call, view);
}

Results importRelu(Call& call) {
  const View view = operandOf(call, call[0]);
  return isKernelFloat(call.dtype()) ? call.map(Relu, view)
                                     : call.map(Max, view, operandOf(call, Tracked::known(0)));
}

Results importAbs(Call& call) {
  const View view = operandOf(call, call[0]);
  if (isKernelFloat(call.dtype())) return call.map(Abs, view);
  return wrapped(call,
                 call.map(Max, view, call.map(Sub, operandOf(call, Tracked::known(0)), view)));
}

Results importNanToNum(Call& call) {
  if (call.dtype() != c10::kFloat) throw computesIn(call.dtype());
  const View x = call.floats(call[0]);
  View view = call.map(Where, call.map(Equal, x, x), x, call.setting("nan"));
  view = call.map(Where, call.map(Equal, x, INFINITY), call.setting("posinf", FLT_MAX), view);
  return call.map(Where, call.map(Equal, x, -INFINITY), call.setting("neginf", -FLT_MAX), view);
}

Results importPrelu(Call& call) {
  const View view = call.floats(call[0]);
  View slopes = call.floats(call[1]);
  if (call[1].tensor().numel() == 1) slopes = call.to.reshaped(slopes, {});
  while (slopes.rank() > 0 && slopes.rank() < view.rank() - 1)
    slopes = call.to.unsqueezed(slopes, slopes.rank());
  return call.map(Prelu, view, slopes);
}

OpRow comparison(Operation operation, size_t first) {
  return {[=](Call& call) {
    const at::Tensor& left = call[0].tensor();
    const c10::ScalarType dtype = call[1].twin.isTensor()
                                      ? at::result_type(left, call[1].twin.toTensor())
                                      : at::result_type(left, call[1].twin.toScalar());
    return call.map(operation, call.to.operand(call[first], dtype),
                    call.to.operand(call[1 - first], dtype));
  }};
}

View truthOf(const Call& call, const Tracked& value) {
  require(call.dtype() == c10::kBool, "it works on bits");
  return call.to.operand(value, c10::kBool);
}

OpRow logical(Operation operation) {
  return {[=](Call& call) {
    return call.map(operation, truthOf(call, call[0]), truthOf(call, call[1]));
  }};
}

View choose(const Call& call, const Tracked& test, const Tracked& ifTrue, const Tracked& ifFalse) {
  const View first = call.to.operand(ifTrue, call.dtype());
  return call.map(Where, call.to.converted(call.to.viewOf(test), call.to.typeOf(first)), first,
                  call.to.operand(ifFalse, call.dtype()));
}

// A function of floats that rounds as torch's does only within a few units in the last place.
OpRow function(View (*body)(const Call& call, const View& x)) {
  return {[=](Call& call) {
    call.to.rounds();
    return body(call, call.floats(call[0]));
  }};
}

template <Operation Kind>
View apply(const Call& call, const View& x) {
  return call.map(Kind, x);
}

View gelu(const Call& call, const View& x) {
  if (call.constant("approximate").toStringRef() == "none") return call.map(Gelu, x);
  const View half = call.map(Mul, x, 0.5);
  const View cubic = call.map(MulAdd, call.map(Mul, call.map(Mul, x, x), x), 0.044715, x);
  const View inner = call.map(Mul, cubic, std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return call.map(Mul, half, call.map(Add, call.map(Tanh, inner), 1.0));
}

View softplus(const Call& call, const View& x) {
  const View scaled = call.map(Mul, x, call.setting("beta"));
  const View smooth = call.map(Div, call.map(Log1p, call.map(Exp, scaled)), call.setting("beta"));
  return call.map(Where, call.map(Less, call.setting("threshold"), scaled), x, smooth);
}

View scaledElu(const Call& call, const View& x, double alpha, double scale, double inputScale) {
  const View below = call.map(Expm1, call.map(Mul, x, inputScale));
  return call.map(Where, call.map(Less, x, 0.0), call.map(Mul, below, alpha * scale),
                  call.map(Mul, x, scale));
}

View elu(const Call& call, const View& x) {
  return scaledElu(call, x, call.setting("alpha"), call.setting("scale"),
                   call.setting("input_scale"));
}

View selu(const Call& call, const View& x) {
  return scaledElu(call, x, 1.6732632423543772, 1.0507009873554805, 1);
}

// Models make buckets of it, so near a power of 2 it must round as torch's does.
View log2(const Call& call, const View& x) {
  constexpr double kDropsFraction = 3 << 22;
  const View nearly = call.map(MulAdd, call.map(Log, x), std::numbers::log2e, kDropsFraction);
  const View whole =
      call.map(Min, call.map(Max, call.map(Sub, nearly, kDropsFraction), -126.0), 126.0);
  const View rest = call.map(Log, call.map(Div, x, call.map(Pow, 2.0, whole)));
  return call.map(MulAdd, rest, std::numbers::log2e, whole);
}

View relu6(const Call& call, const View& x) { return call.map(Min, 6.0, call.map(Max, 0.0, x)); }

View hardsigmoid(const Call& call, const View& x) {
  return call.map(Div, relu6(call, call.map(Add, x, 3.0)), 6.0);
}

View mish(const Call& call, const View& x) {
  return call.map(Mul, x, call.map(Tanh, call.map(Log1p, call.map(Exp, x))));
}

View addcmul(const Call& call, const View& x) {
  return call.map(MulAdd, call.map(Mul, call.floats(call[1]), call.setting("value")),
                  call.floats(call[2]), x);
}

const OpRows kElementwiseRows{
    {{"add"}, sum(Add, 0)},
    {{"sub"}, sum(Sub, 0)},
    {{"rsub"}, sum(Sub, 1)},
    {{"mul", "multiply"}, {importMul, kCounts}},
    {{"div", "true_divide"}, {importDiv, kCounts}},
    {{"pow"}, {importPow}},
    {{"square"},
     {[](Call& call) { return call.map(Mul, call.floats(call[0]), call.floats(call[0])); }}},
    {{"neg"}, {[](Call& call) {
       return wrapped(call,
                      call.map(Mul, operandOf(call, call[0]), operandOf(call, Tracked::known(-1))));
     }}},
    {{"abs"}, {importAbs}},
    {{"nan_to_num"}, {importNanToNum}},
    {{"isnan"}, {[](Call& call) {
       const View view = call.to.operand(call[0], call[0].dtype());
       return call.map(Unequal, view, view);
     }}},
    {{"maximum"}, binary(Max)},
    {{"minimum"}, binary(Min)},
    {{"clamp", "clip", "clamp_min", "clamp_max", "hardtanh"}, {importClamp}},

    {{"lt"}, comparison(Less, 0)},
    {{"gt"}, comparison(Less, 1)},
    {{"le"}, comparison(AtMost, 0)},
    {{"ge"}, comparison(AtMost, 1)},
    {{"eq"}, comparison(Equal, 0)},
    {{"ne"}, comparison(Unequal, 0)},
    {{"logical_and"}, logical(Min)},
    {{"logical_or"}, logical(Max)},
    {{"bitwise_not", "logical_not"},
     {[](Call& call) { return call.map(Equal, truthOf(call, call[0]), 0.0); }}},
    {{"where"}, {[](Call& call) { return choose(call, call[0], call[1], call[2]); }}},
    {{"masked_fill"}, {[](Call& call) { return choose(call, call[1], call[2], call[0]); }}},

    {{"relu"}, {importRelu}},
    {{"prelu"}, {importPrelu}},
    {{"leaky_relu"},
     {[](Call& call) { return call.map(Prelu, call.floats(call[0]), call.floats(call[1])); }}},
    {{"sigmoid"}, function(apply<Sigmoid>)},
    {{"tanh"}, function(apply<Tanh>)},
    {{"exp"}, function(apply<Exp>)},
    {{"expm1"}, function(apply<Expm1>)},
    {{"log"}, function(apply<Log>)},
    {{"log2"}, function(log2)},
    {{"log1p"}, function(apply<Log1p>)},
    {{"erf"}, function(apply<Erf>)},
    {{"sqrt"}, function(apply<Sqrt>)},
    {{"rsqrt"}, function([](const Call& call, const View& x) {
       return call.map(Div, 1.0, call.map(Sqrt, x));
     })},
    {{"reciprocal"},
     function([](const Call& call, const View& x) { return call.map(Div, 1.0, x); })},
    {{"silu"}, function(apply<Silu>)},
    {{"gelu"}, function(gelu)},
    {{"softplus"}, function(softplus)},
    {{"elu"}, function(elu)},
    {{"selu"}, function(selu)},
    {{"relu6"}, function(relu6)},
    {{"hardsigmoid"}, function(hardsigmoid)},
    {{"hardswish"}, function([](const Call& call, const View& x) {
       return call.map(Mul, x, hardsigmoid(call, x));
     })},
    {{"mish"}, function(mish)},
    {{"addcmul"}, function(addcmul)},
};

}  // namespace
}  // namespace recfuse::rows
