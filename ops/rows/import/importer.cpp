#include "ops/rows/import/importer.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "ops/rows/import/op_table.h"

namespace recfuse::rows {
namespace {

std::optional<Axes> sizesThatSettle(const std::vector<Tracked>& values) {
  Axes all;
  for (const Tracked& value : values) {
    if (!value.settledBy) return std::nullopt;
    for (const Axis& axis : *value.settledBy) {
      if (std::ranges::count(all, axis) == 0) all.push_back(axis);
    }
  }
  return all;
}

// Its errors are torch's own, and would meet the original too.
template <class Body>
auto askTorch(const Body& body) {
  try {
    return body();
  } catch (const c10::Error& error) {
    throw Raises("it raises: " + error.msg());
  } catch (const std::runtime_error& error) {
    throw Raises(std::string("it raises: ") + error.what());
  }
}

}  // namespace

const at::Tensor& Tracked::tensor() const {
  require(twin.isTensor(), "it works on no tensor");
  return twin.toTensor();
}

View Importer::rounded(const View& view, c10::ScalarType dtype) {
  const Operation rounding =
      dtype == c10::kHalf ? Operation::RoundToHalf : Operation::RoundToBfloat16;
  const Value* origin = &program[view.value];
  const auto maps = [&](Operation operation) {
    return origin->is<op::Map>() && origin->as<op::Map>()->operation == operation;
  };
  while (maps(Operation::Relu) || origin->is<op::Reshape, op::Transpose>())
    origin = &program[origin->inputs[0]];
  return maps(rounding) ? view : mapped(rounding, {converted(view, Number::F32)});
}

// A value may be held in any type that keeps it.
View Importer::cast(const View& view, c10::ScalarType from, c10::ScalarType to) {
  if (from == to || (from == c10::kBool && isIndexType(to))) return view;
  if (to == c10::kFloat) return converted(view, Number::F32);
  if (c10::isReducedFloatingType(to) && from != c10::kDouble)
    return rounded(converted(view, Number::F32), to);
  if (to == c10::kInt) return converted(view, Number::I32);
  if (to == c10::kLong) return c10::isFloatingType(from) ? converted(view, Number::I64) : view;
  if (to != c10::kBool || from == c10::kDouble) throw computesIn(to);
  return mapped(Operation::Unequal, {converted(view, Number::F32), number(0)});
}

View Importer::operand(const Tracked& value, c10::ScalarType dtype) {
  if (!isKernelFloat(dtype) && dtype != c10::kBool && !isIndexType(dtype)) throw computesIn(dtype);
  if (c10::isReducedFloatingType(dtype)) rounds();
  const bool isInteger = isIndexType(dtype);
  if (value.isKnown()) {
    const at::Tensor known = askTorch([&] {
      return value.twin.isTensor() ? value.tensor().to(dtype)
                                   : at::scalar_tensor(value.twin.toScalar(), dtype);
    });
    return literal(known.to(isInteger ? c10::kLong : c10::kFloat));
  }
  // In place, an op computes in double and still returns float.
  if (value.twin.isTensor() && value.dtype() == c10::kDouble && value.tensor().dim() > 0)
    throw computesIn(c10::kDouble);
  // Some ops wrap a number that is too large, and others raise.
  if (const auto* number = value.as<Extent>(); number != nullptr && dtype == c10::kInt)
    sizes.restrict(sizes.product(*number), {INT32_MIN, INT32_MAX});
  return converted(cast(viewOf(value), value.twin.isTensor() ? value.dtype() : c10::kLong, dtype),
                   isInteger ? Number::I64 : Number::F32);
}

bool Importer::settle(const Tracked& value) {
  if (!value.settledBy) return false;
  for (const Axis& axis : *value.settledBy) sizes.fix(axis, "it depends on the size of the batch");
  return true;
}

Tracked Importer::trackOperand(const Operand& operand, const c10::TypePtr& formal,
                               const std::function<Tracked(size_t)>& entry) {
  if (operand.kind == Operand::Kind::Entry) {
    Tracked value = entry(static_cast<size_t>(operand.number));
    const auto isFixed = [&](const Axis& axis) { return sizes.resolve(axis).isFixed(); };
    const bool isKnown = value.settledBy && std::ranges::all_of(*value.settledBy, isFixed);
    return isKnown ? Tracked::known(std::move(value.twin)) : value;
  }
  if (operand.kind != Operand::Kind::List)
    return Tracked::known(valueOfOperand(operand, formal, c10::kCPU, {}));
  c10::impl::GenericList twins = askTorch([&] { return listFor(formal); });
  std::vector<Tracked> items;
  for (const Operand& item : operand.items) {
    twins.push_back(items.emplace_back(trackOperand(item, formal, entry)).twin);
    require(items.back().twin.type()->isSubtypeOf(*twins.elementType()),
            "a list has an item of another type");
  }
  auto settledBy = sizesThatSettle(items);
  return {twins, std::move(items), std::move(settledBy)};
}

void Importer::checkAgainstTwin(const Tracked& result) const {
  const auto* view = result.as<View>();
  if (view == nullptr) return;
  const auto isBatch = [&](const Axis& axis) { return sizes.resolve(axis).isBatch; };
  require(std::ranges::count_if(program[view->value].axes, isBatch) <= 1, kMixesRows);
  const auto own = c10::fmap(view->sizes, [&](const Extent& size) { return sizes.valueOf(size); });
  TORCH_INTERNAL_ASSERT(result.tensor().sizes() == c10::IntArrayRef(own), "torch gives the shape ",
                        result.tensor().sizes(), ", and the importer ", own);
}

std::vector<Tracked> Importer::call(const OpCall& given,
                                    const std::function<Tracked(size_t)>& entry) {
  const OpRow& row = *findOpRow(given.op);
  Call call{*this, askTorch([&] { return std::cref(operatorOf(given)); })};
  for (const c10::Argument& formal : call.op.schema().arguments())
    call.arguments.push_back(
        trackOperand(given.operands[call.arguments.size()], formal.type(), entry));
  const std::optional<Axes> settledBy = sizesThatSettle(call.arguments);
  const bool makesTwin = row.has(kMakesTwin) && !settledBy;
  askTorch([&] {
    torch::jit::Stack twins =
        c10::fmap(call.arguments, [](const Tracked& each) { return each.twin; });
    for (size_t i = 1; row.has(kTakesPositions) && i < twins.size(); ++i) {
      if (twins[i].isTensor() && !call[i].settledBy) twins[i] = at::zeros_like(call[i].tensor());
    }
    if (row.has(kTakesLengths)) twins[1] = at::zeros_like(call[1].tensor()).add(1);
    makesTwin ? call.op.schema().checkAndNormalizeInputs<c10::Type>(twins)
              : void(call.twins = invoke(call.op, std::move(twins), given.results));
  });
  if (settledBy && settledBy->empty()) return c10::fmap(call.twins, Tracked::known);

  const size_t mark = sizes.mark();
  const int64_t batch = batch_;
  try {
    std::vector<Tracked> results = row.import(call).values;
    require(results.size() <= given.results, "it has another number of results");
    results.resize(given.results);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!makesTwin) results[i].twin = call.twins[i];
      // torch computes halves in float32 too, and rounds each op's result.
      if (results[i].as<View>() != nullptr &&
          !row.has(kPrepares | kJoins | kPicks | kLooksUp | kDividesItems) &&
          c10::isReducedFloatingType(results[i].dtype()))
        results[i].what = rounded(*results[i].as<View>(), results[i].dtype());
      const auto* size = results[i].as<Extent>();
      if (size != nullptr || settledBy) results[i].settledBy = size != nullptr ? *size : *settledBy;
      checkAgainstTwin(results[i]);
    }
    return results;
  } catch (const Declined&) {
    sizes.takeBack(mark);
    batch_ = batch;
    // What cannot be computed for any sizes is known for these.
    if (!settle({.settledBy = settledBy})) throw;
    return c10::fmap(call.twins, Tracked::known);
  }
}

