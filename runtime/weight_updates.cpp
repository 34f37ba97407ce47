#include "runtime/weight_updates.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fmt/ranges.h>

#include "passes/analysis/aliases.h"

namespace recfuse {
namespace {

[[noreturn]] void refuseUpdate(const WeightUpdate& update, std::string_view reason) {
  throw Error(fmt::format("cannot update '{}': {}. Nothing was changed.", update.name, reason));
}

bool isDenseTensor(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_meta() && !tensor.is_nested() &&
         !tensor.is_quantized();
}

// A name that TorchScript cannot save is in hex, as recfuse/_names.py writes it.
std::optional<size_t> slotOf(const c10::ClassType& type, const std::string& name) {
  if (const auto slot = type.findAttributeSlot(name)) return slot;
  return type.findAttributeSlot(fmt::format(
      "recfuse_hex_{:02x}", fmt::join(std::vector<uint8_t>(name.begin(), name.end()), "")));
}

at::Tensor weightOf(const jit::Module& module, const WeightUpdate& update) {
  IValue value = module._ivalue();
  for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
    end = update.name.find('.', start);
    const auto slot = value.isObject() ? slotOf(*value.toObjectRef().type(),
                                                update.name.substr(start, end - start))
                                       : std::nullopt;
    value = slot ? IValue(value.toObjectRef().getSlot(*slot)) : IValue();
  }
  if (!value.isTensor())
    refuseUpdate(update,
                 "the model has no such tensor. Use the names of its state_dict(), which a frozen "
                 "model lacks");
  if (!isDenseTensor(value.toTensor()) ||
      at::has_internal_overlap(value.toTensor()) == at::MemOverlap::Yes)
    refuseUpdate(update, "it is not a dense tensor that can be written in place");
  return value.toTensor();
}

at::Tensor checkedRows(const WeightUpdate& update, const at::Tensor& rows,
                       const at::Tensor& weight) {
  if (!isDenseTensor(rows) || rows.dim() != 1 || !c10::isIntegralType(rows.scalar_type(), false) ||
      weight.dim() == 0)
    refuseUpdate(update,
                 "the rows must be a 1-D tensor of integers, and the weight must have rows");
  const at::Tensor numbers = rows.to(c10::kCPU, c10::kLong, false, /*copy=*/true).contiguous();
  std::unordered_set<int64_t> seen;
  for (const int64_t row :
       c10::ArrayRef(numbers.const_data_ptr<int64_t>(), static_cast<size_t>(numbers.numel()))) {
    if (row < 0 || row >= weight.size(0))
      refuseUpdate(update, fmt::format("row {} is not among its {} rows", row, weight.size(0)));
    if (!seen.insert(row).second) refuseUpdate(update, fmt::format("row {} is given twice", row));
  }
  return numbers.to(weight.device());
}

// What row programs keep of those rows follows.
void writeRows(const at::Tensor& weight, const at::Tensor& rows, const at::Tensor& values) {
  c10::Dispatcher::singleton()
      .findSchemaOrThrow("recfuse_tools::write_rows", "")
      .typed<void(const at::Tensor&, const at::Tensor&, const at::Tensor&)>()
      .call(weight, rows, values);
}

}  // namespace

void writeWeights(const jit::Module& module, std::vector<WeightUpdate> updates) {
  std::unordered_set<const void*> written;
  for (const WeightUpdate& update : updates) written.insert(storageOf(weightOf(module, update)));
  for (WeightUpdate& update : updates) {
    const at::Tensor weight = weightOf(module, update);
    std::vector<int64_t> sizes = weight.sizes().vec();
    if (update.rows) {
      update.rows = checkedRows(update, *update.rows, weight);
      sizes[0] = update.rows->numel();
    }
    const at::Tensor& values = update.values;
    if (!isDenseTensor(values)) refuseUpdate(update, "the new values are not a dense tensor");
    if (values.sizes() != sizes)
      refuseUpdate(
          update, fmt::format("the new values have shape {}, not {}", values.sizes().vec(), sizes));
    if (values.dtype() != weight.dtype() &&
        !(values.is_floating_point() && weight.is_floating_point()))
      refuseUpdate(update,
                   fmt::format("the new values are {}, not {}", c10::toString(values.scalar_type()),
                               c10::toString(weight.scalar_type())));
    update.values = values.to(weight.device(), weight.scalar_type(), false,
                              /*copy=*/written.contains(storageOf(values)));
  }
  for (const WeightUpdate& update : updates) {
    at::Tensor weight = weightOf(module, update);
    update.rows ? writeRows(weight, *update.rows, update.values)
                : void(weight.copy_(update.values));
  }
}

}  // namespace recfuse
