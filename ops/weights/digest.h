// Checksums of what a rewrite relied on. They are saved with models, so they must never change.
#pragma once

#include <ATen/core/ivalue.h>

namespace recfuse {

// Of a number or a string; of a tensor's dtype, sizes and strides; of a container's keys and items
// other than tensors and objects; of an object's class, its constants and the classes inside.
// Never kAnyDigest.
int64_t digestOf(const c10::IValue& value);

int64_t digestOfElements(const at::Tensor& tensor);

// Those of a list or tuple, or the values of a dict. Empty for anything else.
std::vector<c10::IValue> itemsIn(const c10::IValue& container);

// The tensors in what an op returned, in order.
std::vector<at::Tensor> tensorsIn(c10::ArrayRef<c10::IValue> values);

}  // namespace recfuse