void Importer::addOutput(const Tracked& value) {
  const at::Tensor& twin = value.tensor();
  if (value.dtype() == c10::kDouble) throw computesIn(c10::kDouble);
  // A later view, and the rounding of a later product, depend on the strides.
  std::vector<int64_t> order(twin.dim());
  std::iota(order.begin(), order.end(), 0);
  // Even the stride of a size of 1 decides the order of what torch computes from it.
  const auto outwards = [&](int64_t i) { return std::pair(twin.stride(i), twin.size(i) > 1); };
  if (twin.numel() > 0) std::ranges::stable_sort(order, std::greater(), outwards);
  // With a size of 1 among its operands, torch may choose another order.
  if (!twin.is_contiguous()) sizes.forbidOne();
  const View view = permuted(
      converted(viewOf(value), twin.is_floating_point() ? Number::F32 : Number::I64), order);
  Output& output = program.outputs.emplace_back(view.value, value.dtype());
  output.dimensions.resize(order.size());
  for (int64_t i = 0; i < view.rank(); ++i)
    output.dimensions[order[i]] = {view.axisOf(i), static_cast<int>(view.sizes[i].size())};
}

Program Importer::finish() {
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (!sequences[i].isChecked) viewOf({{}, Sequence{i}});
  }
  Signature& signature = program.signature;
  sizes.finish(signature);
  const auto finish = [&](Axis& axis) { axis = sizes.finished(axis); };
  for (ExpectedTensor& tensor : signature.tensors) std::ranges::for_each(tensor.sizes, finish);
  for (ExpectedNumber& number : signature.numbers) finish(number.value);
  for (Jagged& jagged : signature.jaggeds) finish(jagged.rows);
  for (Value& value : program.values) {
    std::ranges::for_each(value.axes, finish);
    if (auto* slice = std::get_if<op::Slice>(&value.op)) finish(slice->start);
    if (auto* size = std::get_if<op::SizeOf>(&value.op)) finish(size->size);
    require(std::ranges::count_if(value.axes, &Axis::isBatch) <= 1, kMixesRows);
    const auto batch = std::ranges::find_if(value.axes, &Axis::isBatch);
    require(!value.is<op::Input>() || batch == value.axes.end() ||
                std::all_of(value.axes.begin(), batch, std::mem_fn(&Axis::isOne)),
            "the batch is not the first dimension of its input");
  }
  return std::move(program);
}

