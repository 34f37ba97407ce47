// From tensors to the plain data that kernels take.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>

#include <optional>
#include <utility>
#include <vector>

#include "ops/core/kernel_types.h"

namespace recfuse {

// The elements of a Tensor[] argument, without a copy.
class TensorSpan {
 public:
  explicit TensorSpan(const c10::IValue& list) : items_(list.toListRef()) {}
  size_t size() const { return items_.size(); }
  bool empty() const { return items_.empty(); }
  const at::Tensor& operator[](size_t i) const { return items_[i].toTensor(); }
  TensorSpan from(size_t first) const { return TensorSpan(items_.slice(first)); }
  // Removes the first `count`, and returns them.
  TensorSpan take(size_t count) {
    return TensorSpan(std::exchange(items_, items_.slice(count)).slice(0, count));
  }
  std::vector<at::Tensor> vec() const {
    std::vector<at::Tensor> tensors;
    tensors.reserve(size());
    for (const c10::IValue& item : items_) tensors.push_back(item.toTensor());
    return tensors;
  }

 private:
  explicit TensorSpan(c10::ArrayRef<c10::IValue> items) : items_(items) {}
  c10::ArrayRef<c10::IValue> items_;
};

inline bool needsGradient(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

// Whether a kernel may read the tensor's memory as it lies, on `device`.
inline bool isPlain(const at::Tensor& tensor, c10::Device device) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return tensor.defined() && impl.device() == device && (impl.is_cpu() || impl.is_cuda()) &&
         impl.layout() == c10::kStrided && !impl.is_quantized() && !impl.is_nested() &&
         !impl.is_neg() && !impl.is_conj() && !impl.is_python_dispatch() &&
         !impl._is_zerotensor() && !needsGradient(tensor);
}

inline Number numberOf(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat: return Number::F32;
    case c10::kHalf: return Number::F16;
    case c10::kBFloat16: return Number::BF16;
    case c10::kInt: return Number::I32;
    case c10::kLong: return Number::I64;
    default: return Number::Other;
  }
}

inline bool isIndexType(c10::ScalarType dtype) { return dtype == c10::kInt || dtype == c10::kLong; }

inline bool isKernelFloat(c10::ScalarType dtype) {
  return dtype == c10::kFloat || dtype == c10::kHalf || dtype == c10::kBFloat16;
}

// Inputs and outputs share the kernel types. Kernels write only to outputs.
inline char* bytesOf(const at::Tensor& tensor) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
}

inline Matrix matrixOf(const at::Tensor& tensor) {
  const int64_t size = tensor.element_size();
  return {bytesOf(tensor), tensor.strides()[0] * size, static_cast<int32_t>(size),
          numberOf(tensor.scalar_type())};
}

inline Integers integersOf(const at::Tensor& tensor) {
  return {bytesOf(tensor), tensor.scalar_type() == c10::kLong};
}

inline Integers advance(Integers items, int64_t count) {
  return {items.data + count * (items.wide ? 8 : 4), items.wide};
}

// Calls `body` with a pointer of the elements' own type.
template <class Body>
decltype(auto) withTyped(Integers items, const Body& body) {
  return items.wide ? body(reinterpret_cast<int64_t*>(items.data))
                    : body(reinterpret_cast<int32_t*>(items.data));
}

inline at::Tensor castIfAsked(const at::Tensor& tensor, std::optional<c10::ScalarType> dtype) {
  return dtype ? tensor.to(*dtype) : tensor;
}

}  // namespace recfuse
