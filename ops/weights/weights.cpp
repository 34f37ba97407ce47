#include "ops/weights/weights.h"

#include <torch/custom_class.h>

namespace recfuse {
namespace {

const auto kWeightsClass =
    torch::class_<Weights>("recfuse", "Weights")
        .def(torch::init<std::string>())
        .def_pickle(
            [](const c10::intrusive_ptr<Weights>& self) { return encodePlan(self->plan()); },
            [](const std::string& plan) { return c10::make_intrusive<Weights>(plan); });

c10::IValue tensorsOf(const WeightsSnapshot& snapshot) {
  // The snapshot has warned.
  if (!snapshot.obstacle().empty()) countMiss(snapshot.obstacle(), /*warns=*/false);
  return snapshot.tensors();
}

}  // namespace

Weights& Weights::in(const c10::IValue& holder) {
  const c10::IValue& capsule =
      holder.toObjectRef().slots().at(kHolderPlan).toObjectRef().slots().at(0);
  // Each request comes here, and dynamic_cast would take a twentieth of a small one.
  torch::CustomClassHolder& held = *capsule.toCapsule();
  TORCH_CHECK(typeid(held) == typeid(Weights), "recfuse: recfuse_weights was changed");
  return static_cast<Weights&>(held);
}

c10::IValue Weights::current(c10::ivalue::Object& module, c10::ivalue::Object& holder,
                             const ComputedAhead* ahead) {
  const c10::IValue& constants = holder.slots().at(kHolderConstants);
  const auto isOfModule = [&](const WeightsSnapshot& each) { return each.isOf(module, constants); };
  {
    const std::shared_lock lock(mutex_);
    const auto found = std::ranges::find_if(snapshots_, isOfModule);
    if (found != snapshots_.end() && found->holds()) return tensorsOf(*found);
  }
  const std::scoped_lock lock(mutex_);
  const auto old = std::ranges::find_if(snapshots_, isOfModule);
  if (old != snapshots_.end() && old->holds()) return tensorsOf(*old);
  const WeightsSnapshot* earlier = old != snapshots_.end() ? &*old
                                   : snapshots_.empty()    ? nullptr
                                                           : &snapshots_.front();
  snapshots_.emplace_front(plan_, module, holder, earlier,
                           old != snapshots_.end() ? ahead : nullptr);
  if (old != snapshots_.end()) {
    snapshots_.erase(old);
    tally_->addUpdate(0);
  }
  if (snapshots_.size() > kMaxSnapshots) snapshots_.pop_back();
  return tensorsOf(snapshots_.front());
}

void Weights::forget() {
  const std::scoped_lock lock(mutex_);
  snapshots_.clear();
}

}  // namespace recfuse
