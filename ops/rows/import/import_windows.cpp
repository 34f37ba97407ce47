// Padding of a dense tensor, and sums over fixed windows of it.
#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

// A negative amount cuts positions off.
View cutOff(const Call& call, const View& given, int64_t dimension, Axis amount, bool atStart) {
  Sizes& sizes = call.to.sizes;
  const bool cuts = sizes.valueOf(amount) < 0;
  sizes.restrict(amount, cuts ? Range{.most = -1} : Range{0, 0});
  if (!cuts) return given;
  const View view = call.to.merged(given, dimension);
  const Axis length = sizes.sum({{1, view.sizes[dimension][0]}, {1, amount}});
  sizes.restrict(length, {.least = 1});
  return call.to.sliced(view, dimension, atStart ? sizes.sum({{-1, amount}}) : Axis{0}, length);
}

Results importPad(Call& call) {
  require(call.given("mode") == nullptr || call.constant("mode").toStringRef() == "constant",
          "it pads with no constant");
  Importer& to = call.to;
  View view = to.operand(call[0], call.dtype());
  const auto amounts = c10::fmap(
      call.items(1), [&](const Tracked& each) { return to.sizes.product(call.integer(each)); });
  const auto dimensionOf = [&](size_t i) { return view.rank() - 1 - static_cast<int64_t>(i / 2); };
  for (size_t i = 0; i < amounts.size(); ++i) {
    if (to.sizes.valueOf(amounts[i]) <= 0)
      view = cutOff(call, view, dimensionOf(i), amounts[i], i % 2 == 0);
  }
  const c10::IValue value = call.constant("value");
  for (size_t i = 0; i < amounts.size(); ++i) {
    if (to.sizes.valueOf(amounts[i]) <= 0) continue;
    to.sizes.restrict(amounts[i], {.least = 1});
    // Of an empty tensor, torch refuses some paddings.
    for (const Extent& size : view.sizes) to.sizes.forbidZero(size);
    std::vector<Extent> sizes = view.sizes;
    sizes[dimensionOf(i)] = {to.sizes.asSize(amounts[i])};
    const View filler = to.expanded(
        to.operand(Tracked::known(value.isNone() ? c10::IValue(0) : value), call.dtype()), sizes);
    view = to.concatenated(i % 2 == 0 ? std::vector{filler, view} : std::vector{view, filler},
                           dimensionOf(i));
  }
  return view;
}

bool isZeros(const Program& program, ValueId id) {
  while (program[id].is<op::Repeat, op::Reshape, op::Transpose, op::Cast>())
    id = program[id].inputs[0];
  const auto* literal = program[id].as<op::Literal>();
  return literal != nullptr && !literal->values.any().item<bool>();
}

// They add nothing to a sum, and without them the axis can stay a history.
ValueId withoutZerosAtEnd(Program& program, ValueId id, int axis) {
  const Value value = program[id];
  if (const auto* transpose = value.as<op::Transpose>()) {
    const ValueId inner = withoutZerosAtEnd(program, value.inputs[0], transpose->order[axis]);
    return inner == value.inputs[0] ? id : program.transpose(inner, transpose->order);
  }
  const auto* concat = value.as<op::Concat>();
  const bool isPadded = concat != nullptr && concat->axis == axis && value.inputs.size() == 2 &&
                        isZeros(program, value.inputs[1]);
  return isPadded ? value.inputs[0] : id;
}

const OpRows kWindowRows{{{"pad", "constant_pad_nd"}, {importPad, kJoins}}};

}  // namespace

View sumsOverWindows(const Call& call, const at::Tensor& bounds, bool areLengths, bool averages) {
  constexpr int64_t kMostWindows = 256;
  constexpr const char* kOtherwise = "its windows do not divide its first dimension";
  Importer& to = call.to;
  to.rounds();
  if (call[0].dtype() != c10::kFloat) throw computesIn(call[0].dtype());
  require(call[0].tensor().dim() > 0 && bounds.dim() == 1 && isIndexType(bounds.scalar_type()) &&
              bounds.numel() > (areLengths ? 0 : 1) &&
              (areLengths || bounds[0].item<int64_t>() == 0),
          kOtherwise);
  require(bounds.numel() <= kMostWindows, "it has too many windows");
  const at::Tensor lengths = (areLengths ? bounds : bounds.diff()).to(c10::kLong).contiguous();
  const View view = to.merged(to.operand(call[0], c10::kFloat), 0);
  const int64_t size = to.sizes.fix(view.sizes[0][0]);
  const ValueId terms = withoutZerosAtEnd(to.program, view.value, 0);
  std::vector<Extent> sizes = view.sizes;
  sizes[0] = {Axis{}};
  std::vector<View> sums;
  int64_t start = 0;
  for (const int64_t length : std::span(lengths.const_data_ptr<int64_t>(), lengths.numel())) {
    require(length >= 0 && length <= size - start, kOtherwise);
    const View sum = to.add(op::Reduce{Operation::Add, {0}, {{start, start + length}}}, {terms},
                            Number::F32, sizes);
    sums.push_back(averages ? call.map(Operation::Div, sum, static_cast<double>(length)) : sum);
    start += length;
  }
  require(start == size, kOtherwise);
  return to.concatenated(sums, 0);
}

}  // namespace recfuse::rows
