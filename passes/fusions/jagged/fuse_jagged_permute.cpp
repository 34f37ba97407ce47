// FBGEMM's jagged permutes become recfuse::permute_jagged, with the cats before them, the scan
// after them, and without the size hint that the host worked out from the lengths.
#include <algorithm>

#include "ops/jagged/jagged_plan.h"
#include "passes/fusions/offsets/scans.h"

namespace recfuse {
namespace {

class JaggedFuser {
 public:
  JaggedFuser(PassContext& context, Node* permute, std::vector<Node*>& replaced)
      : context_(context),
        facts_(context.facts),
        permute_(permute),
        here_(permute),
        replaced_(replaced) {}

  void run() {
    Value* weights = permute_->input(3);
    plan_.weighted = !isNone(weights);
    if (plan_.weighted && !(isTensor(weights) && facts_.assumeRank(weights, 1))) {
      context_.remarks.declined(
          permute_, "a jagged permute stays: its weights are not known to be there and 1-D");
      return;
    }
    if (isOp(permute_, "fbgemm::permute_1D_sparse_data")) plan_.layout = JaggedLayout::Segments;
    Value* size = sizeHint();
    const std::vector<Value*> arguments{
        permute_->input(0), here_.tensors(lengthParts()),
        here_.tensors(partsOf(permute_->input(2))),
        here_.tensors(plan_.weighted ? partsOf(weights) : std::vector<Value*>{}), size};
    const std::vector<Value*> old = results();
    const auto fused = here_.fused("permute_jagged", encodePlan(plan_), arguments, old.size());
    for (size_t i = 0; i < old.size(); ++i) context_.aliases.replace(old[i], fused[i]);
    replaced_.push_back(permute_);
    context_.remarks.applied(permute_, "fused {}jagged permute{}", gathers_ ? "cat + " : "",
                             plan_.offsets ? " + scan" : "");
  }

 private:
  // The pieces of a cat, which the op reads where they lie.
  std::vector<Value*> partsOf(Value* tensor) {
    Node* cat = tensor->node();
    const auto pieces = isCat(cat) ? listElements(cat->input(0)) : std::nullopt;
    const auto isFlat = [&](Value* piece) { return facts_.assumeRank(piece, 1); };
    const bool gathers = pieces && !pieces->empty() && context_.aliases.canMove(cat, permute_) &&
                         context_.aliases.isUnchangedBetween(tensor, cat, permute_) &&
                         (constantInt(cat->input(1)) == 0 || constantInt(cat->input(1)) == -1) &&
                         std::ranges::all_of(*pieces, isFlat);
    if (!gathers) return {tensor};
    gathers_ = true;
    replaced_.push_back(cat);
    return pieces->vec();
  }

  std::vector<Value*> lengthParts() {
    Value* lengths = permute_->input(1);
    Node* view = lengths->node();
    const auto sizes = isOp(view, "aten::view") ? constantInts(view->input(1)) : std::nullopt;
    const bool byKeys = plan_.layout == JaggedLayout::Rows && sizes && sizes->size() == 2 &&
                        sizes->front() > 0 && sizes->front() <= kMaxPlanValue &&
                        sizes->back() == -1;
    if (!byKeys || !context_.aliases.nothingVisibleBetween(view, permute_)) return {lengths};
    std::vector<Value*> parts = partsOf(view->input(0));
    if (!facts_.isContiguous(view->input(0))) return {lengths};
    plan_.layout = JaggedLayout::Keyed;
    plan_.keys = sizes->front();
    replaced_.push_back(view);
    return parts;
  }

  // Whether `size` adds up the row sums of the lengths in the permute's order, as the op does
  // anyway.
  bool isSumOfLengths(const LinearSum& size) {
    const auto order = constantTensor(permute_->input(0));
    if (!order || order->scalar_type() != c10::kInt || plan_.layout != JaggedLayout::Rows)
      return false;
    const at::Tensor keys = order->contiguous();
    return std::ranges::any_of(allNodes(permute_->owningBlock()), [&](Node* unpack) {
      Value* matrix = unpack->kind() == c10::prim::ListUnpack
                          ? summedMatrixOf(unpack->input(), facts_)
                          : nullptr;
      if (matrix == nullptr || !areSameMatrix(matrix, permute_->input(1), facts_) ||
          !context_.aliases.isUnchangedBetween(matrix, matrix->node(), permute_)) {
        return false;
      }
      LinearSum total;
      for (const int32_t key :
           c10::ArrayRef(keys.const_data_ptr<int32_t>(), static_cast<size_t>(keys.numel()))) {
        if (key < 0 || key >= std::ssize(unpack->outputs())) return false;
        total = total + facts_.integer(unpack->output(static_cast<size_t>(key)));
      }
      return total == size;
    });
  }

  Value* sizeHint() {
    Value* hint = permute_->input(4);
    if (!isInt(hint)) return hint;
    // For a cat, this also settles the rank of its pieces, which their sizes are expressed by.
    partsOf(permute_->input(2));
    const LinearSum size = facts_.integer(hint);
    plan_.sizeIsInputSize = size == facts_.shape(permute_->input(2)).numel;
    return plan_.sizeIsInputSize || isSumOfLengths(size) ? here_.constant(IValue()) : hint;
  }

  std::vector<Value*> results() {
    Value* lengths = permute_->output(0);
    Node* view = onlyUser(lengths);
    plan_.flatLengths = view != nullptr && isOp(view, "aten::view") &&
                        constantInts(view->input(1)) == std::vector<int64_t>{-1};
    if (plan_.flatLengths) lengths = replaced_.emplace_back(view)->output();
    std::vector<Value*> old{lengths, permute_->output(1)};
    if (plan_.weighted) old.push_back(permute_->output(2));
    if (const auto scan = findScanOf(lengths, permute_, context_)) {
      plan_.offsets = scan->spec;
      old.push_back(scan->offsets);
      replaced_.insert(replaced_.end(), scan->nodes.begin(), scan->nodes.end());
    }
    return old;
  }

  PassContext& context_;
  Facts& facts_;
  Node* permute_;
  Builder here_;
  std::vector<Node*>& replaced_;
  JaggedPlan plan_;
  bool gathers_ = false;
};

}  // namespace

void fuseJaggedPermute(PassContext& context) {
  std::vector<Node*> replaced;
  for (Node* node : allNodes(context.graph.block())) {
    if (isJaggedPermute(node)) JaggedFuser(context, node, replaced).run();
  }
  destroyUnused(replaced);
}

}  // namespace recfuse
