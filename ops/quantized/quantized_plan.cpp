#include "ops/quantized/quantized_plan.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>

#include "ops/core/tensors.h"

namespace recfuse {
namespace {

void writeNumbers(PlanWriter& writer, const std::vector<int64_t>& numbers) {
  for (const int64_t number : numbers) writer.integer(number);
}

std::vector<int64_t> readNumbers(PlanReader& reader, const char* what, size_t count) {
  std::vector<int64_t> numbers(count);
  for (int64_t& number : numbers) number = reader.integer(what, 0, INT64_MAX);
  return numbers;
}

void writeCheck(PlanWriter& writer, const std::optional<BoundsCheck>& check) {
  writer.flag(check.has_value());
  if (check) writeNumbers(writer.integer(check->mode).flag(check->seesWeights), check->rows);
}

std::optional<BoundsCheck> readCheck(PlanReader& reader, size_t features) {
  if (!reader.flag("check presence")) return std::nullopt;
  return BoundsCheck{reader.integer("check mode"), reader.flag("check of weights"),
                     readNumbers(reader, "row count", features)};
}

void writeBatch(PlanWriter& writer, const TableBatch& batch) {
  writer.count(batch.features.size());
  for (const QuantizedFeature& feature : batch.features)
    writer.integer(feature.start).integer(feature.width).integer(fbgemmNumberOf(feature.rowType));
  writer.integer(batch.rowAlignment).integer(fbgemmNumberOf(batch.pooling)).dtype(batch.dtype);
  writer.count(batch.idParts).count(batch.boundParts).count(batch.weightParts);
  writer.flag(batch.permute.has_value());
  if (batch.permute) {
    batch.permute->write(writer);
    writeNumbers(writer.flag(batch.sized), batch.order);
  }
  writeOptionalScan(writer, batch.scan);
  writeCheck(writer, batch.checkBeforePruning);
  writeNumbers(writer.choice(batch.pruning), batch.mapStarts);
  writeCheck(writer, batch.check);
  writer.flag(!batch.tiled.empty());
  for (const bool tiled : batch.tiled) writer.flag(tiled);
}

void readTables(PlanReader& reader, TableBatch& batch) {
  batch.features.resize(reader.count("feature count", 1));
  for (QuantizedFeature& feature : batch.features) {
    feature = {reader.integer("table start", 0, INT64_MAX), reader.integer("table width"),
               kFbgemmRowTypes[reader.index("row type", kFbgemmRowTypes.size())]};
    reader.require(feature.isValid(), "table width");
  }
  batch.rowAlignment = reader.integer("row alignment");
  reader.require(std::has_single_bit(static_cast<uint64_t>(batch.rowAlignment)), "row alignment");
  batch.pooling = kFbgemmPoolings[reader.index("pooling", kFbgemmPoolings.size())];
  const auto isAsWide = [&](const QuantizedFeature& feature) {
    return feature.width == batch.width();
  };
  reader.require(batch.pooling != Pooling::None || std::ranges::all_of(batch.features, isAsWide),
                 "widths of a sequence");
  batch.dtype = reader.dtype("result dtype").value_or(c10::kBool);
  reader.require(isKernelFloat(batch.dtype), "result dtype");
}

TableBatch readBatch(PlanReader& reader) {
  TableBatch batch;
  readTables(reader, batch);
  const size_t features = batch.features.size();
  batch.idParts = static_cast<size_t>(reader.integer("id parts", 1, kMaxPlanItems));
  batch.boundParts = static_cast<size_t>(reader.integer("bound parts", 1, kMaxPlanItems));
  batch.weightParts = reader.index("weight parts", kMaxPlanItems);
  if (reader.flag("permute presence")) {
    const JaggedPlan& permute = batch.permute.emplace(JaggedPlan::read(reader));
    reader.require(permute.layout != JaggedLayout::Segments && permute.flatLengths &&
                       !permute.offsets && permute.weighted == (batch.weightParts > 0),
                   "permute");
    batch.sized = reader.flag("size hint");
    batch.order = readNumbers(reader, "key", features);
  }
  batch.scan = readOptionalScan(reader);
  reader.require(
      batch.scan ? batch.scan->kind == ScanKind::Complete : !batch.permute && batch.boundParts == 1,
      "scan");
  batch.checkBeforePruning = readCheck(reader, features);
  batch.pruning = reader.choice("pruning", Pruning::Hash);
  const bool prunes = batch.pruning != Pruning::None;
  batch.mapStarts = readNumbers(reader, "map start", prunes ? features + 1 : 0);
  reader.require(prunes ? std::ranges::is_sorted(batch.mapStarts) : !batch.checkBeforePruning,
                 "pruning");
  batch.check = readCheck(reader, features);
  if (reader.version() >= 2 && reader.flag("tiling")) {
    reader.require(batch.canTile(), "tiling");
    while (batch.tiled.size() < features) batch.tiled.push_back(reader.flag("tiling"));
  }
  return batch;
}

}  // namespace

bool holdsRows(const at::Tensor& bytes, int64_t width, int64_t rowType) {
  if (bytes.scalar_type() != c10::kByte || bytes.dim() != 2 || width > kMaxPlanValue ||
      rowType < 0 || rowType >= std::ssize(kFbgemmRowTypes))
    return false;
  const QuantizedFeature feature{0, width, kFbgemmRowTypes[rowType]};
  return feature.isValid() && TableBatch().rowBytes(feature) <= bytes.size(1);
}

int64_t TableBatch::rowBytes(const QuantizedFeature& feature) const {
  const int64_t bytes =
      headerBytesOf(feature.rowType) + feature.width * bitsOf(feature.rowType) / 8;
  return (bytes + rowAlignment - 1) / rowAlignment * rowAlignment;
}

bool TableBatch::canTile() const {
  return idParts == features.size() && boundParts == idParts && idParts > 1 && weightParts == 0 &&
         scan && !permute && pruning == Pruning::None && pooling != Pooling::None;
}

int64_t TableBatch::width() const {
  if (pooling == Pooling::None) return features[0].width;
  int64_t total = 0;
  for (const QuantizedFeature& feature : features) total += feature.width;
  return total;
}

void QuantizedPlan::write(PlanWriter& writer) const {
  writer.count(batches.size());
  for (const TableBatch& batch : batches) writeBatch(writer, batch);
  columns.write(writer);
}

QuantizedPlan QuantizedPlan::read(PlanReader& reader) {
  QuantizedPlan plan;
  for (size_t left = reader.count("batch count", 1); left > 0; --left)
    plan.batches.push_back(readBatch(reader));
  plan.columns = ColumnPlan::read(reader);
  const std::vector<ColumnSource>& sources = plan.columns.sources;
  reader.require(
      sources.size() >= plan.batches.size() && sources.size() == plan.columns.inputCount(),
      "source count");
  return plan;
}

}  // namespace recfuse
