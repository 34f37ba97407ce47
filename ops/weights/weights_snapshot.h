// The list that the fast paths read, as the module is now.
#pragma once

#include "ops/weights/module_watch.h"
#include "ops/weights/weights_plan.h"

namespace recfuse {

// The fields of the module's attribute `recfuse_weights`. The last says whether the module had
// changed when it was last read. A frozen copy has lost the attributes, and can only go by that.
inline constexpr size_t kHolderPlan = 0;
inline constexpr size_t kHolderConstants = 1;
inline constexpr size_t kHolderChanged = 2;

// A list that fails every guard, since the tensor that marks the device is on none.
const c10::IValue& noWeights();

// The results of the steps, from copies of weights that have since been given the copies' values.
struct ComputedAhead {
  // Undefined where the result is a view of a copy.
  std::vector<at::Tensor> entries;
  std::vector<bool> wasCopied;
};

class WeightsSnapshot {
 public:
  // `earlier` is another snapshot that was made with the plan, or null. What has not changed since
  // then is not computed again.
  WeightsSnapshot(const WeightsPlan& plan, c10::ivalue::Object& module, c10::ivalue::Object& holder,
                  const WeightsSnapshot* earlier, const ComputedAhead* ahead);

  bool isOf(const c10::ivalue::Object& module, const c10::IValue& constants) const {
    return &module == module_ && module.slots().size() == slotCount_ &&
           constants.internalToPointer() == constants_.internalToPointer();
  }
  // Only for the module that it is of.
  bool holds() const { return watch_.holds(); }
  // noWeights(), if the module is no longer as the fast paths take it to be.
  const c10::IValue& tensors() const { return obstacle_.empty() ? tensors_ : noWeights(); }
  const std::string& obstacle() const { return obstacle_; }

 private:
  class Reader;

  const c10::ivalue::Object* module_;
  size_t slotCount_;
  c10::IValue constants_;
  ModuleWatch watch_;
  // Of the entries that are not computed, and of the tensors that share their memory.
  std::vector<std::pair<size_t, TensorStamp>> stamps_;
  c10::IValue tensors_;
  std::string obstacle_;
};

}  // namespace recfuse
