// Lookups, bags, and the ops that pad or pool a jagged tensor.
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include "ops/offsets/scan_plan.h"
#include "ops/quantized/quantized_plan.h"
#include "ops/rows/import/layers.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {
namespace {

struct TableOfCall {
  Table table;
  int64_t width;
  c10::ScalarType dtype;
};

TableOfCall quantizedTableOf(const Call& call, int source, int64_t columns, int64_t bits) {
  call.to.rounds();
  for (const Tracked& argument : call.arguments) {
    require(
        !argument.twin.isTensor() || (argument.tensor().is_contiguous() &&
                                      argument.tensor().dim() > 0 && argument.tensor().dim() < 3),
        "its ids are no contiguous vector or matrix");
  }
  const bool named = (call.op.schema().name().ends_with("_byte") ? 8 : 4) == bits;
  require(named && columns > bits && call.setting("pruned_weights") == 0 &&
              call.given("compressed_indices_mapping") == nullptr,
          "its table is pruned");
  return {
      {source, bits == 8 ? Number::Int8 : Number::Int4}, (columns - bits) * 8 / bits, c10::kFloat};
}

TableOfCall fbgemmTableOf(const Call& call, int source) {
  call.to.rounds();
  const int64_t width = call.constant("width").toInt();
  const int64_t rowType = call.constant("row_type").toInt();
  require(holdsRows(call[0].tensor(), width, rowType) && call[1].tensor().dim() == 1,
          "its table has other rows, or its ids are no vector");
  return {{source, kFbgemmRowTypes[rowType], width}, width, c10::kFloat};
}

TableOfCall tableOf(const Call& call, const Tracked& value) {
  const auto* whole = value.as<Whole>();
  require(whole != nullptr && whole->copies.isOne(), "its table is computed for each request");
  ExpectedTensor& expected = call.to.expected(*whole);
  require(expected.sizes.size() == 2, "its table is no matrix");
  const int64_t columns = call.to.sizes.fix(call.to.sizes.asSize(expected.sizes[1]));
  require(columns > 0, "a tensor is empty");
  // Rows that lie apart are read where they are, unless an op has taken them for dense.
  if (expected.layout != 0 && !expected.isTable) {
    require(!expected.isRead && value.tensor().stride(1) == 1,
            "the rows of its table are not dense");
    expected.isTable = true;
  }
  expected.isRead = true;
  if (const int64_t bits = tensorIn(value.twin).quantizedBits; bits > 0)
    return quantizedTableOf(call, whole->source, columns, bits);
  if (call.given("row_type") != nullptr) return fbgemmTableOf(call, whole->source);
  require(isKernelFloat(value.dtype()), "its table is not float32, float16 or bfloat16");
  return {{whole->source, numberOf(value.dtype())}, columns, value.dtype()};
}

// A 1-D tensor of the request, which kernels read by themselves.
Whole vectorOf(const Call& call, const Whole* whole, bool ofIntegers = true) {
  require(whole != nullptr && !call.to.isWeight(whole->source),
          "its ids or lengths are computed in the same rows");
  ExpectedTensor& expected = call.to.expected(*whole);
  require(expected.sizes.size() == 1 &&
              (ofIntegers ? isIndexType(expected.dtype) : expected.dtype == c10::kFloat),
          "its ids or lengths are no vector of int32 or int64");
  expected.isRead = true;
  return *whole;
}

// The rows of a table for some items, divided among the rows of the batch.
struct JaggedRows {
  TableOfCall table;
  int jagged;
  Axis rows;
  Axis copies;

