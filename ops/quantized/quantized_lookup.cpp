// Pools FBGEMM's rows straight into their final columns.
//
// The kernel writes to no input. A request that FBGEMM would repair or refuse goes to the reference
// as a whole, and so does the next one, whose check sets the warning counter back to 0.
#include <ATen/ops/empty.h>

#include <numeric>

#include "ops/core/op_family.h"
#include "ops/quantized/batch_layout.h"
#include "ops/quantized/quantized_reference.h"
#include "ops/regroup/regroup.h"

namespace recfuse {
namespace {

bool warningsStay(const TableBatch& batch, TensorSpan warnings) {
  for (const auto* check : {&batch.checkBeforePruning, &batch.check}) {
    if (!*check) continue;
    const at::Tensor& warning = warnings.take(1)[0];
    if (!isPlain(warning, c10::kCPU) || warning.scalar_type() != c10::kLong ||
        warning.numel() != 1 ||
        ((*check)->mode == kCheckCountsRepairs && *warning.const_data_ptr<int64_t>() != 0))
      return false;
  }
  return true;
}

class QuantizedKernel final : public FusedKernel {
 public:
  explicit QuantizedKernel(QuantizedPlan plan)
      : plan_(std::move(plan)),
        widths_(outputWidths(plan_.columns)),
        order_(plan_.columns.sources.size()) {
    std::vector<bool> isDirect(order_.size());
    for (const TableBatch& batch : plan_.batches) {
      const auto direct = BatchLayout::inOutputs(batch, plan_.columns, layouts_.size());
      isDirect[layouts_.size()] = direct.has_value();
      layouts_.push_back(direct ? *direct : BatchLayout::alone(batch));
    }
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_partition(order_, [&](size_t source) { return isDirect[source]; });
    directCount_ = static_cast<size_t>(std::ranges::count(isDirect, true));
    columns_ = reorderSources(plan_.columns, order_);
    copier_.emplace(columns_, directCount_);
  }

  size_t outputCount() const override { return widths_.size(); }

  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    const auto dealt = dealArguments(plan_, arguments);
    SourceSurvey survey(columns_, arguments[5], c10::kCPU);
    c10::SmallVector<BatchBags, 4> bags;
    std::vector<at::Tensor> staged;
    for (size_t i = 0; i < layouts_.size(); ++i) {
      const TableBatch& batch = plan_.batches[order_[i]];
      const BatchArguments& own = dealt[order_[i]];
      auto found = warningsStay(batch, own.warnings) ? findBags(batch, own) : std::nullopt;
      if (!found || (batch.pruning != Pruning::None && !pruneIds(batch, own.tables[1], *found)))
        return outputs.leaveToTorch(
            "its ids, lengths or offsets are bad, or of a dtype or shape that the kernel does not "
            "take");
      const int64_t rows = bags.emplace_back(std::move(*found)).rows;
      const int64_t width = layouts_[order_[i]].width();
      const bool fits =
          i < directCount_
              ? survey.add(rows, width, batch.dtype)
              : survey.addInput(staged.emplace_back(at::empty({rows, width}, batch.dtype)));
      if (!fits) return false;
    }
    if (!survey.addInputs(TensorSpan(arguments[3]))) return false;
    const std::optional<Matrices> results = survey.makeOutputs(widths_, outputs);
    if (!results) return false;
    std::vector<QuantizedJob> jobs;
    for (size_t i = 0; i < layouts_.size(); ++i) {
      const auto into = i < directCount_
                            ? c10::ArrayRef<Matrix>(*results)
                            : c10::ArrayRef<Matrix>(survey.inputs()).slice(i - directCount_);
      if (!layouts_[order_[i]].addJobs(dealt[order_[i]].tables[0], bags[i], into, jobs))
        return false;
    }
    if (!runQuantizedJobs(std::move(jobs)))
      return outputs.leaveToTorch("an id is not in its table");
    copier_->copy(survey.inputs(), *results, survey.rows(), c10::kCPU);
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    return regroupBatches(arguments, lookUpWithFbgemm);
  }

  Outline outline(const Arguments& arguments) const override {
    Outline outline{regroupBatches(arguments, outlineBatch)};
    if (std::ranges::any_of(plan_.batches, rowsDependOnData)) {
      outline.unsized.resize(outputCount());
      std::iota(outline.unsized.begin(), outline.unsized.end(), 0);
    }
    return outline;
  }

 private:
  std::vector<at::Tensor> regroupBatches(const Arguments& arguments,
                                         decltype(outlineBatch) lookUp) const {
    std::vector<at::Tensor> sources;
    for (const BatchArguments& own : dealArguments(plan_, arguments))
      sources.push_back(lookUp(plan_.batches[sources.size()], own));
    for (at::Tensor& other : TensorSpan(arguments[3]).vec()) sources.push_back(std::move(other));
    return regroupReference(plan_.columns, sources, arguments[5]);
  }

  QuantizedPlan plan_;
  std::vector<int64_t> widths_;
  std::vector<BatchLayout> layouts_;
  // The sources, with those first that are pooled into the outputs. The other batches are staged in
  // matrices of their own, and copied as the dense sources are.
  std::vector<size_t> order_;
  size_t directCount_ = 0;
  ColumnPlan columns_;
  std::optional<ColumnCopier> copier_;
};

}  // namespace

// torch's alias analysis overlooks a write to the items of a list, so a graph names one of them
// again as `written`. To torch, that one may be any tensor that is in a list.
const OpFamily kQuantizedLookup(
    {.name = "quantized_lookup",
     .parameters = "Tensor[] tables, Tensor(a!)[] bags, Tensor(b!)[] warnings, Tensor[] others, "
                   "int[]? sizes=None, int[]? repeats=None, Tensor(c!)? written=None",
     .parse = parseKernel<QuantizedKernel, QuantizedPlan>});

}  // namespace recfuse
