// Before:  l, v, w = fbgemm::permute_2D_sparse_data(order, cat(ls).view(keys, -1), cat(vs),
// cat(ws), n)
//          offsets = scan(l.view(-1))
// After:   l, v, w, offsets = recfuse::permute_jagged(plan, order, ls, vs, ws)
// When:    the weights are known to be absent, or to be there and 1-D. A cat of 1-D pieces, a view
//          and the scan are each taken in if nothing is written in between. The size hint n goes if
//          the op works out the same number anyway. permute_1D_sparse_data is treated alike.
#include <algorithm>

#include "ops/jagged/jagged_plan.h"
#include "passes/fusions/offsets/scans.h"

namespace recfuse {
namespace {

class JaggedFuser {
 public:
  JaggedFuser(Rewriter& rewriter, Node* permute)
      : rewriter_(rewriter), facts_(rewriter.facts), permute_(permute), here_(permute) {}

  bool run() {
    Value* weights = permute_->input(3);
    plan_.weighted = !isNone(weights);
    if (plan_.weighted && !(isTensor(weights) && facts_.assumeRank(weights, 1))) {
      rewriter_.remarks.declined(
          permute_, "a jagged permute stays: its weights are not known to be there and 1-D");
      return false;
    }
    if (isOp(permute_, "fbgemm::permute_1D_sparse_data")) plan_.layout = JaggedLayout::Segments;
    Value* size = sizeHint();
    const std::vector<Value*> arguments{
        permute_->input(0), here_.tensors(lengthParts()),
        here_.tensors(partsOf(permute_->input(2))),
        here_.tensors(plan_.weighted ? partsOf(weights) : std::vector<Value*>{}), size};
    const std::vector<Value*> old = results();
    const auto fused = here_.fused("permute_jagged", encodePlan(plan_), arguments, old.size());
    rewriter_.replace(old, fused);
    rewriter_.retire(permute_);
    rewriter_.remarks.applied(permute_, "fused {}jagged permute{}", gathers_ ? "cat + " : "",
                              plan_.offsets ? " + scan" : "");
    return true;
  }

 private:
  // The pieces of a cat, which the op reads where they lie.
  std::vector<Value*> partsOf(Value* tensor) {
    Node* cat = tensor->node();
    const auto pieces = isCat(cat) ? listElements(cat->input(0)) : std::nullopt;
    const auto isFlat = [&](Value* piece) { return facts_.assumeRank(piece, 1); };
    const bool gathers = pieces && !pieces->empty() && rewriter_.aliases.canMove(cat, permute_) &&
                         rewriter_.aliases.isUnchangedBetween(tensor, cat, permute_) &&
                         (constantInt(cat->input(1)) == 0 || constantInt(cat->input(1)) == -1) &&
                         facts_.tentatively([&] { return std::ranges::all_of(*pieces, isFlat); });
    if (!gathers) return {tensor};
    gathers_ = true;
    rewriter_.retire(cat);
    return pieces->vec();
  }

  std::vector<Value*> lengthParts() {
    Value* lengths = permute_->input(1);
    Node* view = lengths->node();
    const auto sizes = isOp(view, "aten::view") ? constantInts(view->input(1)) : std::nullopt;
    const bool byKeys = plan_.layout == JaggedLayout::Rows && sizes && sizes->size() == 2 &&
                        sizes->front() > 0 && sizes->front() <= kMaxPlanValue &&
                        sizes->back() == -1;
    if (!byKeys || !rewriter_.aliases.nothingVisibleBetween(view, permute_)) return {lengths};
    std::vector<Value*> parts = partsOf(view->input(0));
    if (!facts_.isContiguous(view->input(0))) return {lengths};
    plan_.layout = JaggedLayout::Keyed;
    plan_.keys = sizes->front();
    rewriter_.retire(view);
    return parts;
  }

  // Whether `size` adds up the row sums of the lengths in the permute's order, as the op does
  // anyway.
  bool isSumOfLengths(const LinearSum& size) {
    const auto order = plan_.layout == JaggedLayout::Rows
                           ? rewriter_.recipes.integersOf(permute_->input(0), c10::kInt)
                           : std::nullopt;
    if (!order) return false;
    return std::ranges::any_of(allNodes(permute_->owningBlock()), [&](Node* unpack) {
      Value* matrix = unpack->kind() == c10::prim::ListUnpack
                          ? summedMatrixOf(unpack->input(), facts_)
                          : nullptr;
      if (matrix == nullptr || !areSameMatrix(matrix, permute_->input(1), facts_) ||
          !rewriter_.aliases.isUnchangedBetween(matrix, matrix->node(), permute_)) {
        return false;
      }
      LinearSum total;
      for (const int64_t key : *order) {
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
    if (plan_.flatLengths) {
      lengths = view->output();
      rewriter_.retire(view);
    }
    std::vector<Value*> old{lengths, permute_->output(1)};
    if (plan_.weighted) old.push_back(permute_->output(2));
    if (const auto scan = findScanOf(lengths, permute_, rewriter_)) {
      plan_.offsets = scan->spec;
      old.push_back(scan->offsets);
      rewriter_.retire(scan->nodes);
    }
    return old;
  }

  Rewriter& rewriter_;
  Facts& facts_;
  Node* permute_;
  Builder here_;

  JaggedPlan plan_;
  bool gathers_ = false;
};

}  // namespace

void fuseJaggedPermute(Rewriter& rewriter) {
  rewriter.tryEach(
      [&](Node* node) { return isJaggedPermute(node) && JaggedFuser(rewriter, node).run(); });
}

}  // namespace recfuse
