#include "passes/fusions/quantized/table_batches.h"

#include <algorithm>

#include "passes/fusions/quantized/table_layout.h"

namespace recfuse {
namespace {

// Walks back from the lookup, and takes each step in if it can. What it stops at becomes an input.
class StepMatcher {
 public:
  StepMatcher(BatchMatch& match, Rewriter& rewriter)
      : match_(match),
        batch_(match.batch),
        rewriter_(rewriter),
        ids_(argument(match.lookup, "indices")),
        bounds_(argument(match.lookup, "offsets")),
        weights_(argument(match.lookup, "indice_weights")) {}

  void run() {
    attempt([&] { return takeCheck(batch_.check); });
    if (attempt([&] { return takePruning(); }))
      attempt([&] { return takeCheck(batch_.checkBeforePruning); });
    if (takePermute()) return;
    batch_.idParts = addParts(ids_);
    batch_.boundParts = takeScan() ? addParts(bounds_) : add(bounds_);
    if (isGiven(weights_)) batch_.weightParts = addParts(weights_);
    if (rewriter_.settings.computesOnce && batch_.canTile()) takeTiles();
  }

 private:
  bool attempt(const std::function<bool()>& step) { return rewriter_.facts.tentatively(step); }

  bool feedsOnlyMatch(const Value* value) const {
    return std::ranges::all_of(
        value->uses(), [&](const jit::Use& use) { return match_.absorbed.contains(use.user); });
  }

  // For a node that only computes.
  bool canAbsorb(Node* node) const {
    return std::ranges::all_of(node->outputs(),
                               [&](const Value* output) { return feedsOnlyMatch(output); }) &&
           rewriter_.aliases.canMove(node, match_.first);
  }

  bool becomesFirst(Node* step) {
    const auto passes = [&](Node* node) { return checkCanPass(node, rewriter_); };
    if (step->owningBlock() != match_.first->owningBlock() ||
        !std::ranges::all_of(nodesBetween(step, match_.first), passes))
      return false;
    match_.absorbed.insert(match_.first = step);
    return true;
  }

  bool takeCheck(std::optional<BoundsCheck>& slot) {
    Node* check = nullptr;
    for (const jit::Use& use : ids_->uses()) {
      if (isOp(use.user, "fbgemm::bounds_check_indices") && use.user->isBefore(match_.first) &&
          (check == nullptr || check->isBefore(use.user)))
        check = use.user;
    }
    if (check == nullptr || rewriter_.isRetired(check)) return false;
    const Value* rowsPerTable = argument(check, "rows_per_table");
    const auto rows = rewriter_.recipes.integersOf(rowsPerTable, c10::kLong);
    const auto mode = constantInt(argument(check, "bounds_check_mode"));
    const Value* weights = argument(check, "weights");
    const bool fits = rows && constantTensor(rowsPerTable)->dim() == 1 &&
                      rows->size() == batch_.features.size() && std::ranges::min(*rows) >= 0 &&
                      mode >= 0 && mode <= kMaxPlanValue && argument(check, "indices") == ids_ &&
                      argument(check, "offsets") == bounds_ &&
                      (!isGiven(weights) || weights == weights_) &&
                      !isGiven(argument(check, "B_offsets"));
    if (!fits || !becomesFirst(check)) return false;
    slot = BoundsCheck{*mode, isGiven(weights), *rows};
    match_.warnings.insert(match_.warnings.begin(), argument(check, "warning"));
    return true;
  }

  bool takePruning() {
    Node* remap = ids_->node();
    const bool hashes = isOp(remap, "fbgemm::pruned_hashmap_lookup");
    if (!hashes && !isOp(remap, "fbgemm::pruned_array_lookup")) return false;
    const auto starts = rewriter_.recipes.integersOf(remap->input(3), c10::kLong);
    const bool fits = starts && constantTensor(remap->input(3))->dim() == 1 &&
                      starts->size() == batch_.features.size() + 1 && starts->front() >= 0 &&
                      std::ranges::is_sorted(*starts) && remap->input(1) == bounds_;
    if (!fits || !feedsOnlyMatch(ids_) || !becomesFirst(remap)) return false;
    batch_.pruning = hashes ? Pruning::Hash : Pruning::Array;
    batch_.mapStarts = *starts;
    match_.tables.push_back(remap->input(2));
    ids_ = remap->input(0);
    return true;
  }

  // Its inputs are the plan, the order, lists of lengths, values and weights, and the size hint.
  bool takePermute() {
    Node* node = ids_->node();
    if (!isFused(node, "permute_jagged") || !constantString(node->input(0)) || !canAbsorb(node))
      return false;
    auto permute = planOf<JaggedPlan>(node);
    const auto order = rewriter_.recipes.integersOf(node->input(1), c10::kInt);
    const bool fits = permute.layout != JaggedLayout::Segments && permute.flatLengths &&
                      permute.offsets && permute.offsets->kind == ScanKind::Complete &&
                      ids_ == node->output(1) && bounds_ == node->outputs().back() &&
                      (permute.weighted ? weights_ == node->output(2) : !isGiven(weights_)) &&
                      order && order->size() == batch_.features.size() &&
                      std::ranges::min(*order) >= 0 &&
                      (isNone(node->input(5)) || isInt(node->input(5)));
    const auto lengths = listElements(node->input(2));
    const auto ids = listElements(node->input(3));
    const auto weights = listElements(node->input(4));
    if (!fits || !lengths || !ids || !weights) return false;
    batch_.scan = std::exchange(permute.offsets, {});
    batch_.permute = permute;
    batch_.order = *order;
    batch_.sized = isInt(node->input(5));
    if (batch_.sized) match_.size = node->input(5);
    batch_.idParts = add(*ids);
    batch_.boundParts = add(*lengths);
    batch_.weightParts = add(*weights);
    match_.absorbed.insert(node);
    return true;
  }

