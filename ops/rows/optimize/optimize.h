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
  // Whether the program can be made anew when that source changes.
  std::function<bool(int source)> isFixed;
  // If not, it is a layer that torch quantized, and `weight` gives a copy.
  std::function<bool(int source)> isTensor;
  // Each layer then stays one, since it may get a precision of its own.
  bool approximates = false;

  WeightMatrix::WeightsOf weightsOf() const {
    return [this](int source) { return *weight(source); };
  }
};

struct OptimizedProgram {
  Program program;
  // For remarks: a size that products span, and why it is not taken for a history.
  std::string whyNoHistory;
  // Why the padding of a history is computed.
  std::string whyNoWindow;
  // How many products and attentions lost positions that nothing reads.
  int64_t takenProducts = 0;
  // The sources that the importer took for packed weights, also in values that nothing needs, and
  // those whose elements a proof rests on.
  std::set<int> packable;
  // Those whose rows are scored where they lie. They are packable only if they are also packed.
  std::set<int> scored;
};

// Runs the passes below, and verifies the program after each.
OptimizedProgram optimize(Program program, const OptimizeSettings& settings);

// Takes slices of the pieces of a concat, and folds views of views and of literals, and adding 0.
Program simplifyViews(const Program& program);
// What is computed from repeats is repeated afterwards instead.
Program sinkRepeats(const Program& program);
// A jagged tensor that is cut off or filled up later is padded to that length at once.
Program resizePads(Program program);
// Attention becomes one op, however it is spelled. Adds to `reliedOn` the weights that it looked
// at.
Program fuseAttention(const Program& program, const OptimizeSettings& settings,
                      std::set<int>& reliedOn);
// The best items are chosen while they are scored.
Program fuseScoring(const Program& program, const OptimizeSettings& settings);
// Layers with no activation between them become one. Adds to `reliedOn` the weights that it looked
// at.
Program mergeProducts(Program program, const OptimizeSettings& settings, std::set<int>& reliedOn);
// Where only a few positions are read, only those are computed.
Program pushTakes(const Program& program, int64_t& takenProducts);
// An op that needs a whole row of a source reads it by itself.
Program separateReads(const Program& program);
// Columns of a product that have fewer rows than the others get a product of their own.
Program splitProducts(const Program& program, const OptimizeSettings& settings);
// Products take in the batch norm and the ReLU after them.
Program fuseIntoProducts(const Program& program);
// Finds the axes that are histories, and where their positions change. Returns whyNoHistory.
std::string findHistories(Program& program, const OptimizeSettings& settings);
// Gives histories their windows, and tells attention which keys are hidden. Returns whyNoWindow.
std::string skipHidden(Program& program, const OptimizeSettings& settings, std::set<int>& reliedOn);
// Tells products of the masks that hide their rows.
void maskProducts(Program& program);
// Products take in the factors of columns that they also have plain. No pass knows such a product.
void foldFactors(Program& program, const OptimizeSettings& settings);

// The sources of its products, recurrences and batch norms.
std::set<int> packedBy(const Program& program);

// Drops the values that nothing needs, and puts each after those that it reads.
Program pruned(const Program& program);

// A new program, with make(program, value, id) in place of each value. The value that `make` gets
// reads those of the new program already. Histories are not found yet.
Program rebuilt(const Program& program,
                const std::function<ValueId(Program& to, Value value, ValueId id)>& make);

}  // namespace recfuse::rows
