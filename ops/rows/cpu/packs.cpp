#include "ops/rows/cpu/packs.h"

#include <ATen/ops/cat.h>

#include <bit>

#include "ops/core/fused_op.h"
#include "ops/rows/cpu/kernels/product_jobs.h"
#include "ops/rows/cpu/precision_trial.h"
#include "ops/rows/cpu/product_kernels.h"
#include "ops/rows/cpu/rounded_packs.h"

namespace recfuse::rows {

at::Tensor packMatrix(const at::Tensor& matrix) {
  const int64_t width = matrix.size(1);
  if (width < kNarrowProduct) return matrix.t().clone(c10::MemoryFormat::Contiguous);
  const PanelShape shape = panelShape();
  const int64_t panels = shape.countFor(width);
  at::Tensor packed = emptyOnCpu({shape.padded(width) * matrix.size(0) + 1}, c10::kFloat).zero_();
  int64_t offset = 0;
  for (const at::Tensor& block : matrix.split(kDepthBlock)) {
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t start = shape.startOf(panel, width);
      const int64_t end = shape.startOf(panel + 1, width);
      const at::Tensor columns = block.slice(1, start, end);
      packed.as_strided(columns.sizes(), {end - start, 1}, offset).copy_(columns);
      offset += (end - start) * block.size(0);
    }
  }
  packed[offset].fill_(std::isfinite(packed.sum().item<float>()) ? 0 : 1);
  return packed;
}

// The mean stays apart from the shift, since a column may be far larger than its spread.
at::Tensor makePack(const Pack& pack, const RowsPlan& plan, SourceValues values) {
  const auto floatsOf = [&](const WeightMatrix& own) {
    return own.from([&](int source) { return weightsIn(*values[source]); });
  };
  if (const auto* matrix = std::get_if<WeightMatrix>(&pack)) return packMatrix(floatsOf(*matrix));
  if (const auto* rounded = std::get_if<RoundedMatrix>(&pack)) {
    const PrecisionTrial* trial = PrecisionTrial::current();
    const ProductKernel* kernel = findProductKernel(rounded->precision, trial != nullptr);
    const auto counts =
        trial != nullptr ? trial->countsOf(plan.sources[rounded->matrix.source].layer) : nullptr;
    if (kernel == nullptr || (trial != nullptr && counts == nullptr)) return {};
    return packRounded(floatsOf(rounded->matrix), kernel->dot, counts);
  }
  const auto source = [&](int index) { return values[index]->toTensor().to(c10::kFloat); };
  const auto& own = std::get<Statistics>(pack);
  const at::Tensor scale = source(own.variance).add(own.epsilon).sqrt().reciprocal();
  return at::cat({source(own.mean), own.weight != kNone ? scale.mul(source(own.weight)) : scale,
                  own.bias != kNone ? source(own.bias) : scale.new_zeros(scale.sizes())});
}

std::vector<int> sourcesOf(const Pack& pack) {
  if (const auto* own = std::get_if<Statistics>(&pack))
    return {own->weight, own->bias, own->mean, own->variance};
  const auto* rounded = std::get_if<RoundedMatrix>(&pack);
  return (rounded != nullptr ? rounded->matrix : std::get<WeightMatrix>(pack)).sources();
}

std::string keyOf(const Pack& pack, SourceValues values) {
  PlanWriter key(static_cast<int64_t>(cpu::simd()));
  key.count(pack.index());
  if (const auto* own = std::get_if<Statistics>(&pack)) {
    key.integer(own->weight).integer(own->bias).integer(own->mean).integer(own->variance);
    return key.integer(std::bit_cast<int64_t>(own->epsilon)).str();
  }
  const auto* rounded = std::get_if<RoundedMatrix>(&pack);
  const auto& matrix = rounded != nullptr ? rounded->matrix : std::get<WeightMatrix>(pack);
  if (values[matrix.source]->isObject())
    key.integer(reinterpret_cast<int64_t>(values[matrix.source]->internalToPointer()));
  const auto add = [&](const WeightMatrix& own) {
    key.integer(own.source).flag(own.transposed).integer(own.stack).integer(own.layer);
    key.integer(own.rows).integer(own.firstRow).count(own.then.size());
  };
  add(matrix);
  std::ranges::for_each(matrix.then, add);
  for (const WeightMatrix::Term& term : matrix.terms)
    key.integer(term.row).integer(term.from * 4 + term.sign);
  return key.str();
}

}  // namespace recfuse::rows
