// The last steps on each graph. They make it safe to save and to run, and cannot be skipped.
#pragma once

#include "passes/analysis/module_state.h"
#include "passes/ir/constant_pool.h"

namespace recfuse {

// An int that is 0, though torch cannot tell.
Value* hiddenZero(Node* before);
// The value, by way of that zero.
Value* sameAgain(Value* value, Node* before);

void keepLoopsInPlace(Graph& graph);
void keepChecks(Graph& graph);
void separateResults(Graph& graph);
void hideConstants(Graph& graph);
void poolConstants(Graph& graph, ConstantPool& constants);

// These two are for stock ops. The first returns the weights that it found.
std::vector<at::Tensor> readWeightsByName(Graph& graph, const ModuleState& state);
void refuseChangedWeights(Graph& graph, const ModuleState& state,
                          const std::vector<at::Tensor>& weights);

}  // namespace recfuse
