// Tells whether parts of a module are still as they were. It runs on every request, so it compares
// pointers and counters, and reads no element.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace recfuse {

class TensorStamp {
 public:
  // With `elements`, a write that torch counts is a change too.
  TensorStamp(at::Tensor tensor, bool elements);

  bool holds() const;
  const at::Tensor& tensor() const { return tensor_; }

 private:
  at::Tensor tensor_;
  // Weak, so that the address is not used again, and the memory is freed all the same.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  int64_t offset_;
  int64_t numel_;
  int64_t rows_;
  caffe2::TypeMeta dtype_;
  bool contiguous_;
  std::optional<uint32_t> version_;
};

class ModuleWatch {
 public:
  // `holder` is the module, or an object in a slot that was added before.
  void addSlot(const c10::ivalue::Object& holder, size_t slot);
  // Also all the containers inside.
  void addItems(const c10::IValue& container);
  void addTensor(TensorStamp stamp) { tensors_.push_back(std::move(stamp)); }

  // The module must be alive.
  bool holds() const;

 private:
  template <class Value>
  struct Slot {
    const c10::ivalue::Object* holder;
    size_t index;
    Value value;
  };
  struct Items {
    c10::IValue container;
    std::vector<c10::IValue> keysAndItems;
  };

  // Objects are not owned. A frozen graph owns the watch, and an object would own that graph.
  std::vector<Slot<const void*>> pointers_;
  std::vector<Slot<c10::IValue>> numbers_;
  // What the other pointers point to, so that no address is used again.
  std::vector<c10::IValue> owned_;
  std::vector<Items> containers_;
  std::vector<TensorStamp> tensors_;
};

}  // namespace recfuse
