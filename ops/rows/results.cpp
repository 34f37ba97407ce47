#include "ops/rows/results.h"

#include <ATen/ops/empty_permuted.h>

#include <algorithm>
#include <numeric>

namespace recfuse::rows {
namespace {

int turnOf(const Axis& axis) { return axis.isBatch ? 0 : axis.history != kNone ? 1 : 2; }

bool hasRowsFirst(const Axes& axes) {
  int turn = 0;
  return std::ranges::all_of(axes, [&](const Axis& axis) {
    return axis.isOne() || std::exchange(turn, turnOf(axis)) <= turnOf(axis);
  });
}

}  // namespace

ResultTensors::ResultTensors(const Program& program, const Binding& binding, Outputs& outputs)
    : program_(program), binding_(binding) {
  for (const Output& output : program.outputs) {
    const Value& value = program[output.value];
    const auto productOf = [&](int first, int end) {
      int64_t size = 1;
      for (int i = first; i < end; ++i) size *= binding.sizeOf(value.axes[i]);
      return size;
    };
    c10::DimVector sizes;
    for (const auto [first, count] : output.dimensions)
      sizes.push_back(productOf(first, first + count));
    const at::Tensor& result = outputs.make(results_.size(), sizes, output.dtype, c10::kCPU);
    if (!std::ranges::is_sorted(output.dimensions, {}, &Output::Dimension::first) &&
        result.numel() > 0) {
      c10::DimVector strides;
      for (const auto [first, count] : output.dimensions)
        strides.push_back(productOf(first + count, value.rank()));
      result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    }
    results_.push_back(&result);
    if (output.dtype == dtypeOf(value.type) && hasRowsFirst(value.axes)) {
      places_.push_back(bytesOf(result));
      continue;
    }
    std::vector<int64_t> order(value.rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t i) { return turnOf(value.axes[i]); });
    const size_t index = results_.size() - 1;
    staged_.emplace_back(index,
                         at::empty_permuted(byAxes(index).sizes(), order, dtypeOf(value.type)));
    places_.push_back(bytesOf(staged_.back().second));
  }
}

at::Tensor ResultTensors::byAxes(size_t output) const {
  const at::Tensor& result = *results_[output];
  const Axes& axes = program_[program_.outputs[output].value].axes;
  return result.as_strided({result.numel()}, {1}).view(c10::fmap(axes, [&](const Axis& axis) {
    return binding_.sizeOf(axis);
  }));
}

void ResultTensors::finish() const {
  for (const auto& [output, staged] : staged_) byAxes(output).copy_(staged);
}

}  // namespace recfuse::rows
