#include "ops/lowering/lowering.h"

#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "ops/lowering/op_table.h"
#include "ops/lowering/schedule.h"

namespace recfuse::rows {

bool Tracked::isKnown() const {
  const auto* items = as<std::vector<Tracked>>();
  return items != nullptr ? std::ranges::all_of(*items, &Tracked::isKnown) : as<Known>() != nullptr;
}

// A value may be held in any storage that keeps it.
Rows Lowering::cast(Rows rows, c10::ScalarType from, c10::ScalarType to) {
  if (from == to || (from == c10::kBool && isIndexType(to))) return rows;
  if (to == c10::kFloat) return converted(draft, rows, Storage::F32);
  if (to == c10::kInt) return converted(draft, rows, Storage::I32);
  if (to == c10::kLong)
    return c10::isFloatingType(from) ? converted(draft, rows, Storage::I64) : rows;
  if (to != c10::kBool || from == c10::kDouble)
    throw Declined(fmt::format("it computes in {}", c10::toString(to)));
  return mapped(draft, Operation::Unequal, {converted(draft, rows, Storage::F32), number(0)});
}

Rows Lowering::operand(const Tracked& value, c10::ScalarType dtype) {
  if (dtype != c10::kFloat && dtype != c10::kBool && !isIndexType(dtype))
    throw Declined(fmt::format("it computes in {}", c10::toString(dtype)));
  const bool isInteger = isIndexType(dtype);
  if (value.as<Known>() != nullptr) {
    const at::Tensor known = value.twin.isTensor()
                                 ? value.twin.toTensor().to(dtype)
                                 : at::scalar_tensor(value.twin.toScalar(), dtype);
    return draft.literal(known.to(isInteger ? c10::kLong : c10::kFloat));
  }
  // In place, an op computes in double and still returns float.
  require(
      !value.twin.isTensor() || value.dtype() != c10::kDouble || value.twin.toTensor().dim() == 0,
      "it computes in Double");
  const Rows rows =
      cast(withSteps(value), value.twin.isTensor() ? value.dtype() : c10::kLong, dtype);
  return converted(draft, rows, isInteger ? Storage::I64 : Storage::F32);
}

Tracked Lowering::trackOperand(const Operand& operand, const c10::TypePtr& formal, bool takesSizes,
                               const std::function<Tracked(size_t)>& entry) {
  if (operand.kind == Operand::Kind::Entry) {
    Tracked value = entry(static_cast<size_t>(operand.number));
    const auto* count = value.as<Count>();
    const bool isSize = takesSizes && formal->kind() != c10::TypeKind::NumberType;
    return count != nullptr && isSize ? asSize(*count) : value;
  }
  if (operand.kind != Operand::Kind::List) return {valueOfOperand(operand, formal, c10::kCPU, {})};
  c10::impl::GenericList twins = listFor(formal);
  std::vector<Tracked> items;
  for (const Operand& item : operand.items) {
    twins.push_back(items.emplace_back(trackOperand(item, formal, takesSizes, entry)).twin);
    require(items.back().twin.type()->isSubtypeOf(*twins.elementType()),
            "a list has an item of another type");
  }
  return {twins, std::move(items)};
}

void Lowering::checkAgainstTwin(const Tracked& result) const {
  const auto* rows = result.as<Rows>();
  if (rows == nullptr) return;
  productOf(rows->sizes);
  const auto sizes =
      c10::fmap(rows->sizes, [&](const Extent& size) { return twinSize(draft, size); });
  require(result.twin.toTensor().sizes() == c10::IntArrayRef(sizes),
          "its result has another shape than expected");
}

std::vector<Tracked> Lowering::call(const OpCall& given,
                                    const std::function<Tracked(size_t)>& entry) {
  const OpLowering& lowering = *findLowering(given.op);
  Call call{*this, draft, operatorOf(given), given.results};
  const c10::FunctionSchema& schema = call.op.schema();
  const bool takesSizes = schema.returns().at(0).type()->kind() != c10::TypeKind::IntType;
  // A number that equals the batch is the batch, so the tensor's own rows come first.
  const auto& first = given.operands.at(0);
  if (lowering.opensFirst && first.kind == Operand::Kind::Entry) {
    const Tracked self = entry(static_cast<size_t>(first.number));
    if (self.as<Whole>() != nullptr && self.twin.toTensor().dim() > 1) rowsOf(self);
  }
  for (const c10::Argument& formal : schema.arguments())
    call.arguments.push_back(
        trackOperand(given.operands[call.arguments.size()], formal.type(), takesSizes, entry));
  torch::jit::Stack twins =
      c10::fmap(call.arguments, [](const Tracked& each) { return each.twin; });
  const bool isKnown = std::ranges::all_of(call.arguments, &Tracked::isKnown);
  if (isKnown || !lowering.makesTwin) {
    call.twins = invoke(call.op, std::move(twins), given.results);
  } else {
    schema.checkAndNormalizeInputs<c10::Type>(twins);
  }
  if (isKnown) return c10::fmap(call.twins, [](const c10::IValue& twin) { return Tracked{twin}; });
  std::vector<Tracked> results = lowering.lower(call).values;
  require(results.size() <= given.results, "it has another number of results");
  results.resize(given.results, {{}, Opaque{}});
  for (size_t i = 0; i < results.size(); ++i) {
    if (!lowering.makesTwin) results[i].twin = call.twins[i];
    checkAgainstTwin(results[i]);
  }
  return results;
}

void Lowering::addOutput(const Tracked& value) {
  require(value.twin.isTensor(), "a result is no tensor");
  const c10::ScalarType dtype = value.dtype();
  require(dtype != c10::kDouble, "it computes in Double");
  const Storage storage = c10::isFloatingType(dtype) ? Storage::F32 : Storage::I64;
  const Rows rows = converted(draft, rowsOf(value), storage);
  Output output{rows.sizes, dtype, storage, dtype == c10::kFloat || dtype == c10::kLong};
  // A later view, and the rounding of a later product, depend on the strides.
  if (const at::Tensor& twin = value.twin.toTensor(); !twin.is_contiguous()) {
    output.direct = false;
    output.order.resize(twin.dim());
    std::iota(output.order.rbegin(), output.order.rend(), 0);
    std::ranges::stable_sort(output.order, {}, [&](int64_t i) { return twin.stride(i); });
  }
  Extent outer;
  for (const Extent& size : rows.sizes) {
    if ((!size.isFixed() && outer.fixed * size.outer > 1) || (size.batch && outer.axis != kNoAxis))
      output.direct = false;
    outer = productOf(std::array{outer, size});
  }
  const int id = draft.addRegister({Register::Home::Output, storage, rows.domain(), outer.fixed,
                                    std::ssize(draft.program.outputs)});
  draft.program.outputs.push_back(std::move(output));
  if (!rows.domain().hasSteps()) {
    draft.fill(id, rows.flat());
    return;
  }
  DraftStep spread{{.action = Action::Spread, .domain = rows.domain(), .width = outer.fixed}};
  draft.read(spread, draft.adjoin(rows.flat(), rows.domain()), outer.fixed);
  draft.registers[draft.add(std::move(spread), storage)].parent = id;
}

Program Lowering::finish() {
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (!sequences[i].isChecked) rowsOf({{}, Sequence{i}});
  }
  return schedule(draft, simplify(draft, options.skipsPadding), options.skipsPadding);
}

}  // namespace recfuse::rows
