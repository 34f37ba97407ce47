#include "ops/core/fused_op.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <algorithm>

#include "ops/core/tally.h"

namespace recfuse {
namespace {

bool anyNeedsGradient(const c10::IValue& value) {
  if (value.isTensor()) return needsGradient(value.toTensor());
  return value.isTensorList() && std::ranges::any_of(value.toListRef(), anyNeedsGradient);
}

}  // namespace

bool Arguments::needGradients() const {
  return std::ranges::any_of(values_,
                             [](const c10::IValue* value) { return anyNeedsGradient(*value); });
}

// malloc often maps a block this large afresh, and faulting its pages in one by one takes
// several times as long as filling them.
at::Tensor emptyOnCpu(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  constexpr size_t kFreshlyMapped = size_t{8} << 20;
  constexpr size_t kHugePage = size_t{2} << 20;
  at::Tensor tensor = at::detail::empty_cpu(sizes, dtype);
  void* start = tensor.mutable_data_ptr();
  size_t bytes = tensor.nbytes();
  if (bytes >= kFreshlyMapped && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return tensor;
}

const at::Tensor& Outputs::make(size_t slot, c10::IntArrayRef sizes, c10::ScalarType dtype,
                                c10::Device device) {
  c10::IValue& value = slots_[slot];
  if (!value.isTensor()) {
    value = device.is_cpu() ? emptyOnCpu(sizes, dtype)
                            : at::empty(sizes, at::dtype(dtype).device(device));
    return value.toTensor();
  }
  // The planner and its cached lists point at this TensorImpl, so even a new dtype is set in place.
  c10::TensorImpl& impl = *value.toTensor().unsafeGetTensorImpl();
  if (impl.dtype() != dtype) {
    impl.set_storage_and_dtype(impl.storage(), c10::scalarTypeToTypeMeta(dtype));
  }
  impl.set_sizes_contiguous(sizes);
  const size_t bytes = static_cast<size_t>(impl.numel()) * impl.itemsize();
  if (bytes > impl.storage().nbytes()) {
    at::native::resize_bytes_cpu(impl.storage().unsafeGetStorageImpl(), bytes);
  }
  return value.toTensor();
}

void Outputs::adopt(size_t slot, const at::Tensor& result) {
  if (slots_[slot].isTensor()) {
    const at::Tensor& planned = make(slot, result.sizes(), result.scalar_type(), result.device());
    if (result.is_non_overlapping_and_dense())
      planned.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
    planned.copy_(result);
  } else {
    slots_[slot] = result;
  }
}

std::vector<at::Tensor> FusedKernel::runToList(const Arguments& arguments) const {
  c10::SmallVector<c10::IValue, 4> slots(outputCount());
  Outputs outputs(slots.data());
  run(arguments, outputs);
  std::vector<at::Tensor> results;
  results.reserve(slots.size());
  for (c10::IValue& slot : slots) results.push_back(std::move(slot).toTensor());
  return results;
}

void FusedKernel::run(const Arguments& arguments, Outputs& outputs) const {
  if (runFast(arguments, outputs)) return;
  if (outputs.whyLeft().empty())
    outputs.leaveToTorch(arguments.needGradients() ? "a tensor needs gradients" : kOddTensor);
  const std::vector<at::Tensor> results = runReference(arguments);
  for (size_t i = 0; i < results.size(); ++i) outputs.adopt(i, results[i]);
}

void FusedKernel::runCounted(std::string_view name, const Arguments& arguments,
                             Outputs& outputs) const {
  try {
    run(arguments, outputs);
  } catch (const c10::Error& error) {
    countError(c10::str(name, ": ", error.msg().substr(0, error.msg().find('\n'))));
    throw;
  }
  if (!outputs.whyLeft().empty()) countFallback(c10::str(name, ": ", outputs.whyLeft()));
}

}  // namespace recfuse
