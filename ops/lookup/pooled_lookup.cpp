// Pools many features straight into their final columns.
#include <algorithm>

#include "ops/core/op_family.h"
#include "ops/cpu/parallel.h"
#include "ops/lookup/lookup_bags.h"
#include "ops/lookup/lookup_launch.h"
#include "ops/lookup/lookup_reference.h"
#include "ops/regroup/regroup.h"

namespace recfuse {
namespace {

bool idsAreInTable(const PoolJob& job) {
  return withTyped(job.ids, [&](const auto* ids) {
    for (int64_t i = 0; i < job.idCount; ++i) {
      if (ids[i * job.idStep] < 0 || ids[i * job.idStep] >= job.tableRows) return false;
    }
    return true;
  });
}

std::optional<PoolJob> cutOff(PoolJob& job, int64_t pieces) {
  const int64_t bags = job.bags / pieces;
  if (bags == 0 || job.output.data == nullptr) return std::nullopt;
  PoolJob front = job;
  front.bags = bags;
  job.bags -= bags;
  job.output.data += bags * job.output.rowStride;
  if (job.boundsKind != Bounds::OnePerBag) job.bounds = advance(job.bounds, bags);
  if (job.boundsKind == Bounds::Starts) {
    front.idCount = withTyped(job.bounds, [](const auto* starts) { return int64_t{starts[0]}; });
    return front;
  }
  front.idCount = job.boundsKind == Bounds::Lengths ? sumLengths(front.bounds, bags) : bags;
  job.idCount -= front.idCount;
  job.ids = advance(job.ids, front.idCount * job.idStep);
  if (job.weights != nullptr) job.weights += front.idCount * job.table.elementSize;
  return front;
}

bool poolOnCpu(std::vector<PoolJob> jobs) {
  int64_t bytes = 0;
  for (const PoolJob& job : jobs) bytes += (job.idCount + job.bags) * job.width * 4;
  return cpu::runJobs(std::move(jobs), bytes, cutOff, [](const PoolJob& job) {
    return job.output.data != nullptr ? poolBags(job) : idsAreInTable(job);
  });
}

class LookupKernel final : public FusedKernel {
 public:
  explicit LookupKernel(LookupPlan plan)
      : plan_(std::move(plan)),
        widths_(outputWidths(plan_.columns)),
        copier_(plan_.columns, plan_.features.size()) {
    size_t keys = 0;
    for (const BagSource& source : plan_.bags) {
      firstKeys_.push_back(keys);
      keys += std::max<size_t>(source.packedKeys, 1);
      bagInputs_ += source.inputCount();
    }
    placeFeatures();
  }

  size_t outputCount() const override { return widths_.size(); }

  // Bad ids and irregular lengths go to the reference too, which raises the error.
  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    const TensorSpan tables(arguments[0]);
    TensorSpan inputs(arguments[1]);
    if (inputs.size() < bagInputs_ || inputs.size() - bagInputs_ != denseInputs_) return false;
    const c10::Device device = inputs[0].device();
    if (!isPlain(inputs[0], device)) return false;
    const bool onGrid = cuda::hasGrid(device);
    BagReader bags(device, onGrid, plan_.features.size());
    for (const BagSource& source : plan_.bags) {
      if (!bags.read(source, inputs)) return false;
      inputs = inputs.from(source.inputCount());
    }
    SourceSurvey survey(plan_.columns, arguments[2], device);
    for (const LookupFeature& feature : plan_.features) {
      if (feature.table >= tables.size()) return false;
      const at::Tensor& table = tables[feature.table];
      const BagReader::Key& key = keyOf(feature, bags);
      if (!isPlain(table, device) || table.dim() != 2 || table.stride(1) != 1 ||
          !isKernelFloat(table.scalar_type()) ||
          (feature.weighted && key.weightsType != table.scalar_type()) ||
          !survey.add(key.bags, table.size(1), table.scalar_type())) {
        return false;
      }
    }
    if (!survey.addInputs(inputs)) return false;
    const std::optional<Matrices> results = survey.makeOutputs(widths_, outputs);
    if (!results) return false;
    if (survey.rows() == 0) return true;
    copier_.copy(survey.inputs(), *results, survey.rows(), device);
    std::vector<PoolJob> jobs = jobsFor(tables, bags, *results);
    if (!onGrid)
      return poolOnCpu(std::move(jobs)) ||
             outputs.leaveToTorch("an id or an offset is out of range");
    bags.scanLengths();
    LookupLaunch launch;
    for (const PoolJob& job : jobs)
      launch.add(job).totalAt = keyOf(plan_.features[job.feature], bags).totalAt;
    launch.run(device);
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    if (const TensorSpan inputs(arguments[1]); !inputs.empty())
      cuda::requireNoCapture(inputs[0].device(), "pooled_lookup checks such arguments on the host");
    return runUnfused(arguments, true);
  }

