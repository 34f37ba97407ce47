#include "passes/module/follow_weights.h"

#include <torch/custom_class.h>

#include "ops/weights/digest.h"
#include "passes/analysis/aliases.h"
#include "passes/analysis/open_state.h"

namespace recfuse {
namespace {

constexpr const char* kHolderAttribute = "recfuse_weights";

void replaceConstants(Graph& method, const std::function<Value*(const Builder&)>& make) {
  Value* list = ConstantPool::listIn(method);
  if (list->hasUses()) list->replaceAllUsesWith(make(Builder(list->node())));
  list->node()->destroy();
}

// Lists the attributes that the specializer read, and the tensors through which a source of the
// plan could be written.
class PartFinder {
 public:
  PartFinder(const ModuleState& state, const ConstantPool& constants, WeightsPlan& plan)
      : state_(state), constants_(constants), plan_(plan) {
    for (const WeightSource& source : plan.sources)
      sourcesByStorage_[storageOf(constants.tensors()[source.entry])].push_back(source.entry);
  }

  void run() { addChildren(0, state_.module()._ivalue(), {.read = true}); }

 private:
  struct Place {
    bool read = false;
    // Inside a submodule with methods that no analysis has seen.
    bool open = false;
    bool inContainer = false;
    bool isPolymorphic = false;
  };

  void addChildren(size_t parent, const IValue& value, Place place) {
    const std::vector<IValue> items = itemsIn(value);
    for (size_t i = 0; i < items.size(); ++i)
      add({.parent = parent, .position = i}, items[i], {place.read, place.open, true, true});
    if (!value.isObject() || isTorchBind(value)) return;
    const c10::ClassTypePtr type = value.toObjectRef().type();
    const bool open = place.open || (parent > 0 && hasOtherMethods(*type));
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      add({.parent = parent, .name = type->getAttributeName(slot)},
          value.toObjectRef().getSlot(slot),
          {place.read && state_.wasRead(value, slot), open, false,
           type->getAttribute(slot)->kind() != c10::TypeKind::ClassType});
    }
    // torch does not count batch norm's writes to its statistics, but it does those to its counter.
    for (const char* name : {"running_mean", "running_var"}) {
      if (!type->hasAttribute(name) || !type->hasAttribute("num_batches_tracked")) continue;
      forEachTensor(value.toObjectRef().getAttr(name), [&](const at::Tensor& statistics) {
        addWitness({.parent = parent, .name = "num_batches_tracked"}, statistics, std::nullopt);
      });
    }
  }

  void add(ModulePart part, const IValue& value, Place place) {
    if (value.isTensor()) return addTensor(part, value.toTensor(), place);
    place.read = place.read && state_.isFixed(value);
    // A container's digest covers the plain values and containers inside.
    const bool isChecked = place.read && (!place.inContainer || value.isObject());
    if (isChecked && (!value.isObject() || place.isPolymorphic)) part.digest = digestOf(value);
    part.itemsMayChange =
        isChecked && place.open && !value.isObject() && value.isPtrType() && !value.isString();
    const size_t index = plan_.parts.size();
    plan_.parts.push_back(std::move(part));
    addChildren(index, value, place);
    if (!isChecked && plan_.parts.size() == index + 1) plan_.parts.pop_back();
  }

  void addTensor(const ModulePart& part, const at::Tensor& tensor, Place place) {
    const auto entry = constants_.find(tensor);
    if (place.read && !tensor.is_meta()) {
      ModulePart& added = plan_.parts.emplace_back(part);
      if (state_.isFixed(tensor)) added.digest = digestOf(tensor);
      added.entry = entry;
    }
    addWitness(part, tensor, place.read ? entry : std::nullopt);
  }

  // A write to the part is a write to each source on the memory of `written`, other than `own`.
  void addWitness(const ModulePart& part, const at::Tensor& written, std::optional<size_t> own) {
    const auto sources = sourcesByStorage_.find(storageOf(written));
    if (sources == sourcesByStorage_.end()) return;
    for (const size_t source : sources->second) {
      if (own == source) continue;
      ModulePart& added = plan_.parts.emplace_back(part);
      added.entry = source;
      added.onlyShares = true;
    }
  }

  const ModuleState& state_;
  const ConstantPool& constants_;
  WeightsPlan& plan_;
  std::unordered_map<const void*, std::vector<size_t>> sourcesByStorage_;
};

}  // namespace

WeightsPlan planWeights(const ModuleState& state, const Recipes& recipes, ConstantPool& constants) {
  WeightsPlan plan;
  recipes.describe(constants, plan);
  PartFinder(state, constants, plan).run();
  plan.entryCount = constants.tensors().size();
  return plan;
}

WeightsHolder::WeightsHolder(const jit::Module& original)
    : unit_(original._ivalue()->compilation_unit()),
      type_(c10::ClassType::create(unit_->mangle("__torch__.recfuse.WeightsHolder"), unit_)) {
  type_->addAttribute("plan", torch::getCustomClass("__torch__.torch.classes.recfuse.Weights"));
  type_->addAttribute("constants", c10::ListType::ofTensors());
  type_->addAttribute("changed", c10::BoolType::get());
}

void WeightsHolder::addTo(jit::Module& module, const WeightsPlan& plan) const {
  jit::Object weights(
      c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type_->getAttribute(0)), 1));
  weights.run_method("__init__", encodePlan(plan));
  unit_->register_type(type_);
  jit::Object holder(unit_, type_);
  holder.setattr("plan", weights._ivalue());
  holder.setattr("constants", module.attr(ConstantPool::kAttribute));
  holder.setattr("changed", false);
  module.register_attribute(kHolderAttribute, type_, holder._ivalue());
}

Value* WeightsHolder::read(Graph& method, const Builder& here) const {
  return here.attribute(method.inputs()[0], kHolderAttribute, type_);
}

void WeightsHolder::readCurrentWeights(Graph& method) const {
  replaceConstants(method, [&](const Builder& here) {
    return here.op("recfuse::current_weights", {read(method, here), method.inputs()[0]},
                   c10::ListType::ofTensors());
  });
}

void WeightsHolder::readSavedWeights(Graph& method) const {
  replaceConstants(method, [&](const Builder& here) {
    return here.attribute(read(method, here), "constants", c10::ListType::ofTensors());
  });
}

void WeightsHolder::forgetWeights(Graph& method) const {
  const Builder here(method.return_node());
  here.node("recfuse::forget_weights", read(method, here), {});
}

}  // namespace recfuse
