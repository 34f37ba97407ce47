#include "ops/weights/module_watch.h"

#include <algorithm>
#include <bit>

#include "ops/weights/digest.h"

namespace recfuse {
namespace {

// Null for a number, None or the like.
const void* addressOf(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().unsafeGetTensorImpl();
  return value.isPtrType() ? value.internalToPointer() : nullptr;
}

bool isSameValue(const c10::IValue& a, const c10::IValue& b) {
  if (const void* address = addressOf(a)) return address == addressOf(b);
  if (a.isBool()) return b.isBool() && a.toBool() == b.toBool();
  if (a.isInt()) return b.isInt() && a.toInt() == b.toInt();
  if (a.isDouble())
    return b.isDouble() &&
           std::bit_cast<int64_t>(a.toDouble()) == std::bit_cast<int64_t>(b.toDouble());
  return a.isDevice() ? b.isDevice() && a.toDevice() == b.toDevice() : a.isNone() == b.isNone();
}

std::vector<c10::IValue> keysAndItemsOf(const c10::IValue& container) {
  std::vector<c10::IValue> all = itemsIn(container);
  if (!container.isGenericDict()) return all;
  for (const auto& entry : container.toGenericDict()) all.push_back(entry.key());
  return all;
}

int64_t rowsOf(const c10::TensorImpl& tensor) {
  const c10::IntArrayRef sizes = tensor.sizes();
  return sizes.empty() ? -1 : sizes[0];
}

}  // namespace

TensorStamp::TensorStamp(at::Tensor tensor, bool elements)
    : tensor_(std::move(tensor)),
      storage_(tensor_.storage().getWeakStorageImpl()),
      offset_(tensor_.storage_offset()),
      numel_(tensor_.numel()),
      rows_(rowsOf(*tensor_.unsafeGetTensorImpl())),
      dtype_(tensor_.dtype()),
      contiguous_(tensor_.is_contiguous()) {
  const c10::VariableVersion& counter = tensor_.unsafeGetTensorImpl()->version_counter();
  if (elements && counter.enabled()) version_ = counter.current_version();
}

bool TensorStamp::holds() const {
  const c10::TensorImpl& now = *tensor_.unsafeGetTensorImpl();
  return now.unsafe_storage().unsafeGetStorageImpl() == storage_._unsafe_get_target() &&
         now.storage_offset() == offset_ && now.numel() == numel_ && rowsOf(now) == rows_ &&
         now.dtype() == dtype_ && now.is_contiguous() == contiguous_ &&
         (!version_ || now.version_counter().current_version() == *version_);
}

void ModuleWatch::addSlot(const c10::ivalue::Object& holder, size_t slot) {
  const c10::IValue& value = holder.getSlot(slot);
  if (addressOf(value) == nullptr) return numbers_.push_back({&holder, slot, value});
  pointers_.push_back({&holder, slot, addressOf(value)});
  if (!value.isObject()) owned_.push_back(value);
}

void ModuleWatch::addItems(const c10::IValue& container) {
  if (container.isList() || container.isGenericDict())
    containers_.push_back({container, keysAndItemsOf(container)});
  for (const c10::IValue& item : itemsIn(container)) addItems(item);
}

__attribute__((flatten)) bool ModuleWatch::holds() const {
  const auto itemsHold = [](const Items& each) {
    return each.container.isList()
               ? std::ranges::equal(each.container.toListRef(), each.keysAndItems, isSameValue)
               : std::ranges::equal(keysAndItemsOf(each.container), each.keysAndItems, isSameValue);
  };
  const auto pointerHolds = [](const Slot<const void*>& slot) {
    const std::vector<c10::IValue>& now = slot.holder->slots();
    return slot.index < now.size() && addressOf(now[slot.index]) == slot.value;
  };
  const auto numberHolds = [](const Slot<c10::IValue>& slot) {
    const std::vector<c10::IValue>& now = slot.holder->slots();
    return slot.index < now.size() && isSameValue(slot.value, now[slot.index]);
  };
  // In order: a slot that holds shows that the object in it is still alive.
  return std::ranges::all_of(containers_, itemsHold) &&
         std::ranges::all_of(pointers_, pointerHolds) &&
         std::ranges::all_of(numbers_, numberHolds) &&
         std::ranges::all_of(tensors_, [](const TensorStamp& stamp) { return stamp.holds(); });
}

}  // namespace recfuse