  // `sizes` are those between the rows and the columns.
  Tracked make(const Call& call, Op op, std::vector<Extent> sizes) const {
    sizes.insert(sizes.begin(), {rows});
    sizes.push_back({{table.width}});
    std::vector<Extent> counts(sizes.size(), {Axis{}});
    counts[0] = {copies};
    return withTwin(call, call.to.tiled(call.to.add(std::move(op), {}, Number::F32, sizes), counts),
                    table.dtype);
  }
};

JaggedRows divide(const Call& call, const TableOfCall& table, const Whole& items,
                  const Tracked& given, Bounds kind) {
  Sizes& sizes = call.to.sizes;
  const auto* scan = given.as<Scan>();
  if (scan != nullptr) {
    require(kind == (scan->complete ? Bounds::Offsets : Bounds::Starts),
            "its offsets are of another kind");
    kind = Bounds::Lengths;
  }
  const Whole bounds = vectorOf(call, scan != nullptr ? &scan->lengths : given.as<Whole>());
  require(sizes.valueOf(bounds.copies) == sizes.valueOf(items.copies) &&
              (bounds.copies.isOne() || kind == Bounds::Lengths),
          "only one of its ids and its lengths is repeated");
  sizes.equate(bounds.copies, items.copies);
  // Below 2^31 items, no cast of their offsets changes them.
  sizes.restrict(sizes.product({call.to.expected(items).sizes[0], items.copies}),
                 {.most = INT32_MAX});
  const Axis count = call.to.expected(bounds).sizes[0];
  const Axis rows =
      call.to.asRows(kind == Bounds::Offsets ? sizes.sum({{1, count}, {1, {-1}}}) : count);
  const Jagged jagged{items.source, bounds.source, kind, Axis{rows.width, rows.variable}};
  std::vector<Jagged>& all = call.to.program.signature.jaggeds;
  const auto index = static_cast<int>(std::ranges::find(all, jagged) - all.begin());
  if (index == std::ssize(all)) all.push_back(jagged);
  return {table, index, rows, bounds.copies};
}

// For rows that were looked up, or that come from outside.
JaggedRows divideRows(const Call& call, const Tracked& values, const Tracked& bounds, Bounds kind) {
  const auto* sequence = values.as<Sequence>();
  if (sequence == nullptr) {
    require(values.as<Whole>() != nullptr, "its jagged rows are computed in the same rows");
    return divide(call, tableOf(call, values), *values.as<Whole>(), bounds, kind);
  }
  Importer::Lookup& lookup = call.to.sequences[sequence->index];
  lookup.isChecked = true;
  return divide(call, {lookup.table, lookup.width, values.dtype()}, vectorOf(call, &lookup.ids),
                bounds, kind);
}

Tracked addPool(const Call& call, const JaggedRows& rows, op::Pool pool) {
  require(rows.table.dtype == c10::kFloat, "it pools another dtype than float32");
  const Table& table = rows.table.table;
  require(table.fbgemmWidth > 0
              ? pool.keepsNan
              : !isQuantized(table.type) || (pool.pooling == Pooling::Sum && pool.paddingId < 0),
          "it does more than sum quantized rows");
  pool.table = rows.table.table;
  pool.jagged = rows.jagged;
  return rows.make(call, pool, {});
}

Results importPadding(Call& call) {
  const bool takesLists = call[1].twin.isList();
  require(!takesLists || (call.items(1).size() == 1 && call.items(2).size() == 1),
          "it has several jagged dimensions");
  const Axis length = call.to.sizes.asSize(
      call.to.sizes.product(call.size(takesLists ? call.items(2)[0] : call[2])));
  require(call.to.sizes.valueOf(length) >= 0, "its padded size is negative");
  call.to.sizes.span(length);
  const JaggedRows rows =
      divideRows(call, call[0], takesLists ? call.items(1)[0] : call[1], Bounds::Offsets);
  const auto filler = at::scalar_tensor(call.setting("padding_value"), c10::kDouble)
                          .to(rows.table.dtype)
                          .item<float>();
  Signature& signature = call.to.program.signature;
  if (const int items = signature.jaggeds[rows.jagged].items; items != rows.table.table.source)
    signature.padded.push_back({items, rows.table.table.source});
  return rows.make(call, op::Pad{rows.table.table, rows.jagged, filler}, {{length}});
}

Results importSegmentReduce(Call& call) {
  const std::string kind = call.constant("reduce").toStringRef();
  const Tracked* lengths = call.given("lengths");
  const Tracked* offsets = call.given("offsets");
  require((kind == "sum" || kind == "mean" || kind == "max") && call.given("initial") == nullptr &&
              call.setting("axis") == 0 && (lengths != nullptr) != (offsets != nullptr) &&
              call.given("indices") == nullptr,
          "it is no plain sum, mean or maximum");
  if (const Tracked& bounds = lengths != nullptr ? *lengths : *offsets; bounds.isKnown()) {
    require(kind != "max", "it takes the maximum of fixed windows");
    return withTwin(call,
                    sumsOverWindows(call, bounds.tensor(), lengths != nullptr, kind == "mean"),
                    c10::kFloat);
  }
  const JaggedRows rows = divideRows(call, call[0], lengths != nullptr ? *lengths : *offsets,
                                     lengths != nullptr ? Bounds::Lengths : Bounds::Offsets);
  // To check its lengths, torch takes their minimum.
  if (lengths != nullptr && call.setting("unsafe") == 0)
    call.to.sizes.forbidZero({rows.rows, rows.copies});
  return addPool(call, rows,
                 {.pooling = kind == "sum"   ? Pooling::Sum
                             : kind == "max" ? Pooling::Max
                                             : Pooling::Mean,
                  .ifEmpty = kind == "sum"   ? 0
                             : kind == "max" ? -INFINITY
                                             : NAN,
                  .keepsNan = true});
}

// The length of each bag, if the offsets give all the same.
Extent evenLength(const Call& call, const Tracked& offsets, const Extent& ids) {
  constexpr const char* kOtherwise = "its offsets do not fit its ids";
  Sizes& sizes = call.to.sizes;
  if (const auto* even = offsets.as<EvenOffsets>()) {
    require(sizes.valueOf(even->total) == sizes.valueOf(ids), kOtherwise);
    sizes.equate(even->total, ids);
    return even->length;
  }
  const at::Tensor& known = offsets.tensor();
  const int64_t count = sizes.valueOf(ids);
  require(call.to.settle(offsets) && known.dim() == 1 && known.numel() > 0 && count > 0 &&
              count % known.numel() == 0,
          kOtherwise);
  for (const Axis& axis : ids) sizes.fix(axis, kOtherwise);
  const int64_t length = count / known.numel();
  for (int64_t i = 0; i < known.numel(); ++i)
    require(known[i].item<int64_t>() == i * length, kOtherwise);
  return {{length}};
}

// Bags of one length are a lookup and a reduction.
Tracked poolEvenBags(const Call& call, const TableOfCall& table, Pooling pooling,
                     int64_t paddingId) {
  Importer& to = call.to;
  View ids = to.converted(call.view(1), Number::I64);
  if (const Tracked* offsets = call.given("offsets")) {
    require(ids.rank() == 1, "its offsets do not fit its ids");
    ids = to.reshaped(ids, {{{-1}}, evenLength(call, *offsets, ids.sizes[0])});
  }
  require(ids.rank() == 2 && table.dtype == c10::kFloat && call.setting("include_last_offset") == 0,
          "it pools no matrix of ids in float32");
  ids = to.merged(ids, 1);
  View rows = to.lookUp(table.table, table.width, ids);
  if (const Tracked* weights = call.given("per_sample_weights")) {
    to.rounds();
    require(weights->tensor().sizes() == call[1].tensor().sizes(),
            "its weights do not fit its ids");
    rows = call.map(Operation::Mul, rows,
                    to.unsqueezed(to.reshaped(to.operand(*weights, c10::kFloat), ids.sizes), 2));
  }
  View count = to.converted(to.valueOfSize(ids.sizes[1]), Number::F32);
  if (paddingId >= 0) {
    // With padding, the first row is no start for a maximum that a NaN would keep.
    require(pooling != Pooling::Max, "it takes the maximum of padded bags");
    const View isReal =
        call.map(Operation::Unequal, ids, to.operand(Tracked::known(paddingId), c10::kLong));
    const View mask = to.unsqueezed(to.converted(isReal, Number::F32), 2);
    rows = call.map(Operation::Where, mask, rows, 0.0);
    count = call.map(Operation::Max, to.reduced(Operation::Add, mask, {1}), 1.0);
  }
  rows =
      to.reduced(pooling == Pooling::Max ? Operation::FirstMax : Operation::AddInOrder, rows, {1});
  if (pooling == Pooling::Mean) rows = call.map(Operation::Div, rows, count);
  return withTwin(call, to.squeezed(rows, 1), c10::kFloat);
}

Results importBags(Call& call) {
  const TableOfCall table = tableOf(call, call[0]);
  // torch.ao's bags sum, whatever they are told.
  const int64_t mode = call[0].twin.isTensor() ? call.constant("mode").toInt() : 0;
  require(mode >= 0 && mode <= static_cast<int64_t>(Pooling::Max), "its mode is unknown");
  op::Pool pool{.pooling = static_cast<Pooling>(mode)};
  if (call.given("padding_idx") != nullptr) {
    const int64_t rows = call.to.sizes.fix(call.to.expected(*call[0].as<Whole>()).sizes[0]);
    pool.paddingId = call.constant("padding_idx").toInt();
    require(pool.paddingId >= -rows && pool.paddingId < rows,
            "its padding_idx is not in its table");
    pool.paddingId += pool.paddingId < 0 ? rows : 0;
  }
  const Tracked* weights = call.given("per_sample_weights");
  const Tracked* offsets = call.given("offsets");
  require(isIndexType(call[1].dtype()) && (offsets == nullptr || isIndexType(offsets->dtype())),
          "its ids are no integers");
  require(weights == nullptr || (pool.pooling == Pooling::Sum && weights->dtype() == c10::kFloat),
          "its weights are no float32, or come with no sum");
  if (offsets == nullptr || offsets->settledBy)
    return poolEvenBags(call, table, pool.pooling, pool.paddingId);

  const Whole ids = vectorOf(call, call[1].as<Whole>());
  const JaggedRows rows =
      divide(call, table, ids, *offsets,
             call.setting("include_last_offset") != 0 ? Bounds::Offsets : Bounds::Starts);
  if (weights != nullptr) {
    call.to.rounds();
    const Whole own = vectorOf(call, weights->as<Whole>(), false);
    call.to.sizes.equate(own.copies, ids.copies);
    pool.weights = own.source;
    call.to.program.signature.weighted.push_back({ids.source, own.source});
  }
  return addPool(call, rows, pool);
}

Results importScan(Call& call) {
  const auto plan = decodePlan<OffsetsPlan>(call.constant("plan").toStringRef());
  const ScanSpec& scan = plan.scans[0];
  require(plan.scans.size() == 1 && scan.kind != ScanKind::Inclusive && isIndexType(call.dtype()) &&
              isIndexType(scan.castBefore.value_or(c10::kLong)),
          "it makes no offsets");
  return Tracked{
      {}, Scan{vectorOf(call, call.items(1)[0].as<Whole>()), scan.kind == ScanKind::Complete}};
}

Results importEmbedding(Call& call) { return lookUpIn(call, call[0], call[1]); }

const OpRows kLookupRows{
    {{"embedding", "recfuse::table_rows"}, {importEmbedding, kLooksUp | kMakesTwin}},
    {{"quantized::embedding_byte", "quantized::embedding_4bit"},
     {importEmbedding, kLooksUp | kTrustsBounds | kMakesTwin}},
    {{"embedding_bag", "quantized::embedding_bag_byte", "quantized::embedding_bag_4bit"},
     {importBags, kLooksUp | kPoolsIds | kTrustsBounds | kMakesTwin}},
    {{"fbgemm::jagged_to_padded_dense", "fbgemm::jagged_2d_to_dense"},
     {importPadding, kDividesItems | kTrustsBounds | kMakesTwin}},
    {{"segment_reduce"}, {importSegmentReduce, kDividesItems | kTrustsBounds | kMakesTwin}},
    {{"recfuse::offsets"}, {importScan, kPrepares}},
};

}  // namespace

