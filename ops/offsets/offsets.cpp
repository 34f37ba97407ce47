#include "ops/offsets/offsets.h"

#include <ATen/ops/empty.h>

#include "ops/core/op_family.h"
#include "ops/cpu/parallel.h"
#include "ops/cuda/grid.h"
#include "ops/offsets/scan_cuda.h"

namespace recfuse {
namespace {

void launchScans(c10::ArrayRef<ScanJob> jobs, c10::Device device) {
  std::vector<cuda::ScanTask> tasks;
  std::vector<cuda::ScanTask> longTasks;
  std::vector<at::Tensor> chunkSums;
  for (const ScanJob& job : jobs) {
    const int64_t outputLength = job.length + (job.kind == ScanKind::Complete ? 1 : 0);
    cuda::ScanTask& task = tasks.emplace_back(job, cuda::Chunks::of(outputLength), nullptr);
    if (task.chunks.count == 1) continue;
    chunkSums.push_back(at::empty({task.blocks()}, at::dtype(c10::kLong).device(device)));
    task.chunkSums = reinterpret_cast<uint64_t*>(bytesOf(chunkSums.back()));
    longTasks.push_back(task);
  }
  cuda::launchJobs<cuda::ScanTask>(device, cuda::sumChunksKernel, longTasks);
  cuda::launchJobs<cuda::ScanTask>(device, cuda::scanChunksKernel, tasks);
}

class OffsetsKernel final : public FusedKernel {
 public:
  explicit OffsetsKernel(OffsetsPlan plan) : scans_(std::move(plan.scans)) {}

  size_t outputCount() const override { return scans_.size(); }

  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    const TensorSpan inputs = inputsOf(arguments);
    const c10::Device device = inputs[0].device();
    c10::SmallVector<ScanJob, 4> jobs;
    for (size_t i = 0; i < scans_.size(); ++i) {
      if (const auto job = prepareScan(scans_[i], inputs[i], device, outputs, i)) {
        jobs.push_back(*job);
      } else {
        outputs.leaveToTorch(kOddTensor);
        outputs.adopt(i, scanReference(scans_[i], inputs[i]));
      }
    }
    runScans(jobs, device);
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    std::vector<at::Tensor> results = inputsOf(arguments).vec();
    for (size_t i = 0; i < scans_.size(); ++i) results[i] = scanReference(scans_[i], results[i]);
    return results;
  }

 private:
  TensorSpan inputsOf(const Arguments& arguments) const {
    const TensorSpan inputs(arguments[0]);
    TORCH_CHECK(inputs.size() == scans_.size(), "recfuse::offsets: the plan takes ", scans_.size(),
                " inputs, but got ", inputs.size());
    return inputs;
  }

  std::vector<ScanSpec> scans_;
};

}  // namespace

std::optional<ScanJob> prepareScan(const ScanSpec& spec, const at::Tensor& lengths,
                                   c10::Device device, Outputs& outputs, size_t slot) {
  const c10::ScalarType sumType = spec.castBefore.value_or(lengths.scalar_type());
  const c10::ScalarType resultType = spec.castAfter.value_or(sumType);
  if (!isPlain(lengths, device) || !lengths.is_contiguous() || !rankFits(spec, lengths.dim()) ||
      !isIndexType(lengths.scalar_type()) || !isIndexType(sumType) || !isIndexType(resultType)) {
    return std::nullopt;
  }
  c10::DimVector sizes(lengths.sizes());
  const bool byRows = spec.kind == ScanKind::Complete && sizes.size() == 2;
  const int64_t rows = byRows ? sizes[0] : 1;
  const int64_t length = byRows ? sizes[1] : lengths.numel();
  if (spec.kind == ScanKind::Complete) ++sizes.back();
  const at::Tensor& result = outputs.make(slot, sizes, resultType, device);
  return ScanJob{integersOf(lengths), integersOf(result),   rows, length,
                 spec.kind,           sumType == c10::kLong};
}

void runScans(c10::ArrayRef<ScanJob> jobs, c10::Device device) {
  if (jobs.empty()) return;
  if (cuda::hasGrid(device)) return launchScans(jobs, device);
  for (const ScanJob& job : jobs) {
    cpu::parallelOver(job.rows, job.rows * job.length * 8, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) scanRow(job, row);
    });
  }
}

void scanInto(const ScanSpec& spec, const at::Tensor& lengths, Outputs& outputs, size_t slot) {
  if (const auto job = prepareScan(spec, lengths, lengths.device(), outputs, slot)) {
    runScans(*job, lengths.device());
  } else {
    outputs.adopt(slot, scanReference(spec, lengths));
  }
}

const OpFamily kOffsets({.name = "offsets",
                         .parameters = "Tensor[] lengths",
                         .parse = parseKernel<OffsetsKernel, OffsetsPlan>});

}  // namespace recfuse