namespace {

Program importWith(const RowsPlan& plan, const std::vector<c10::IValue>& values,
                   ImportOptions options) {
  const TwinModes modes;
  Importer importer(options);
  std::vector<Tracked> sources;
  for (const Source& source : plan.sources)
    sources.push_back(importer.addSource(source, values.at(sources.size())));
  const auto import = [&](const OpCall& call, const std::function<Tracked(size_t)>& entry) {
    try {
      return importer.call(call, entry);
    } catch (const Raises&) {
      throw;
    } catch (const Declined& reason) {
      throw Declined(fmt::format("in {}, {}", call.op, reason.what()));
    }
  };
  for (const Tracked& output : plan.follow(std::move(sources), import)) importer.addOutput(output);
  return importer.finish();
}

}  // namespace

Program importPlan(const RowsPlan& plan, const std::vector<c10::IValue>& values) {
  ImportOptions options{.exact = plan.exact, .approximates = plan.approximates};
  try {
    return importWith(plan, values, options);
  } catch (const Raises&) {
    throw;
  } catch (const Declined&) {
    bool hasOneRow = false;
    for (size_t i = 0; i < values.size(); ++i) {
      hasOneRow |= !plan.sources[i].isWeight() && values[i].isTensor() &&
                   values[i].toTensor().dim() > 0 && values[i].toTensor().size(0) == 1;
    }
    if (!hasOneRow) throw;
    options.oneRow = true;
    return importWith(plan, values, options);
  }
}

}  // namespace recfuse::rows
