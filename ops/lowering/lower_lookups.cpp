// Lookups, bags, and the ops that pad or pool a jagged tensor.
#include <ATen/native/quantized/cpu/fbgemm_utils.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/custom_class.h>

#include "ops/lowering/op_table.h"
#include "ops/offsets/scan_plan.h"

namespace recfuse::rows {
namespace {

struct TableOfCall {
  Table table;
  int64_t width;
  c10::ScalarType dtype;
};

TableOfCall tableOf(const Call& call, const Tracked& value) {
  const auto* whole = value.as<Whole>();
  require(whole != nullptr && !whole->tiled, "its table is computed for each request");
  ExpectedTensor& expected = call.lowering.expected(*whole);
  require(expected.sizes.size() == 2 && expected.sizes[1] > 0, "its table is no matrix");
  // Rows that lie apart are read where they are, unless a step has taken them for dense.
  if (expected.layout != 0 && !expected.isTable) {
    require(!expected.isRead && value.twin.toTensor().stride(1) == 1,
            "the rows of its table are not dense");
    expected.isTable = true;
  }
  expected.isRead = true;
  const int64_t columns = expected.sizes[1];
  if (const int64_t bits = packedRowsOf(value.twin).bits; bits > 0) {
    call.lowering.rounds();
    for (const Tracked& argument : call.arguments) {
      require(!argument.twin.isTensor() ||
                  (argument.twin.toTensor().is_contiguous() && argument.twin.toTensor().dim() > 0 &&
                   argument.twin.toTensor().dim() < 3),
              "its ids are no contiguous vector or matrix");
    }
    const bool named = (call.op.schema().name().ends_with("_byte") ? 8 : 4) == bits;
    require(named && columns > bits && !call.constant("pruned_weights").toBool() &&
                call.given("compressed_indices_mapping") == nullptr,
            "its table is pruned");
    return {{whole->source, bits == 8 ? TableType::Byte : TableType::Nibble},
            (columns - bits) * 8 / bits,
            c10::kFloat};
  }
  require(isKernelFloat(value.dtype()), "its table is not float32, float16 or bfloat16");
  const TableType type = value.dtype() == c10::kFloat  ? TableType::F32
                         : value.dtype() == c10::kHalf ? TableType::F16
                                                       : TableType::BF16;
  return {{whole->source, type}, columns, value.dtype()};
}

Tracked withTwin(const Call& call, Rows rows, c10::ScalarType dtype) {
  const auto sizes =
      c10::fmap(rows.sizes, [&](const Extent& size) { return twinSize(call.draft, size); });
  return {at::zeros(sizes, dtype), std::move(rows)};
}

// A 1-D tensor of the request, which kernels read by themselves.
Whole vectorOf(const Call& call, const Whole* whole, bool ofIntegers = true) {
  require(whole != nullptr && !call.lowering.isWeight(*whole),
          "its ids or lengths are computed in the same rows");
  ExpectedTensor& expected = call.lowering.expected(*whole);
  require(expected.sizes.size() == 1 &&
              (ofIntegers ? isIndexType(expected.dtype) : expected.dtype == c10::kFloat),
          "its ids or lengths are no vector of int32 or int64");
  expected.isRead = true;
  return *whole;
}

// The step that goes through a jagged tensor, and the rows that it has.
struct JaggedStep {
  DraftStep step;
  Extent rows;
  c10::ScalarType dtype;
};

JaggedStep divide(const Call& call, const TableOfCall& table, const Whole& items,
                  const Tracked& given, Jagged::Bounds kind) {
  const auto* scan = given.as<Scan>();
  if (scan != nullptr) {
    require(kind == (scan->complete ? Jagged::Bounds::Offsets : Jagged::Bounds::Starts),
            "its offsets are of another kind");
    kind = Jagged::Bounds::Lengths;
  }
  const Whole bounds = vectorOf(call, scan != nullptr ? &scan->lengths : given.as<Whole>());
  require(bounds.tiled == items.tiled && (!bounds.tiled || kind == Jagged::Bounds::Lengths),
          "only one of its ids and its lengths is repeated");
  const Extent rows = call.lowering.firstSize(bounds, kind == Jagged::Bounds::Offsets ? 1 : 0);
  const Jagged jagged{items.source, bounds.source, kind, rows.batch && !bounds.tiled};
  std::vector<Jagged>& all = call.draft.program.jaggeds;
  const auto index = static_cast<int>(std::ranges::find(all, jagged) - all.begin());
  if (index == std::ssize(all)) all.push_back(jagged);
  return {{{.domain = {jagged.batch}, .width = table.width, .table = table.table, .jagged = index}},
          rows,
          table.dtype};
}

// For rows that were looked up, or that come from outside.
JaggedStep divideRows(const Call& call, const Tracked& values, const Tracked& bounds,
                      Jagged::Bounds kind) {
  const auto* sequence = values.as<Sequence>();
  if (sequence == nullptr) {
    require(values.as<Whole>() != nullptr, "its jagged rows are computed in the same rows");
    return divide(call, tableOf(call, values), *values.as<Whole>(), bounds, kind);
  }
  Lowering::Lookup& lookup = call.lowering.sequences[sequence->index];
  lookup.isChecked = true;
  return divide(call, {lookup.table, lookup.width, values.dtype()}, vectorOf(call, &lookup.ids),
                bounds, kind);
}

Tracked addPool(const Call& call, JaggedStep pool) {
  require(pool.dtype == c10::kFloat, "it pools another dtype than float32");
  pool.step.action = Action::Pool;
  const std::vector<Extent> sizes{pool.rows, {pool.step.width}};
  return withTwin(call,
                  call.draft.rowsOf(call.draft.add(std::move(pool.step), Storage::F32), sizes),
                  c10::kFloat);
}

Results lowerPadding(Call& call) {
  const bool takesLists = call[1].twin.isList();
  require(!takesLists || (call.items(1).size() == 1 && call.items(2).size() == 1),
          "it has several jagged dimensions");
  Extent steps = call.draft.current(extentOf(takesLists ? call.items(2)[0] : call[2]));
  if (steps.isFixed()) steps = {.axis = call.lowering.fixedAxis(steps.fixed)};
  require(steps == Extent{.axis = steps.axis}, "its padded size depends on the batch");
  JaggedStep pad =
      divideRows(call, call[0], takesLists ? call.items(1)[0] : call[1], Jagged::Bounds::Offsets);
  pad.step.action = Action::Pad;
  pad.step.domain.axis = steps.axis;
  const double padding = call.constant("padding_value").toOptional<double>().value_or(0);
  pad.step.filler = at::scalar_tensor(padding, pad.dtype).item<float>();
  const std::vector<Extent> sizes{pad.rows, steps, {pad.step.width}};
  return withTwin(call, call.draft.rowsOf(call.draft.add(std::move(pad.step), Storage::F32), sizes),
                  pad.dtype);
}

Results lowerSegmentReduce(Call& call) {
  const std::string kind = call.constant("reduce").toStringRef();
  const Tracked* lengths = call.given("lengths");
  const Tracked* offsets = call.given("offsets");
  require((kind == "sum" || kind == "mean" || kind == "max") && call.given("initial") == nullptr &&
              call.constant("axis").toInt() == 0 && (lengths != nullptr) != (offsets != nullptr) &&
              call.given("indices") == nullptr,
          "it is no plain sum, mean or maximum");
  JaggedStep pool =
      divideRows(call, call[0], lengths != nullptr ? *lengths : *offsets,
                 lengths != nullptr ? Jagged::Bounds::Lengths : Jagged::Bounds::Offsets);
  pool.step.operation = kind == "max" ? Operation::Max : Operation::AddInOrder;
  pool.step.mean = kind == "mean";
  pool.step.filler = kind == "sum" ? 0 : kind == "max" ? -INFINITY : NAN;
  return addPool(call, std::move(pool));
}

enum class BagMode : uint8_t { Sum, Mean, Max };

// The length of each bag, if the offsets give all the same.
std::optional<int64_t> evenLength(const Tracked& offsets, const Extent& ids) {
  if (const auto* even = offsets.as<EvenOffsets>())
    return even->total == productOf({&ids, 1}) ? std::optional(even->length) : std::nullopt;
  const at::Tensor& known = offsets.twin.toTensor();
  if (!ids.isFixed() || known.dim() != 1 || known.numel() == 0 || ids.fixed % known.numel() != 0)
    return std::nullopt;
  const int64_t length = ids.fixed / known.numel();
  for (int64_t i = 0; i < known.numel(); ++i) {
    if (known[i].item<int64_t>() != i * length) return std::nullopt;
  }
  return length;
}

// Bags of one length are a lookup and a reduction.
Tracked poolEvenBags(const Call& call, const TableOfCall& table, BagMode mode, int64_t paddingId) {
  Lowering& lowering = call.lowering;
  Rows ids = converted(call.draft, call.rows(1), Storage::I64);
  if (const Tracked* offsets = call.given("offsets")) {
    const auto length = ids.rank() == 1 ? evenLength(*offsets, ids.sizes[0]) : std::nullopt;
    require(length.has_value(), "its offsets do not fit its ids");
    ids = reshaped(call.draft, ids, {{}, {*length}}, 0);
  }
  require(ids.rank() == 2 && ids.sizes[1].isFixed() && table.dtype == c10::kFloat &&
              !call.constant("include_last_offset").toBool(),
          "it pools no matrix of ids in float32");
  Rows rows = lowering.lookUp(table.table, table.width, ids);
  if (const Tracked* weights = call.given("per_sample_weights")) {
    lowering.rounds();
    require(weights->twin.toTensor().sizes() == call[1].twin.toTensor().sizes(),
            "its weights do not fit its ids");
    rows = call.map(
        Operation::Mul, rows,
        unsqueezed(reshaped(call.draft, lowering.operand(*weights, c10::kFloat), ids.sizes), 2));
  }
  Rows count = lowering.number(static_cast<double>(ids.sizes[1].fixed));
  if (paddingId >= 0) {
    const Rows isReal =
        call.map(Operation::Unequal, ids, lowering.operand({paddingId}, c10::kLong));
    const Rows mask = unsqueezed(converted(call.draft, isReal, Storage::F32), 2);
    count = reduced(call.draft, Operation::Add, mask, {1});
    // With padding, the first row is no start for a maximum that a NaN would keep.
    if (mode == BagMode::Max) throw Declined("it takes the maximum of padded bags");
    rows = call.map(Operation::Where, mask, rows, 0.0);
    count = call.map(Operation::Max, count, 1.0);
  }
  rows = reduced(call.draft, mode == BagMode::Max ? Operation::FirstMax : Operation::AddInOrder,
                 rows, {1});
  return withTwin(call,
                  squeezed(mode == BagMode::Mean ? call.map(Operation::Div, rows, count) : rows, 1),
                  c10::kFloat);
}

Results lowerBags(Call& call) {
  const TableOfCall table = tableOf(call, call[0]);
  // torch.ao's bags sum, whatever they are told.
  const int64_t number = call[0].twin.isTensor() ? call.constant("mode").toInt() : 0;
  require(number >= 0 && number <= static_cast<int64_t>(BagMode::Max), "its mode is unknown");
  const auto mode = static_cast<BagMode>(number);
  int64_t paddingId = -1;
  if (call.given("padding_idx") != nullptr) {
    const int64_t rows = call.lowering.expected(*call[0].as<Whole>()).sizes[0];
    paddingId = call.constant("padding_idx").toInt();
    require(paddingId >= -rows && paddingId < rows,
            "its padding_idx is not known to be in its table");
    paddingId += paddingId < 0 ? rows : 0;
  }
  const Tracked* weights = call.given("per_sample_weights");
  const Tracked* offsets = call.given("offsets");
  require(isIndexType(call[1].dtype()) && (offsets == nullptr || isIndexType(offsets->dtype())),
          "its ids are no integers");
  require(weights == nullptr || (mode == BagMode::Sum && weights->dtype() == c10::kFloat),
          "its weights are no float32, or come with no sum");
  if (offsets == nullptr || offsets->isKnown() || offsets->as<EvenOffsets>() != nullptr)
    return poolEvenBags(call, table, mode, paddingId);

  const Whole ids = vectorOf(call, call[1].as<Whole>());
  JaggedStep pool = divide(call, table, ids, *offsets,
                           call.constant("include_last_offset").toBool() ? Jagged::Bounds::Offsets
                                                                         : Jagged::Bounds::Starts);
  pool.step.operation = mode == BagMode::Max ? Operation::FirstMax : Operation::AddInOrder;
  pool.step.mean = mode == BagMode::Mean;
  pool.step.paddingId = paddingId;
  if (weights != nullptr) {
    call.lowering.rounds();
    const Whole own = vectorOf(call, weights->as<Whole>(), false);
    require(own.tiled == ids.tiled, "only one of its ids and its weights is repeated");
    pool.step.itemWeights = own.source;
  }
  return addPool(call, std::move(pool));
}

Results lowerScan(Call& call) {
  const auto plan = decodePlan<OffsetsPlan>(call.constant("plan").toStringRef());
  const ScanSpec& scan = plan.scans[0];
  require(plan.scans.size() == 1 && scan.kind != ScanKind::Inclusive && isIndexType(call.dtype()) &&
              isIndexType(scan.castBefore.value_or(c10::kLong)),
          "it makes no offsets");
  return Tracked{
      {}, Scan{vectorOf(call, call.items(1)[0].as<Whole>()), scan.kind == ScanKind::Complete}};
}

OpLowering readsTable(std::function<Results(Call&)> lower) {
  return {OpLowering::Role::Computes, std::move(lower), /*makesTwin=*/true};
}

const OpLowerings kLookupLowerings{
    {{"embedding", "quantized::embedding_byte", "quantized::embedding_4bit"},
     readsTable([](Call& call) { return lookUpIn(call, call[0], call[1]); })},
    {{"embedding_bag", "quantized::embedding_bag_byte", "quantized::embedding_bag_4bit"},
     readsTable(lowerBags)},
    {{"fbgemm::jagged_to_padded_dense", "fbgemm::jagged_2d_to_dense"}, readsTable(lowerPadding)},
    {{"segment_reduce"}, readsTable(lowerSegmentReduce)},
    {{"recfuse::offsets"}, {OpLowering::Role::Prepares, lowerScan}},
};

}  // namespace

Tracked lookUpIn(const Call& call, const Tracked& given, const Tracked& ids) {
  const TableOfCall table = tableOf(call, given);
  require(isIndexType(ids.dtype()), "its ids are no integers");
  const auto* whole = ids.as<Whole>();
  if (whole == nullptr || ids.twin.toTensor().dim() != 1) {
    const Rows rows = call.lowering.lookUp(table.table, table.width, call.lowering.withSteps(ids));
    return withTwin(call, rows, table.dtype);
  }
  call.lowering.sequences.push_back({table.table, table.width, *whole});
  return {at::zeros({ids.twin.toTensor().size(0), table.width}, table.dtype),
          Sequence{call.lowering.sequences.size() - 1}};
}

PackedRows packedRowsOf(const c10::IValue& value) {
  if (!value.isObject() || value.toObjectRef().slots().size() != 1) return {};
  const c10::IValue& capsule = value.toObjectRef().getSlot(0);
  const auto* table = capsule.isCapsule()
                          ? dynamic_cast<PackedEmbeddingBagWeight*>(capsule.toCapsule().get())
                          : nullptr;
  return table != nullptr ? PackedRows{&table->packed_w, table->bit_rate_} : PackedRows{};
}

}  // namespace recfuse::rows
