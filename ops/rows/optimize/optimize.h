// The passes over the IR.
#pragma once

#include <functional>
#include <set>

#include "ops/rows/ir/program.h"

namespace recfuse::rows {

struct OptimizeSettings {
  bool computesOnce = true;
  bool skipsPadding = true;
  // Null for a source that is no weight. A program holds only while the weights that it packs
  // stay as they are.
  std::function<const at::Tensor*(int source)> weight;
};

struct OptimizedProgram {
  Program program;
  // For remarks: a size that products span, and why it is not taken for a history.
  std::string whyNoHistory;
  // The sources that the importer took for packed weights, also in values that nothing needs.
  std::set<int> packable;
};

// Runs the passes below, and verifies the program after each.
OptimizedProgram optimize(Program program, const OptimizeSettings& settings);

// Takes slices of the pieces of a concat, and folds views of views and of literals.
Program simplifyViews(const Program& program);
// What is computed from repeats is repeated afterwards instead.
Program sinkRepeats(const Program& program);
// Columns of a product that have fewer rows than the others get a product of their own.
Program splitProducts(const Program& program, const OptimizeSettings& settings);
// Products take in the batch norm and the ReLU after them.
Program fuseIntoProducts(const Program& program);
// Finds the axes that are histories, and where their positions change. Returns whyNoHistory.
std::string findHistories(Program& program, const OptimizeSettings& settings);
// Tells products of the masks that hide their rows.
void maskProducts(Program& program);

// Drops the values that nothing needs, and puts each after those that it reads.
Program pruned(const Program& program);

// A new program, with make(program, value, id) in place of each value. The value that `make` gets
// reads those of the new program already. Histories are not found yet.
Program rebuilt(const Program& program,
                const std::function<ValueId(Program& to, Value value, ValueId id)>& make);

}  // namespace recfuse::rows
