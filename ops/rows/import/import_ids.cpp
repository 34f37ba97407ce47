// What maps ids before their lookup: division, bits, and vectors that are read or searched.
#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

using enum Operation;

// In place, torch would compute in the wider dtype of the second.
View firstInteger(const Call& call, const char* otherwise) {
  require(call.twins[0].isTensor() && call[0].twin.isTensor() && isIndexType(call.dtype()) &&
              isIndexType(call[0].dtype()),
          otherwise);
  return call.to.operand(call[0], call.dtype());
}

View divisorOf(const Call& call, const char* otherwise) {
  require(call[1].settledBy.has_value(), otherwise);
  const Axis divisor = call.to.sizes.product(call.integer(call[1]));
  const int64_t most = call.dtype() == c10::kLong && call[1].isKnown() ? INT64_MAX : INT32_MAX;
  require(call.to.sizes.valueOf(divisor) > 0 && call.to.sizes.valueOf(divisor) <= most, otherwise);
  call.to.sizes.restrict(divisor, {1, most});
  return call.to.operand(call[1], c10::kLong);
}

// By a positive number. `truncates` rounds the quotient toward 0, as C does.
View divided(const Call& call, Operation operation, bool truncates) {
  constexpr const char* kOtherwise = "it divides no integers by a positive number";
  const View dividend = firstInteger(call, kOtherwise);
  const View divisor = divisorOf(call, kOtherwise);
  View result = call.map(operation, dividend, divisor);
  if (!truncates) return result;
  const View rest = operation == Remainder ? result : call.map(Remainder, dividend, divisor);
  const View wasRoundedDown = call.map(Min, call.map(Less, dividend, integer(call, 0)),
                                       call.map(Unequal, rest, integer(call, 0)));
  return operation == Remainder ? call.map(Sub, rest, call.map(Mul, wasRoundedDown, divisor))
                                : call.map(Add, result, wasRoundedDown);
}

// Bools are 0 or 1.
OpRow bitwise(Operation onIntegers, Operation onBools) {
  return {[=](Call& call) {
    require(call.twins[0].isTensor(), "it computes with no tensor");
    if (call.dtype() == c10::kBool)
      return call.map(onBools, call.to.operand(call[0], c10::kBool),
                      call.to.operand(call[1], c10::kBool));
    require(isIndexType(call.dtype()), "it works on the bits of no int32 or int64");
    return wrapped(call, call.map(onIntegers, call.to.operand(call[0], call.dtype()),
                                  call.to.operand(call[1], call.dtype())));
  }};
}

OpRow shift(Operation operation) {
  return {[=](Call& call) {
    constexpr const char* kOtherwise = "it shifts no integers by a fixed number of their bits";
    const View view = firstInteger(call, kOtherwise);
    require(call[1].isKnown(), kOtherwise);
    const int64_t bits = call.to.sizes.valueOf(call.integer(call[1]));
    require(bits >= 0 && bits < (call.dtype() == c10::kInt ? 32 : 63), kOtherwise);
    return wrapped(call, call.map(operation, view, integer(call, int64_t{1} << bits)));
  }};
}

View mappedBy(const Call& call, const Tracked& table, IdMap kind, const View& keys) {
  const auto* vector = table.as<Whole>();
  require(vector != nullptr && call.to.isWeight(vector->source) && vector->copies.isOne() &&
              table.tensor().dim() == 1 && table.tensor().numel() > 0 &&
              table.tensor().is_contiguous(),
          "it maps ids by what is no dense vector of weights");
  call.to.expected(*vector).isRead = true;
  return call.to.add(op::MapIds{vector->source, kind}, {keys.value}, Number::I64, keys.sizes);
}

OpRow search(size_t tableAt) {
  const auto import = [=](Call& call) {
    const Tracked& table = call[tableAt];
    const Tracked& keys = call[1 - tableAt];
    const auto isPlain = [](const Tracked& each) {
      return each.dtype() == c10::kFloat || isIndexType(each.dtype());
    };
    require(isPlain(table) && isPlain(keys) && keys.tensor().dim() > 0 &&
                call.given("sorter") == nullptr,
            "it searches with a sorter, or in another dtype than float32, int32 or int64");
    const bool passesEqual =
        call.setting("right") != 0 ||
        (call.given("side") != nullptr && call.constant("side").toStringRef() == "right");
    const bool hasFloats = table.dtype() == c10::kFloat || keys.dtype() == c10::kFloat;
    return mappedBy(call, table, passesEqual ? IdMap::FirstGreater : IdMap::FirstNotLess,
                    call.to.operand(keys, hasFloats ? c10::kFloat : c10::kLong));
  };
  return {import, kSearches};
}

const OpRows kIdRows{
    {{"floor_divide"}, {[](Call& call) { return roundedQuotient(call, false); }, kCounts}},
    {{"remainder"}, {[](Call& call) { return divided(call, Remainder, false); }}},
    {{"fmod"}, {[](Call& call) { return divided(call, Remainder, true); }}},
    {{"__and__", "bitwise_and"}, bitwise(BitAnd, Min)},
    {{"__or__", "bitwise_or"}, bitwise(BitOr, Max)},
    {{"__xor__", "bitwise_xor"}, bitwise(BitXor, Unequal)},
    {{"__lshift__", "bitwise_left_shift"}, shift(Mul)},
    {{"__rshift__", "bitwise_right_shift"}, shift(FloorDiv)},
    {{"searchsorted"}, search(0)},
    {{"bucketize"}, search(1)},
};

}  // namespace

View roundedQuotient(const Call& call, bool truncates) {
  // Traced models divide their sizes so, and those are better fixed.
  require(!call[0].settledBy, "it rounds its quotient");
  return divided(call, FloorDiv, truncates);
}

View entriesOf(const Call& call, const Tracked& table, const Tracked& ids) {
  require(isIndexType(ids.dtype()), "its ids are no integers");
  return mappedBy(call, table, IdMap::At, call.to.operand(ids, c10::kLong));
}

}  // namespace recfuse::rows
