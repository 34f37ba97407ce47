// What a program takes in, and the signature that this gives it.
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include "ops/lowering/op_table.h"

namespace recfuse::rows {
namespace {

constexpr int64_t kShortestHistory = 8;

Storage storageOfSource(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat: return Storage::F32;
    case c10::kLong: return Storage::I64;
    case c10::kInt: return Storage::I32;
    case c10::kDouble: return Storage::F64;
    case c10::kBool:
    case c10::kByte: return Storage::U8;
    default: throw Declined(fmt::format("it reads a tensor of dtype {}", c10::toString(dtype)));
  }
}

// With the tensor's own order in memory, which decides whether a view of it raises.
at::Tensor twinOf(const at::Tensor& tensor) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  if (!sizes.empty()) sizes[0] = std::min(sizes[0], kTwinBatch);
  int64_t reach = 1;
  for (size_t i = 0; i < sizes.size(); ++i)
    reach += std::max<int64_t>(sizes[i] - 1, 0) * tensor.strides()[i];
  return at::zeros({reach}, tensor.scalar_type()).as_strided(sizes, tensor.strides());
}

}  // namespace

Tracked Lowering::addTensor(const at::Tensor& tensor) {
  SourceState& state = sources_.back();
  const Whole whole{static_cast<int>(sources_.size()) - 1};
  state.expected = draft.program.tensors.size();
  ExpectedTensor& own = draft.program.tensors.emplace_back(
      ExpectedTensor{whole.source, tensor.scalar_type(), {}, layoutOf(tensor)});
  own.sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  if (tensor.dim() > 0) state.firstSize = tensor.size(0);
  if (tensor.dim() > 0 && !state.isWeight) own.sizes[0] = ExpectedTensor::kAny;
  return {state.isWeight ? tensor : twinOf(tensor), whole};
}

Tracked Lowering::addSource(const Source& source, const c10::IValue& value) {
  const int index = static_cast<int>(sources_.size());
  SourceState& state = sources_.emplace_back(source.kind, source.isWeight());
  if (source.kind == Source::Kind::Integers) return {source.integers};
  if (value.isInt()) {
    state.firstSize = value.toInt();
    state.expected = draft.program.numbers.size();
    draft.program.numbers.push_back({index});
    if (source.kind != Source::Kind::Steps) return {value, Count{index}};
    // On one step, torch allows views that it refuses on more.
    const Extent steps{.axis = draft.addAxis(value.toInt(), value.toInt() == 1)};
    draft.program.numbers.back().size = steps;
    return {value, steps};
  }
  if (const at::Tensor* rows = packedRowsOf(value).rows) {
    state.isWeight = true;
    return {value, addTensor(*rows).what};
  }
  const bool isDense =
      value.isTensor() && value.toTensor().defined() && !value.toTensor().is_nested() &&
      value.toTensor().layout() == c10::kStrided && isPlanDtype(value.toTensor().scalar_type());
  require(isDense, "it reads what is no dense tensor of numbers");
  return addTensor(value.toTensor());
}

ExpectedTensor& Lowering::expected(const Whole& whole) {
  return draft.program.tensors[sources_[whole.source].expected];
}

std::optional<int> Lowering::packable(const Tracked& value) const {
  const auto* whole = value.as<Whole>();
  const bool packs = whole != nullptr && !whole->tiled &&
                     sources_[whole->source].kind == Source::Kind::PackedWeight &&
                     value.dtype() == c10::kFloat;
  return packs ? std::optional(whole->source) : std::nullopt;
}

void Lowering::agreeOnBatch(int64_t size) {
  require(size > 1, "the batch is empty");
  require(batch_ == 0 || batch_ == size, "it has another number of rows");
  batch_ = size;
}

Extent Lowering::firstSize(const Whole& whole, int64_t extra) {
  const int64_t size = sources_[whole.source].firstSize - extra;
  if (isWeight(whole)) return {size};
  // One row is no batch: it broadcasts, and a squeeze drops it.
  if (size != 1) agreeOnBatch(size);
  int64_t& first = expected(whole).sizes[0];
  const int64_t wanted = size == 1   ? size + extra
                         : extra > 0 ? ExpectedTensor::kBatchAndOne
                                     : ExpectedTensor::kBatch;
  require(first == ExpectedTensor::kAny || first == wanted, "it has another number of rows");
  require(!whole.tiled || size == 1, "it repeats several rows");
  first = wanted;
  return {.batch = size > 1 || whole.tiled};
}

