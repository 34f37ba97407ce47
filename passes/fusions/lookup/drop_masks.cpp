// Before:  out = empty_like(ids);  out[hit] = slots[places[hit]];  out[~hit] = spare
// After:   out = where(hit, slots[where(hit, places, 0)], zeros_like(ids))
//          out = where(~hit, spare, out)               # no size depends on the request's elements
// When:    the target is a temporary of which there is no view, the mask has its shape, and the
//          values have its dtype. They are one number, or are picked by the same mask, and then
//          perhaps look up vectors of weights.
#include <algorithm>

#include "passes/analysis/writes.h"
#include "passes/fusions/fusions.h"

namespace recfuse {
namespace {

// The one tensor in the list of an aten::index or index_put_. Else null.
Value* loneIndexOf(Node* node) {
  const auto indices = listElements(node->input(1));
  return indices && indices->size() == 1 && isTensor(indices->front()) ? indices->front() : nullptr;
}

class MaskDropper {
 public:
  MaskDropper(Rewriter& rewriter, Node* put)
      : rewriter_(rewriter), facts_(rewriter.facts), put_(put), mask_(loneIndexOf(put)) {}

  bool run() {
    Value* target = put_->input(0);
    Value* values = put_->input(2);
    if (mask_ == nullptr || constantBool(put_->input(3)) != false || !isTensor(values) ||
        facts_.knownDtype(mask_) != c10::kBool || !hasShapeOfMask(target) ||
        !facts_.haveSameDtype(values, target) ||
        !isUnseenTemporary(target, put_, rewriter_.aliases))
      return false;
    // With more dimensions, where() would choose other strides.
    Value* all = facts_.shape(values).knownRank() == 0 ? values : findAll(values);
    const auto isInOrder = [&](Value* each) {
      return facts_.shape(each).knownRank() <= 1 || facts_.isContiguous(each);
    };
    if (all == nullptr || !isInOrder(target) || !isInOrder(mask_) || !isInOrder(all) ||
        !facts_.isOnModelDevice(target) || !facts_.isOnModelDevice(mask_) ||
        !facts_.isOnModelDevice(all))
      return false;

    const Builder here(put_);
    const TypePtr tensor = c10::TensorType::get();
    for (Node* lookup : lookups_) {
      Value* none = here.constant(IValue());
      Value* zeros = here.op("aten::zeros_like", {all, none, none, none, none, none}, tensor);
      Value* first = here.op("aten::where", {mask_, all, zeros}, tensor);
      Value* places = here.list(lookup->input(1)->type()->containedType(0), first);
      all = here.op("aten::index", {lookup->input(0), places}, tensor);
    }
    Value* old = target;
    if (Node* maker = target->node(); isOp(maker, "aten::empty_like")) {
      old = Builder(maker).op("aten::zeros_like", maker->inputs(), tensor);
      rewriter_.retire(maker);
    }
    Value* result = here.op("aten::where", {mask_, all, old}, tensor);
    target->replaceAllUsesAfterNodeWith(put_, result);
    rewriter_.replace(put_->output(), result);
    if (old != target) rewriter_.replace(target, old);
    rewriter_.remarks.applied(put_, "a write through a mask became a choice for each element");
    rewriter_.retire(lookups_);
    rewriter_.retire(put_);
    if (pick_ != nullptr) rewriter_.retire(pick_);
    return true;
  }

 private:
  bool hasShapeOfMask(Value* tensor) {
    const Shape own = facts_.shape(tensor);
    const Shape mask = facts_.shape(mask_);
    return own.knownRank() > 0 && own.rank == mask.rank && own.sizes == mask.sizes;
  }

  // The tensor from which the mask picks, before any lookups. Else null.
  Value* findAll(Value* picked) {
    Node* index = picked->node();
    Value* places = isOp(index, "aten::index") ? loneIndexOf(index) : nullptr;
    const Aliases& aliases = rewriter_.aliases;
    const auto stays = [&](Value* each) { return aliases.isUnchangedBetween(each, index, put_); };
    if (places == nullptr || index->owningBlock() != put_->owningBlock() || !stays(picked) ||
        !stays(places) || !stays(index->input(0)) || !aliases.nothingVisibleBetween(index, put_))
      return nullptr;
    if (places == mask_) {
      pick_ = index;
      return hasShapeOfMask(index->input(0)) ? index->input(0) : nullptr;
    }
    // Where the mask is off, the first entry is read.
    const auto table = constantTensor(index->input(0));
    Value* all =
        table && table->dim() == 1 && table->numel() > 0 && facts_.assumeDtype(places, kIndexDtypes)
            ? findAll(places)
            : nullptr;
    lookups_.push_back(index);
    return all;
  }

  Rewriter& rewriter_;
  Facts& facts_;
  Node* put_;
  Value* mask_;
  Node* pick_ = nullptr;
  std::vector<Node*> lookups_;  // in order
};

}  // namespace

void dropMasks(Rewriter& rewriter) {
  if (!rewriter.settings.makesRowPrograms()) return;
  rewriter.tryEach([&](Node* node) {
    return isOp(node, "aten::index_put_") && node->inputs().size() == 4 &&
           MaskDropper(rewriter, node).run();
  });
}

}  // namespace recfuse
