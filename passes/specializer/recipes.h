// Every tensor that a rewrite computes ahead, made once for all paths and methods.
//
// One that depends on no weight is saved with the model. For the others, the call that made them is
// saved instead, and the model repeats it whenever its weights change.
#pragma once

#include <deque>

#include "ops/weights/weights_plan.h"
#include "passes/analysis/module_state.h"
#include "passes/ir/constant_pool.h"

namespace recfuse {

class Recipes {
 public:
  // Without `repeatable`, the model cannot repeat a call, so nothing is computed from its weights.
  Recipes(const ModuleState& state, bool repeatable) : state_(state), repeatable_(repeatable) {}

  // Replaces the inputs on the stack with the node's results. False if the node must run with each
  // request instead. A Device among the inputs is the model's, unless `namesHost`, which also tells
  // of a tensor that stays on the CPU.
  bool run(Node* node, jit::Stack& stack, bool namesHost);

  // The result of an op on constants, on the same terms.
  std::optional<at::Tensor> compute(std::string_view op, jit::Stack arguments);

  // Asks to build the tensor's elements into the code, which then holds only while they do. That is
  // granted for integers, which describe a model, and not for floats, which training changes.
  bool relyOnElements(const at::Tensor& tensor);
  // The elements of a dense constant of that dtype, on the same terms.
  std::optional<std::vector<int64_t>> integersOf(const Value* value, c10::ScalarType dtype);

  bool isComputedFromWeights(const at::Tensor& tensor) const { return recipeOf(tensor) != nullptr; }
  // The arguments of the call that made the tensor from weights, if that was of this op. Else
  // empty.
  c10::ArrayRef<IValue> argumentsOf(const at::Tensor& tensor, std::string_view op) const {
    const Recipe* recipe = recipeOf(tensor);
    return recipe != nullptr && recipe->op.name == op ? c10::ArrayRef<IValue>(recipe->inputs)
                                                      : c10::ArrayRef<IValue>();
  }
  // Whether the elements of a weight that was loaded in inference mode went into a result.
  bool readsInferenceTensor() const;
  // The weights whose sizes went into the code.
  const std::vector<at::Tensor>& measured() const { return measured_; }

  // Adds the sources and steps behind the pool's tensors to the plan, and what they read to the
  // pool.
  void describe(ConstantPool& constants, WeightsPlan& plan) const;

 private:
  struct Recipe {
    size_t order;
    c10::OperatorName op;
    jit::Stack inputs;
    std::vector<at::Tensor> results;
    // It only makes views, which follow their weights by themselves.
    bool onlyViews;
  };

  const Recipe* recipeOf(const at::Tensor& tensor) const;
  bool isWeight(const at::Tensor& tensor) const;
  bool dependsOnWeights(const at::Tensor& tensor) const {
    return isWeight(tensor) || isComputedFromWeights(tensor);
  }
  void forEachSource(const at::Tensor& tensor, std::unordered_set<const Recipe*>& visited,
                     const std::function<void(const at::Tensor&)>& visit) const;
  bool runForTensors(Node* node, jit::Stack& stack, bool namesHost);
  bool canRepeat(Node* node, const jit::Stack& inputs, bool namesHost) const;

  const ModuleState& state_;
  bool repeatable_;
  // The inputs and results of each call. They stay alive, so that no address is used twice.
  std::unordered_map<std::string, std::pair<jit::Stack, jit::Stack>> calls_;
  std::deque<Recipe> recipes_;
  // For each tensor that was made here: its recipe, or null if it is saved.
  std::unordered_map<const void*, const Recipe*> made_;
  std::vector<at::Tensor> reliedOn_;
  std::vector<at::Tensor> measured_;
  std::unordered_set<const void*> givenStorages_;
  size_t givenBytes_ = 0;
  size_t computedBytes_ = 0;
  size_t savedBytes_ = 0;
};

}  // namespace recfuse
