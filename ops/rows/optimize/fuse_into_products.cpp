// Before:  y = relu(batch_norm(product(x, w)))
// After:   y = product(x, w, batch_norm, relu)
// When:    nothing else reads the values in between.
#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

Program fuseIntoProducts(const Program& program) {
  std::vector<int> readers(program.size());
  for (const Value& value : program.values) {
    for (const ValueId input : value.inputs) ++readers[input];
  }
  for (const Output& output : program.outputs) ++readers[output.value];
  // For each value that is all of a product's result, and the only way to it: that product.
  std::vector<ValueId> products(program.size(), kNone);
  return rebuilt(program, [&](Program& to, Value value, ValueId id) {
    if (value.is<op::Product>()) return products[id] = to.add(std::move(value));
    const ValueId input = value.inputs.empty() ? kNone : program[id].inputs[0];
    const ValueId found = input != kNone && readers[input] == 1 ? products[input] : kNone;
    if (found == kNone) return to.add(std::move(value));
    auto& product = std::get<op::Product>(to.values[found].op);
    const auto* norm = value.as<op::BatchNorm>();
    const auto* map = value.as<op::Map>();
    const bool normalizes =
        norm != nullptr && value.inputs[0] == found && !product.relu && !product.normalization;
    const bool rectifies = map != nullptr && map->operation == Operation::Relu;
    if (normalizes) product.normalization = norm->statistics;
    product.relu |= rectifies;
    if (normalizes || rectifies || value.is<op::Transpose, op::Reshape>()) products[id] = found;
    return normalizes || rectifies ? value.inputs[0] : to.add(std::move(value));
  });
}

}  // namespace recfuse::rows
