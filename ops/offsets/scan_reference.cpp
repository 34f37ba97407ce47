#include "ops/offsets/scan_reference.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/cat.h>

namespace recfuse {
namespace {

// at::cumsum adds floats in double precision, but FBGEMM rounds at each step.
at::Tensor runningSums(const at::Tensor& items) {
  if (!items.is_floating_point() || !isPlain(items, c10::kCPU)) {
    return items.cumsum(-1, items.scalar_type());
  }
  at::Tensor sums = items.clone(at::MemoryFormat::Contiguous);
  const int64_t length = sums.size(-1);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, sums.scalar_type(), "offsets", [&] {
    auto* data = sums.mutable_data_ptr<scalar_t>();
    for (int64_t i = 0; i < sums.numel(); ++i)
      data[i] += i % length == 0 ? scalar_t(0) : data[i - 1];
  });
  return sums;
}

}  // namespace

bool rankFits(const ScanSpec& spec, int64_t rank) {
  if (spec.rules == ScanRules::Fb) return rank == 1;
  return spec.kind != ScanKind::Complete || rank == 1 || rank == 2;
}

at::Tensor scanReference(const ScanSpec& spec, const at::Tensor& lengths) {
  const at::Tensor items = castIfAsked(lengths, spec.castBefore);
  TORCH_CHECK(rankFits(spec, items.dim()), "recfuse::offsets: the lengths must be 1-D",
              spec.rules == ScanRules::Fb ? "" : " or 2-D", ", but have shape ", items.sym_sizes());
  TORCH_CHECK(spec.rules == ScanRules::Fb || numberOf(items.scalar_type()) != Number::Other,
              "recfuse::offsets: cannot scan lengths of dtype ", items.dtype());
  at::Tensor result;
  if (spec.kind == ScanKind::Complete) {
    std::vector<c10::SymInt> sizes = items.sym_sizes().vec();
    sizes.back() = 1;
    result = at::cat({items.new_zeros_symint(sizes), runningSums(items)}, -1);
  } else {
    result = runningSums(items.reshape({-1}));
    if (spec.kind == ScanKind::Exclusive) {
      result = at::cat({items.new_zeros({1}), result}).narrow_symint(0, 0, items.sym_numel());
    }
    result = result.view_symint(items.sym_sizes());
  }
  return castIfAsked(result, spec.castAfter);
}

}  // namespace recfuse
