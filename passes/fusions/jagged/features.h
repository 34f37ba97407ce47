// Traces the ids and lengths of a KeyedJaggedTensor back to the tensors of its features, in the
// request. The guard then checks their elements, which is what makes the bookkeeping needless.
#pragma once

#include "passes/fusions/rewriter.h"

namespace recfuse {

// A vector of the request, or its tile().
struct FeaturePart {
  Value* tensor;
  Value* given;
  Value* copies = nullptr;
};

struct Feature {
  FeaturePart ids;
  FeaturePart lengths;
};

// Whether `bound` is `count` times the batch, or times another size that is known to be the same.
bool isMultiple(const LinearSum& bound, const LinearSum& batch, int64_t count, const Facts& facts);

// Serves one match, which must fail as a whole if any of its questions does.
class FeatureTracer {
 public:
  // What it finds holds just before `reader`, which is in the top block.
  FeatureTracer(Rewriter& rewriter, Node* reader) : rewriter_(rewriter), reader_(reader) {}

  // The features end to end, all with one number of bags and with lengths that divide their ids.
  // Empty if they cannot be traced.
  std::vector<Feature> featuresOf(Value* ids, Value* offsets);
  // The same, for the results of a permute_2D_sparse_data.
  std::vector<Feature> permutedBy(Node* permute);
  // Whether the ints of the list are the numbers of elements of those tensors.
  bool countsElementsOf(Value* list, c10::ArrayRef<Value*> tensors);
  // Has the guard keep the feature's ids below `rows`.
  bool assumeInTable(const Feature& feature, int64_t rows);
  // Whether a bounds_check_indices finds nothing.
  bool findsNothing(Node* check);

  // None of these raises, so each may go when nothing uses it.
  std::vector<Node*> traced;
  bool sawCast = false;

 private:
  struct Joined {
    std::vector<FeaturePart> parts;
    bool isMatrix = false;  // with a row for each part
  };

  std::optional<Joined> trace(Value* tensor);
  std::optional<Joined> traceMaker(Value* tensor);
  std::optional<Joined> traceView(Node* view);
  std::optional<Joined> traceSlice(Node* slice);
  std::optional<FeaturePart> partOf(Value* tensor);
  Value* beforeCasts(Value* tensor);
  std::vector<Feature> paired(const std::optional<Joined>& ids,
                              const std::optional<Joined>& lengths);
  bool areEven(const std::vector<FeaturePart>& parts);
  bool isUnchanged(Value* tensor);
  bool addsUpTo(const FeaturePart& lengths, Value* items);
  LinearSum countOf(Value* tensor) { return rewriter_.facts.shape(tensor).numel; }

  Rewriter& rewriter_;
  Node* reader_;
  std::unordered_set<Node*> harmless_;
};

}  // namespace recfuse
