#include "ops/rows/ir/signature.h"

#include <algorithm>

namespace recfuse::rows {
namespace {

// Calls visit(dimension, gap) from the innermost in memory outwards, for those that move in it.
template <class Visit>
void forEachInMemory(const at::Tensor& tensor, const Visit& visit) {
  c10::DimVector order;
  for (int64_t i = tensor.dim() - 1; i >= 0; --i) {
    if (tensor.sizes()[i] > 1 && tensor.strides()[i] != 0) order.push_back(i);
  }
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(tensor.strides()[i], -i); });
  int64_t dense = 1;
  for (const int64_t i : order) {
    visit(i, tensor.strides()[i] != dense);
    dense = tensor.strides()[i] * tensor.sizes()[i];
  }
}

}  // namespace

std::optional<int64_t> Formula::valueFor(std::span<const int64_t> variables) const {
  int64_t value = multiplies ? 1 : 0;
  for (const auto& [factor, size] : terms) {
    int64_t term = 0;
    if (__builtin_mul_overflow(factor, size.sizeFor(variables), &term) ||
        (multiplies ? __builtin_mul_overflow(value, term, &value)
                    : __builtin_add_overflow(value, term, &value)))
      return std::nullopt;
  }
  return divisor == 1 ? value : value / divisor;
}

c10::DimVector compactStrides(const at::Tensor& tensor) {
  c10::DimVector strides(tensor.dim(), 0);
  int64_t dense = 1;
  forEachInMemory(tensor, [&](int64_t i, bool gap) {
    strides[i] = dense + (gap ? 1 : 0);
    dense = strides[i] * tensor.sizes()[i];
  });
  for (int64_t i = tensor.dim() - 1, inner = 1; i >= 0; --i) {
    if (tensor.sizes()[i] <= 1) strides[i] = inner;
    inner = strides[i] * std::max<int64_t>(tensor.sizes()[i], 1);
  }
  return strides;
}

uint64_t layoutOf(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return 0;
  uint64_t layout = 1;
  forEachInMemory(tensor, [&](int64_t i, bool gap) {
    layout = (layout * tensor.dim() + i) * 2 + (gap ? 1 : 0);
  });
  return layout;
}

}  // namespace recfuse::rows