  Outline outline(const Arguments& arguments) const override {
    return {runUnfused(arguments, false)};
  }

 private:
  // Columns of a feature, and where they go. An unused feature has one with no destination.
  struct Placement {
    ColumnRun run;
    std::optional<size_t> destination;
    int64_t destinationColumn = 0;
  };

  void placeFeatures() {
    const size_t features = plan_.features.size();
    denseInputs_ = plan_.columns.inputCount() - features;
    std::vector<bool> used(features);
    for (size_t destination = 0; destination < widths_.size(); ++destination) {
      int64_t column = 0;
      for (const ColumnRun& run : plan_.columns.outputs[destination]) {
        if (run.source < features) {
          placements_.push_back({run, destination, column});
          used[run.source] = true;
        }
        column += run.width;
      }
    }
    for (size_t i = 0; i < features; ++i) {
      if (!used[i])
        placements_.push_back({{i, 0, std::min<int64_t>(plan_.columns.sources[i].width, 1)}});
    }
  }

  const BagReader::Key& keyOf(const LookupFeature& feature, const BagReader& bags) const {
    return bags.key(firstKeys_[feature.bags] + feature.key);
  }

  std::vector<PoolJob> jobsFor(TensorSpan tables, const BagReader& bags,
                               const Matrices& results) const {
    std::vector<PoolJob> jobs;
    jobs.reserve(placements_.size());
    for (const Placement& placement : placements_) {
      const LookupFeature& feature = plan_.features[placement.run.source];
      const BagReader::Key& key = keyOf(feature, bags);
      // In place and at once: a copy would wait for each of the small stores that made it, and
      // zeroing a job first takes longer than pooling a short bag.
      PoolJob& job = jobs.emplace_back(
          matrixOf(tables[feature.table]),
          placement.destination ? results[*placement.destination] : Matrix{}, key.ids, key.bounds,
          feature.weighted ? key.weights : nullptr, tables[feature.table].size(0), key.idStep,
          key.idCount, key.bags, static_cast<int32_t>(placement.run.width),
          static_cast<int32_t>(placement.run.source), key.boundsKind,
          feature.mean ? Pooling::Mean : Pooling::Sum);
      job.table.data += placement.run.column * job.table.elementSize;
      if (placement.destination)
        job.output.data += placement.destinationColumn * job.output.elementSize;
    }
    return jobs;
  }

  std::vector<at::Tensor> runUnfused(const Arguments& arguments, bool withData) const {
    const auto sources =
        poolEachFeature(plan_, TensorSpan(arguments[0]), TensorSpan(arguments[1]), withData);
    return regroupReference(plan_.columns, sources, arguments[2]);
  }

  LookupPlan plan_;
  std::vector<int64_t> widths_;
  ColumnCopier copier_;
  std::vector<size_t> firstKeys_;
  std::vector<Placement> placements_;
  size_t bagInputs_ = 0;
  size_t denseInputs_ = 0;
};

}  // namespace

const OpFamily kPooledLookup({.name = "pooled_lookup",
                              .parameters = "Tensor[] tables, Tensor[] inputs, int[]? repeats=None",
                              .parse = parseKernel<LookupKernel, LookupPlan>});

}  // namespace recfuse
