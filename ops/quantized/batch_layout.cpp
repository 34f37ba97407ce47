#include "ops/quantized/batch_layout.h"

#include <algorithm>

#include "ops/cpu/parallel.h"

namespace recfuse {
namespace {

std::optional<QuantizedJob> cutOffBags(QuantizedJob& job, int64_t pieces) {
  FeatureBags& rest = job.bags;
  const int64_t count = rest.count / pieces;
  if (count == 0 || job.output.data == nullptr || rest.copies > 0) return std::nullopt;
  int64_t ids = count;
  if (rest.boundsKind == Bounds::Lengths) ids = sumLengths(rest.bounds, count);
  if (rest.boundsKind == Bounds::Offsets)
    ids = withTyped(rest.bounds,
                    [&](const auto* offsets) { return int64_t{offsets[count] - offsets[0]}; });
  QuantizedJob front = job;
  front.bags.count = count;
  front.bags.idCount = ids;
  rest.count -= count;
  rest.idCount -= ids;
  rest.ids = advance(rest.ids, ids);
  if (rest.weights != nullptr) rest.weights += ids;
  if (rest.boundsKind != Bounds::OnePerBag) rest.bounds = advance(rest.bounds, count);
  job.output.data += count * job.output.rowStride;
  return front;
}

bool idsAreRows(const QuantizedJob& job) {
  return withTyped(job.bags.ids, [&](const auto* ids) {
    return std::all_of(ids, ids + job.bags.idCount,
                       [&](int64_t id) { return id >= -1 && id < job.rowCount; });
  });
}

}  // namespace

BatchLayout::BatchLayout(const TableBatch& batch)
    : width_(batch.width()), isSequence_(batch.pooling == Pooling::None) {
  for (const QuantizedFeature& feature : batch.features) tableStarts_.push_back(feature.start);
  std::ranges::sort(tableStarts_);
}

void BatchLayout::place(const TableBatch& batch, size_t feature, std::optional<size_t> output,
                        int64_t column) {
  const auto [start, width, rowType] = batch.features[feature];
  QuantizedJob job{.rowBytes = batch.rowBytes(batch.features[feature]),
                   .rowCount = batch.check ? batch.check->rows[feature] : INT64_MAX,
                   .width = static_cast<int32_t>(width),
                   .rowType = rowType,
                   .resultType = numberOf(batch.dtype),
                   .mean = batch.pooling == Pooling::Mean};
  // To FBGEMM, a table ends where the next begins.
  if (const auto next = std::ranges::upper_bound(tableStarts_, start); next != tableStarts_.end())
    job.rowCount = std::min(job.rowCount, (*next - start) / job.rowBytes);
  placements_.push_back({job, feature, start, output, column});
}

BatchLayout BatchLayout::alone(const TableBatch& batch) {
  BatchLayout layout(batch);
  int64_t column = 0;
  for (size_t i = 0; i < batch.features.size(); ++i) {
    layout.place(batch, i, 0, column);
    if (!layout.isSequence_) column += batch.features[i].width;
  }
  return layout;
}

std::optional<BatchLayout> BatchLayout::inOutputs(const TableBatch& batch,
                                                  const ColumnPlan& columns, size_t source) {
  if (columns.sources[source].broadcast != Broadcast::None) return std::nullopt;
  const std::vector<Placement> own = alone(batch).placements_;
  BatchLayout layout(batch);
  std::vector<bool> used(own.size());
  for (size_t output = 0; output < columns.outputs.size(); ++output) {
    int64_t end = 0;
    for (const ColumnRun& run : columns.outputs[output]) {
      const int64_t shift = std::exchange(end, end + run.width) - run.column;
      if (run.source != source) continue;
      auto each = std::ranges::lower_bound(own, run.column, {}, &Placement::column);
      if (each == own.end() || each->column != run.column) return std::nullopt;
      int64_t covered = 0;
      for (; each != own.end() && each->column + shift < end; ++each) {
        layout.place(batch, each->feature, output, each->column + shift);
        used[each->feature] = true;
        covered = each->column + shift + each->job.width;
      }
      if (covered != end) return std::nullopt;
    }
  }
  for (size_t i = 0; i < used.size(); ++i) {
    if (!used[i]) layout.place(batch, i, std::nullopt, 0);
  }
  return layout;
}

bool BatchLayout::addJobs(const at::Tensor& rows, const BatchBags& bags,
                          c10::ArrayRef<Matrix> outputs, std::vector<QuantizedJob>& jobs) const {
  const int64_t lastStart = tableStarts_.back();
  if (!isPlain(rows, c10::kCPU) || rows.scalar_type() != c10::kByte || !rows.is_contiguous() ||
      rows.numel() < lastStart)
    return false;
  std::vector<int64_t> firstRows(isSequence_ ? bags.features.size() : 0);
  for (size_t i = 1; i < firstRows.size(); ++i)
    firstRows[i] = firstRows[i - 1] + bags.features[i - 1].count;
  const char* bytes = bytesOf(rows);
  jobs.reserve(jobs.size() + placements_.size());
  for (const Placement& placement : placements_) {
    QuantizedJob& job = jobs.emplace_back(placement.job);
    job.bags = bags.features[placement.feature];
    job.rows = bytes + placement.start;
    if (placement.start == lastStart)
      job.rowCount = std::min(job.rowCount, (rows.numel() - lastStart) / job.rowBytes);
    if (!placement.output || bags.rows == 0) continue;
    job.output = outputs[*placement.output];
    job.output.data += placement.column * job.output.elementSize;
    if (isSequence_) job.output.data += firstRows[placement.feature] * job.output.rowStride;
  }
  return true;
}

bool runQuantizedJobs(std::vector<QuantizedJob> jobs) {
  int64_t bytes = 0;
  for (const QuantizedJob& job : jobs) bytes += (job.bags.idCount + job.bags.count) * job.width * 4;
  return cpu::runJobs(std::move(jobs), bytes, cutOffBags, [](const QuantizedJob& job) {
    if (job.output.data == nullptr) return idsAreRows(job);
    if (!poolQuantized(job)) return false;
    const Matrix& output = job.output;
    for (int64_t row = 1; row <= job.bags.copies; ++row)
      std::copy_n(output.data, job.width * output.elementSize,
                  output.data + row * output.rowStride);
    return true;
  });
}

}  // namespace recfuse