  bool takeScan() {
    Node* scan = bounds_->node();
    if (!isOp(scan, "recfuse::offsets_1") || !constantString(scan->input(0)) ||
        !listElements(scan->input(1)) || !canAbsorb(scan))
      return false;
    const ScanSpec spec = planOf<OffsetsPlan>(scan).scans[0];
    if (spec.kind != ScanKind::Complete) return false;
    batch_.scan = spec;
    match_.absorbed.insert(scan);
    if (feedsOnlyMatch(scan->input(1))) match_.absorbed.insert(scan->input(1)->node());
    bounds_ = scan->input(1)->node()->input(0);
    // TorchRec flattens lengths that are flat already.
    Node* view = bounds_->node();
    const bool flattens =
        isOp(view, "aten::view") && constantInts(view->input(1)) == std::vector<int64_t>{-1};
    if (flattens && canAbsorb(view) && attempt([&] { return isFlat(view->input(0)); })) {
      match_.absorbed.insert(view);
      bounds_ = view->input(0);
    }
    return true;
  }

  // One user's ids and lengths, repeated for each item.
  void takeTiles() {
    const auto countOf = [&](Value* part) -> Value* {
      Node* tile = part->node();
      const auto counts = isOp(tile, "aten::tile") ? listElements(tile->input(1)) : std::nullopt;
      const bool fits = counts && counts->size() == 1 &&
                        rewriter_.aliases.canMove(tile, match_.first) &&
                        rewriter_.aliases.isUnchangedBetween(part, tile, match_.first) &&
                        attempt([&] { return isFlat(tile->input(0)); });
      return fits ? counts->front() : nullptr;
    };
    std::vector<bool> tiled(batch_.idParts);
    for (size_t i = 0; i < tiled.size(); ++i) {
      const std::array parts{&match_.bags[i], &match_.bags[i + tiled.size()]};
      Value* count = countOf(*parts[0]);
      if (count == nullptr || countOf(*parts[1]) != count ||
          (match_.size != nullptr && match_.size != count))
        continue;
      match_.size = count;
      tiled[i] = true;
      for (Value** part : parts)
        match_.bypassed.push_back(std::exchange(*part, (*part)->node()->input(0))->node());
    }
    if (match_.size != nullptr) batch_.tiled = std::move(tiled);
  }

  bool isFlat(Value* tensor) {
    const auto pieces =
        isCat(tensor->node()) ? listElements(tensor->node()->input(0)) : std::nullopt;
    const auto isOneDimensional = [&](Value* each) { return rewriter_.facts.assumeRank(each, 1); };
    return std::ranges::all_of(pieces.value_or(tensor), isOneDimensional);
  }

  // The pieces of a cat are read where they lie. A cat of one stays: its copy takes the repairs.
  size_t addParts(Value* tensor) {
    Node* cat = tensor->node();
    const auto pieces = isCat(cat) ? listElements(cat->input(0)) : std::nullopt;
    if (!pieces || pieces->size() < 2 ||
        (constantInt(cat->input(1)) != 0 && constantInt(cat->input(1)) != -1) || !canAbsorb(cat) ||
        !attempt([&] { return isFlat(tensor); }))
      return add(tensor);
    match_.absorbed.insert(cat);
    return add(*pieces);
  }

  size_t add(c10::ArrayRef<Value*> parts) {
    match_.bags.insert(match_.bags.end(), parts.begin(), parts.end());
    return parts.size();
  }

  BatchMatch& match_;
  TableBatch& batch_;
  Rewriter& rewriter_;
  Value* ids_;
  Value* bounds_;
  Value* weights_;
};

}  // namespace

std::optional<BatchMatch> matchTableBatch(Node* lookup, Rewriter& rewriter, Remarks* remarks) {
  BatchMatch match{.first = lookup, .lookup = lookup, .absorbed = {lookup}};
  try {
    match.tables = {readTableLayout(lookup, rewriter.recipes, match.batch)};
  } catch (const UnknownLayout& obstacle) {
    if (remarks != nullptr)
      remarks->declined(lookup, "a quantized lookup stays: {}", obstacle.what());
    return std::nullopt;
  }
  StepMatcher(match, rewriter).run();
  return match;
}

bool checkCanPass(Node* node, Rewriter& rewriter) {
  const auto mayBeRepaired = [&](Value* input) { return rewriter.aliases.holdsWritten(input); };
  const bool readsNoElement =
      hasTrait(node, kView | kMeasures) || node->kind() == c10::prim::ListConstruct;
  return node->blocks().empty() && !hasEffect(node) &&
         (readsNoElement || std::ranges::none_of(node->inputs(), mayBeRepaired)) &&
         rewriter.facts.cannotRaise(node);
}

std::vector<Node*> nodesBetween(Node* first, Node* last) {
  std::vector<Node*> nodes;
  for (Node* node = first->next(); node != last; node = node->next()) nodes.push_back(node);
  return nodes;
}

}  // namespace recfuse
