// recfuse.Weights, and the op with which each rewritten method begins.
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/custom_class.h>

#include <list>
#include <mutex>
#include <shared_mutex>

#include "ops/weights/weights_snapshot.h"

namespace recfuse {
namespace {

namespace jit = torch::jit;

bool autocastIsOn() {
  const c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  return !excluded.has(c10::DispatchKey::AutocastCPU) ||
         !excluded.has(c10::DispatchKey::AutocastCUDA);
}

class Weights final : public torch::CustomClassHolder {
 public:
  explicit Weights(const std::string& plan) : plan_(decodePlan<WeightsPlan>(plan)) {}

  std::string planText() const { return encodePlan(plan_); }

  c10::IValue current(c10::ivalue::Object& module, c10::ivalue::Object& holder) {
    const c10::IValue& constants = holder.slots().at(kHolderConstants);
    const auto isOfModule = [&](const WeightsSnapshot& each) {
      return each.isOf(module, constants);
    };
    {
      const std::shared_lock lock(mutex_);
      const auto found = std::ranges::find_if(snapshots_, isOfModule);
      if (found != snapshots_.end() && found->holds()) return found->tensors();
    }
    const std::scoped_lock lock(mutex_);
    const auto old = std::ranges::find_if(snapshots_, isOfModule);
    if (old != snapshots_.end() && old->holds()) return old->tensors();
    snapshots_.emplace_front(plan_, module, holder,
                             snapshots_.empty() ? nullptr : &snapshots_.front());
    if (old != snapshots_.end()) snapshots_.erase(old);
    if (snapshots_.size() > kMaxSnapshots) snapshots_.pop_back();
    return snapshots_.front().tensors();
  }

  void forget() {
    const std::scoped_lock lock(mutex_);
    snapshots_.clear();
  }

 private:
  // Frozen and shallow copies of a module share this object.
  static constexpr size_t kMaxSnapshots = 8;

  const WeightsPlan plan_;
  std::shared_mutex mutex_;
  std::list<WeightsSnapshot> snapshots_;  // the newest first
};

const auto kWeightsClass =
    torch::class_<Weights>("recfuse", "Weights")
        .def(torch::init<std::string>())
        .def_pickle([](const c10::intrusive_ptr<Weights>& self) { return self->planText(); },
                    [](const std::string& plan) { return c10::make_intrusive<Weights>(plan); });

Weights& weightsIn(const c10::IValue& holder) {
  const c10::IValue& capsule =
      holder.toObjectRef().slots().at(kHolderPlan).toObjectRef().slots().at(0);
  // Each request comes here, and dynamic_cast would take a twentieth of a small one.
  torch::CustomClassHolder& held = *capsule.toCapsule();
  TORCH_CHECK(typeid(held) == typeid(Weights), "recfuse: recfuse_weights was changed");
  return static_cast<Weights&>(held);
}

void currentWeights(jit::Stack& stack) {
  const c10::IValue module = jit::pop(stack);
  c10::IValue& holder = stack.back();
  // The rewrite worked out its dtypes without autocast.
  holder = autocastIsOn() ? noWeights()
                          : weightsIn(holder).current(module.toObjectRef(), holder.toObjectRef());
}

void forgetWeights(jit::Stack& stack) { weightsIn(jit::pop(stack)).forget(); }

const jit::RegisterOperators kWeightsOps({
    jit::Operator("recfuse::current_weights(Any holder, Any module) -> Tensor(*)[]",
                  jit::Operation(currentWeights), c10::AliasAnalysisKind::FROM_SCHEMA),
    jit::Operator("recfuse::forget_weights(Any holder) -> ()", jit::Operation(forgetWeights),
                  c10::AliasAnalysisKind::CONSERVATIVE),
});

}  // namespace
}  // namespace recfuse