Tracked Lowering::asSize(const Count& count) {
  const int64_t value = sources_[count.source].firstSize;
  std::optional<Extent>& size = draft.program.numbers[sources_[count.source].expected].size;
  if (!size && value > 1 && (batch_ == 0 || batch_ == value)) {
    agreeOnBatch(value);
    size = Extent{.batch = true};
  }
  if (!size) size = Extent{value};
  return size->batch ? Tracked{kTwinBatch, *size} : Tracked{value};
}

int Lowering::fixedAxis(int64_t size, int source) {
  const auto [found, added] = fixedAxes_.try_emplace({size, source});
  if (added) found->second = draft.addAxis(size, true);
  return draft.current({.axis = found->second}).axis;
}

Rows Lowering::open(const Whole& whole) {
  std::vector<Extent> sizes;
  for (const int64_t size : expected(whole).sizes)
    sizes.push_back(sizes.empty() ? firstSize(whole) : Extent{size});
  require(!expected(whole).isTable, "it reads a table whose rows lie apart");
  int& id = sources_[whole.source].registerId;
  if (id < 0) {
    const Extent all = productOf(sizes);
    id = draft.addRegister({Register::Home::Source,
                            storageOfSource(expected(whole).dtype),
                            {all.batch && !whole.tiled},
                            all.fixed,
                            whole.source});
  }
  expected(whole).isRead = true;
  if (whole.tiled && isWeight(whole)) sizes[0].batch = true;
  return draft.rowsOf(id, sizes);
}

Rows Lowering::lookUp(Table table, int64_t width, Rows ids) {
  const Places places = draft.unite(converted(draft, ids, Storage::I64).flat());
  DraftStep step{{.action = Action::Lookup,
                  .domain = draft.domainOf(places),
                  .groups = std::ssize(places),
                  .width = width,
                  .table = table}};
  draft.read(step, places, 1);
  ids.sizes.push_back({width});
  return draft.rowsOf(draft.add(std::move(step), Storage::F32), ids.sizes);
}

Rows Lowering::rowsOf(const Tracked& value) {
  if (const auto* rows = value.as<Rows>())
    return {c10::fmap(rows->sizes, [&](const Extent& size) { return draft.current(size); }),
            rows->places};
  if (const auto* whole = value.as<Whole>()) return open(*whole);
  if (const auto* size = value.as<Extent>()) return valueOfSize(draft, *size);
  if (const auto* count = value.as<Count>())
    return draft.rowsOf(
        draft.addRegister({Register::Home::Number, Storage::I64, {}, 1, count->source}), {});
  if (const auto* sequence = value.as<Sequence>()) {
    Lookup& lookup = sequences[sequence->index];
    if (!lookup.rows) lookup.rows = lookUp(lookup.table, lookup.width, open(lookup.ids));
    lookup.isChecked = true;
    return *lookup.rows;
  }
  require(value.as<Known>() != nullptr && value.twin.isTensor(),
          "it reads what no step can compute");
  require(value.dtype() == c10::kFloat || c10::isIntegralType(value.dtype(), true),
          "it reads a constant of another dtype than float32");
  return draft.literal(
      value.twin.toTensor().to(value.dtype() == c10::kFloat ? c10::kFloat : c10::kLong));
}

Rows Lowering::withSteps(const Tracked& value) {
  Rows rows = rowsOf(value);
  const Register& own = draft.registers[registerOf(*rows.places.const_data_ptr<Place>())];
  if (own.home != Register::Home::Source || sources_[own.index].isWeight ||
      rows.domain().hasSteps())
    return rows;
  const auto size =
      std::ranges::find_if(rows.sizes, [](const Extent& each) { return each.fixed > 1; });
  if (size == rows.sizes.end() || !size->isFixed() || size->fixed < kShortestHistory) return rows;
  if (std::ranges::count(longSizes, size->fixed) == 0) longSizes.push_back(size->fixed);
  if (std::ranges::count(options.historySizes, size->fixed) == 0) return rows;
  return asSteps(draft, rows, size - rows.sizes.begin(),
                 fixedAxis(size->fixed, static_cast<int>(own.index)));
}

Rows Lowering::number(double value) { return draft.literal(at::scalar_tensor(value, c10::kFloat)); }

}  // namespace recfuse::rows
