// Names of features are bookkeeping, and gone from the new graph. This notes them on the way.
#include "passes/specializer/specializer.h"

namespace recfuse {

void Specializer::labelByFields(CellId object) {
  if (!options_.labelsTensors) return;
  const auto isText = [](const Abstract& item) { return item.constant.isString(); };
  for (const Abstract& field : Abstracts(heap_.read(object).items)) {
    const bool isKnown = field.kind == Kind::Cell || field.kind == Kind::State;
    if (!isKnown || *field.type != *c10::ListType::ofStrings()) continue;
    const Abstracts& names = contentsOf(field)->items;
    if (std::ranges::all_of(names, isText))
      labelTensorsIn(object, c10::fmap(names, [](const Abstract& each) {
                       return each.constant.toStringRef();
                     }));
  }
}

void Specializer::labelByKey(const Abstract& item, const Abstract& key) {
  if (options_.labelsTensors && key.constant.isString() && item.kind == Kind::Cell &&
      item.type->kind() == c10::TypeKind::ClassType)
    labelTensorsIn(item.cell, {key.constant.toStringRef()});
}

void Specializer::labelTensorsIn(CellId object, const std::vector<std::string>& names) {
  for (const Abstract& field : heap_.read(object).items) {
    if (field.kind != Kind::Runtime || !isTensor(field.value)) continue;
    auto& known = result_.labels[field.value->unique()];
    if (std::ranges::count(known, names) == 0) known.push_back(names);
  }
}

}  // namespace recfuse