Tracked withTwin(const Call& call, View view, c10::ScalarType dtype) {
  const auto sizes =
      c10::fmap(view.sizes, [&](const Extent& size) { return call.to.sizes.valueOf(size); });
  return {at::zeros(sizes, dtype), std::move(view)};
}

Tracked lookUpIn(const Call& call, const Tracked& given, const Tracked& ids) {
  if (given.twin.isTensor() && isIndexType(given.dtype()) &&
      call.op.schema().name() != "aten::embedding")
    return withTwin(call, entriesOf(call, given, ids), given.dtype());
  const auto* vector = given.as<Whole>();
  if (vector != nullptr && call.to.isWeight(vector->source) && vector->copies.isOne() &&
      given.twin.isTensor() && given.dtype() == c10::kFloat && given.tensor().dim() == 1 &&
      given.tensor().is_contiguous() && call.op.schema().name() != "aten::embedding" &&
      isIndexType(ids.dtype())) {
    call.to.expected(*vector).isRead = true;
    const View rows = call.to.lookUp({vector->source}, 1, call.to.viewOf(ids));
    return withTwin(call, call.to.squeezed(rows, rows.rank() - 1), c10::kFloat);
  }
  const TableOfCall table = tableOf(call, given);
  require(isIndexType(ids.dtype()), "its ids are no integers");
  const auto* whole = ids.as<Whole>();
  if (whole == nullptr || ids.tensor().dim() != 1)
    return withTwin(call, call.to.lookUp(table.table, table.width, call.to.viewOf(ids)),
                    table.dtype);
  call.to.sequences.push_back({table.table, table.width, *whole});
  return {at::zeros({ids.tensor().size(0), table.width}, table.dtype),
          Sequence{call.to.sequences.size() - 1}};
}

}  // namespace recfuse::rows
