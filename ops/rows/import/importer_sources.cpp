// What a program takes in, and the signature that this gives it.
#include <ATen/ops/zeros.h>

#include "ops/rows/import/op_table.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {
namespace {

Number typeOfSource(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat: return Number::F32;
    case c10::kHalf: return Number::F16;
    case c10::kBFloat16: return Number::BF16;
    case c10::kLong: return Number::I64;
    case c10::kInt: return Number::I32;
    case c10::kDouble: return Number::F64;
    case c10::kBool:
    case c10::kByte: return Number::U8;
    default: throw Declined(fmt::format("it reads a tensor of dtype {}", c10::toString(dtype)));
  }
}

// With the tensor's own order in memory, which decides whether a view of it raises.
at::Tensor twinOf(const at::Tensor& tensor) {
  const c10::DimVector strides = compactStrides(tensor);
  int64_t reach = 1;
  for (int64_t i = 0; i < tensor.dim(); ++i)
    reach += std::max<int64_t>(tensor.sizes()[i] - 1, 0) * strides[i];
  return at::zeros({reach}, tensor.scalar_type()).as_strided(tensor.sizes(), strides);
}

}  // namespace

Tracked Importer::addTensor(const at::Tensor& tensor) {
  SourceState& state = sources_.back();
  const Whole whole{static_cast<int>(sources_.size()) - 1};
  state.expected = program.signature.tensors.size();
  ExpectedTensor& own = program.signature.tensors.emplace_back(
      ExpectedTensor{whole.source, tensor.scalar_type(), {}, layoutOf(tensor)});
  for (const int64_t size : tensor.sizes()) {
    own.sizes.push_back(state.isWeight ? Axis{size} : sizes.addVariable(size));
    // The layout says nothing of the stride of a size of 1.
    if (size == 1 && own.layout != 0) sizes.fix(own.sizes.back());
  }
  return {state.isWeight ? tensor : twinOf(tensor), whole};
}

Tracked Importer::addSource(const Source& source, const c10::IValue& value) {
  const int index = static_cast<int>(sources_.size());
  SourceState& state = sources_.emplace_back(source.kind, source.isWeight());
  if (source.kind == Source::Kind::Integers) return Tracked::known(source.integers);
  if (value.isInt()) {
    const Extent number{sizes.addVariable(value.toInt())};
    program.signature.numbers.push_back({index, number[0]});
    return {value, number, number};
  }
  if (isQuantizedLayer(value)) {
    program.signature.layers[index] = value;
    return {value, QuantizedLayer{index}};
  }
  const auto [tensor, quantizedBits] = tensorIn(value);
  require(tensor != nullptr && tensor->defined() && !tensor->is_nested() &&
              tensor->layout() == c10::kStrided && isPlanDtype(tensor->scalar_type()),
          "it reads what is no dense tensor of numbers");
  if (quantizedBits == 0) return addTensor(*tensor);
  state.isWeight = true;
  return {value, addTensor(*tensor).what};
}

ExpectedTensor& Importer::expected(const Whole& whole) {
  return program.signature.tensors[sources_[whole.source].expected];
}

std::optional<int> Importer::packable(const Tracked& value) const {
  const auto* whole = value.as<Whole>();
  if (whole == nullptr || !whole->copies.isOne()) return std::nullopt;
  const Source::Kind kind = sources_[whole->source].kind;
  const bool packs = (kind == Source::Kind::PackedWeight || kind == Source::Kind::ScoredWeight) &&
                     isKernelFloat(value.dtype());
  return packs ? std::optional(whole->source) : std::nullopt;
}

Axis Importer::asRows(Axis number) {
  const Axis rows = sizes.asSize(number);
  if (rows.isFixed()) return rows;
  require(!options_.oneBatch || batch_ == 0 || batch_ == sizes.valueOf(rows),
          "it has another number of rows");
  batch_ = sizes.valueOf(rows);
  batchAxis_ = rows;
  sizes.markBatch(rows);
  return rows;
}

// torch's attention takes a mask for each head as [batch * heads, queries, keys].
Extent Importer::rowsOf(const ExpectedTensor& tensor) {
  constexpr int64_t kMostHeads = 64;
  const int64_t count = sizes.valueOf(tensor.sizes[0]);
  const bool mayHaveHeads = tensor.sizes.size() == 3 && !tensor.sizes[0].isFixed() &&
                            !sizes.resolve(tensor.sizes[0]).isBatch;
  if (mayHaveHeads && options_.oneRow && count > 0 && count <= kMostHeads) {
    sizes.fix(tensor.sizes[0]);
    return {{count}};
  }
  const bool hasHeads = mayHaveHeads && tensor.layout == 0 && batch_ > 1 &&
                        sizes.valueOf(batchAxis_) == batch_ && sizes.resolve(batchAxis_).isBatch &&
                        count > batch_ && count % batch_ == 0 && count / batch_ <= kMostHeads;
  if (!hasHeads) return {asRows(tensor.sizes[0])};
  const Extent rows{batchAxis_, {count / batch_}};
  sizes.equate(tensor.sizes[0], sizes.product(rows));
  return rows;
}

View Importer::open(const Whole& whole) {
  require(std::ranges::count(expected(whole).sizes, Axis{0}) == 0, "a weight is empty");
  require(!expected(whole).isTable, "it reads a table whose rows lie apart");
  std::vector<Extent> own;
  for (const Axis& size : expected(whole).sizes)
    own.push_back(own.empty() ? rowsOf(expected(whole)) : Extent{sizes.asSize(size)});
  Axes axes = expected(whole).sizes;
  if (!own.empty() && own[0].size() > 1)
    axes.insert(axes.erase(axes.begin()), own[0].begin(), own[0].end());
  ValueId& value = sources_[whole.source].value;
  if (value == kNone || program[value].axes != axes)
    value = program.add({op::Input{whole.source}, {}, typeOfSource(expected(whole).dtype), axes});
  expected(whole).isRead = true;
  View view{value, std::move(own)};
  if (c10::isReducedFloatingType(expected(whole).dtype)) view = converted(view, Number::F32);
  return whole.copies.isOne() ? view : tiled(view, {{whole.copies}});
}

View Importer::lookUp(Table table, int64_t width, const View& ids) {
  std::vector<Extent> own = ids.sizes;
  own.push_back({{width}});
  return add(op::Lookup{table}, {converted(ids, Number::I64).value}, Number::F32, std::move(own));
}

View Importer::viewOf(const Tracked& value) {
  if (const auto* view = value.as<View>()) return *view;
  if (const auto* whole = value.as<Whole>()) return open(*whole);
  if (const auto* size = value.as<Extent>()) return valueOfSize(*size);
  if (const auto* sequence = value.as<Sequence>()) {
    const View ids = open(sequences[sequence->index].ids);
    Lookup& lookup = sequences[sequence->index];
    if (!lookup.rows) lookup.rows = lookUp(lookup.table, lookup.width, ids);
    lookup.isChecked = true;
    return *lookup.rows;
  }
  const auto* even = value.as<EvenOffsets>();
  if (even != nullptr && isOne(even->length) && even->total.size() == 1) {
    sizes.span(even->total[0]);
    return add(op::Positions{}, {}, Number::I64, {even->total});
  }
  require(value.twin.isTensor() && settle(value), "it reads what no step can compute");
  require(isKernelFloat(value.dtype()) || c10::isIntegralType(value.dtype(), true),
          "it reads a constant of another dtype than float32");
  return literal(value.tensor().to(isKernelFloat(value.dtype()) ? c10::kFloat : c10::kLong));
}

}  // namespace recfuse::rows
