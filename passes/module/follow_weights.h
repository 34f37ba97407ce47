// Lets a rewritten module follow changes of its weights. ops/weights/ has the part that runs.
#pragma once

#include "passes/specializer/recipes.h"

namespace recfuse {

// Call it last, since it adds to the pool.
WeightsPlan planWeights(const ModuleState& state, const Recipes& recipes, ConstantPool& constants);

// The attribute `recfuse_weights`: an object with the plan and the list of constants. Methods reach
// the list through it, since torch refuses to freeze code that reads one tensor by two attributes.
class WeightsHolder {
 public:
  explicit WeightsHolder(const jit::Module& original);

  void addTo(jit::Module& module, const WeightsPlan& plan) const;

  // Wherever the method read the list of constants, it now reads the present weights, or for a
  // general path, the list as it was saved.
  void readCurrentWeights(Graph& method) const;
  void readSavedWeights(Graph& method) const;
  // Makes the next request read the module anew.
  void forgetWeights(Graph& method) const;

 private:
  Value* read(Graph& method, const Builder& here) const;

  std::shared_ptr<jit::CompilationUnit> unit_;
  c10::ClassTypePtr type_;
};

}  // namespace recfuse
