#pragma once

#include <ATen/ops/empty.h>

#include <unordered_map>

#include "passes/analysis/aliases.h"

namespace recfuse {

// Copies tensors with their strides and offsets. Those that shared memory still do.
class TensorCopier {
 public:
  at::Tensor copy(const at::Tensor& tensor, c10::Device device) {
    const c10::NoGradGuard noGradient;
    if (!tensor.defined() || tensor.is_meta()) return tensor;
    if (!tensor.has_storage() || tensor.is_quantized()) return tensor.clone().to(device);
    at::Tensor& bytes = storages_[storageOf(tensor)];
    if (!bytes.defined()) {
      bytes = at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage());
      bytes = bytes.to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
    }
    return at::empty({0}, tensor.options().device(device))
        .set_(bytes.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }

 private:
  std::unordered_map<const void*, at::Tensor> storages_;
};

}  // namespace recfuse
