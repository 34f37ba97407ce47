#include "ops/rows/ir/binding.h"

#include <ATen/native/quantized/cpu/fbgemm_utils.h>
#include <torch/custom_class.h>

#include <algorithm>

#include "ops/core/tensors.h"

namespace recfuse::rows {
namespace {

template <class T>
bool readStarts(const T* bounds, int64_t rows, Bounds kind, int64_t items,
                std::vector<int64_t>& starts) {
  starts.assign(rows + 1, 0);
  if ((kind == Bounds::Offsets || (kind == Bounds::Starts && rows > 0)) && bounds[0] != 0)
    return false;
  for (int64_t row = 0; row < rows; ++row) {
    const bool endsWithItems = kind == Bounds::Starts && row + 1 == rows;
    const int64_t given = endsWithItems ? items : bounds[kind == Bounds::Lengths ? row : row + 1];
    if (given < 0 || given > items) return false;
    starts[row + 1] = kind == Bounds::Lengths ? starts[row] + given : given;
    if (starts[row + 1] < starts[row]) return false;
  }
  return starts[rows] == items;
}

template <class Packed>
Packed* packedIn(const c10::IValue& value) {
  if (!value.isObject() || value.toObjectRef().slots().size() != 1) return nullptr;
  const c10::IValue& capsule = value.toObjectRef().getSlot(0);
  return capsule.isCapsule() ? dynamic_cast<Packed*>(capsule.toCapsule().get()) : nullptr;
}

}  // namespace

bool isQuantizedLayer(const c10::IValue& value) {
  return packedIn<LinearPackedParamsBase>(value) != nullptr;
}

at::Tensor weightsIn(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  const at::Tensor weights = std::get<0>(packedIn<LinearPackedParamsBase>(value)->unpack());
  return weights.is_quantized() ? weights.dequantize() : weights.to(c10::kFloat);
}

at::Tensor biasIn(const c10::IValue& layer) {
  return std::get<1>(packedIn<LinearPackedParamsBase>(layer)->unpack()).value_or(at::Tensor());
}

TensorOrTable tensorIn(const c10::IValue& value) {
  if (value.isTensor()) return {&value.toTensor()};
  const auto* table = packedIn<PackedEmbeddingBagWeight>(value);
  return table != nullptr ? TensorOrTable{&table->packed_w, table->bit_rate_} : TensorOrTable{};
}

// The first to give a variable a value sets it.
inline bool Binding::agreeOn(const Axis& size, int64_t value) {
  if (size.isFixed()) return value == size.width;
  if (!std::exchange(isSet_[size.variable], true)) variables[size.variable] = value;
  return variables[size.variable] == value;
}

inline bool Binding::matchTensor(const ExpectedTensor& expected, const c10::IValue& value) {
  const at::Tensor* tensor = value.isTensor() ? &value.toTensor() : tensorIn(value).rows;
  if (tensor == nullptr || !isPlain(*tensor, c10::kCPU) || tensor->scalar_type() != expected.dtype)
    return false;
  const c10::IntArrayRef sizes = tensor->sizes();
  if (sizes.size() != expected.sizes.size()) return false;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!agreeOn(expected.sizes[i], sizes[i])) return false;
  }
  tensors[expected.source] = tensor;
  data[expected.source] = bytesOf(*tensor);
  if (expected.isTable) return tensor->stride(1) == 1 || sizes[1] == 1;
  if (expected.layout == 0) return tensor->is_contiguous();
  hasStrides_ = true;
  return layoutOf(*tensor) == expected.layout;
}

bool Binding::match(const Signature& signature, SourceValues values) {
  variables.assign(signature.variables.size(), 0);
  isSet_.assign(variables.size(), false);
  tensors.resize_for_overwrite(values.size());
  data.resize_for_overwrite(values.size());
  for (const auto& [source, value] : signature.numbers) {
    if (!values[source]->isInt() || !agreeOn(value, values[source]->toInt())) return false;
  }
  for (const auto& [source, layer] : signature.layers) {
    if (!values[source]->isSameIdentity(layer)) return false;
  }
  for (const ExpectedTensor& expected : signature.tensors) {
    if (!matchTensor(expected, *values[expected.source])) return false;
  }
  for (const Formula& formula : signature.formulas) {
    const auto value = formula.valueFor(variables);
    if (!value || !agreeOn(formula.result, *value)) return false;
  }
  for (size_t i = 0; i < variables.size(); ++i) {
    if (!signature.variables[i].holds(variables[i])) return false;
  }
  return true;
}

Obstacle Binding::checkItems(const Signature& signature) const {
  for (const auto [ids, weights] : signature.weighted) {
    if (tensors[ids]->numel() != tensors[weights]->numel())
      return "its ids have another number of weights";
  }
  for (const auto [items, table] : signature.padded) {
    const at::Tensor& ids = *tensors[items];
    const auto rows = static_cast<uint64_t>(tensors[table]->size(0));
    const bool areInTable = withTyped(integersOf(ids), [&](const auto* first) {
      return std::all_of(first, first + ids.numel(),
                         [&](int64_t id) { return static_cast<uint64_t>(id) < rows; });
    });
    if (!areInTable) return kBadId;
  }
  return nullptr;
}

Obstacle Binding::prepare(const Signature& signature) {
  for (size_t i = 0; hasStrides_ && i < signature.tensors.size(); ++i) {
    const ExpectedTensor& expected = signature.tensors[i];
    if (expected.isRead && expected.layout != 0 && !expected.isTable) {
      tensors[expected.source] = &copies_.emplace_back(tensors[expected.source]->contiguous());
      data[expected.source] = bytesOf(copies_.back());
    }
  }
  if (signature.jaggeds.empty()) return nullptr;
  starts.reserve(signature.jaggeds.size());
  for (const Jagged& jagged : signature.jaggeds) {
    const auto read = [&](const auto* bounds) {
      return readStarts(bounds, sizeOf(jagged.rows), jagged.kind, tensors[jagged.items]->size(0),
                        starts.emplace_back());
    };
    if (!withTyped(integersOf(*tensors[jagged.bounds]), read))
      return "its lengths do not divide its items";
  }
  return checkItems(signature);
}

}  // namespace recfuse::rows
