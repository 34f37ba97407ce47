#include "passes/fusions/offsets/scans.h"

#include "ops/core/fused_op.h"

namespace recfuse {
namespace {

// `cumsum` with a zero put in front, before or after it.
class PlainScanMatcher {
 public:
  PlainScanMatcher(Rewriter& rewriter, Remarks& remarks, Node* anchor)
      : rewriter_(rewriter),
        facts_(rewriter.facts),
        remarks_(remarks),
        match_{.offsets = anchor->output(), .anchor = anchor, .nodes = {anchor}} {}

  std::optional<ScanMatch> run() {
    if (!findParts()) return std::nullopt;
    Value* lengths = match_.lengths;
    const auto decline = [&](const char* reason) {
      return remarks_.declined(match_.anchor, "a cumsum stays: {}", reason);
    };
    if (!facts_.assumeDtype(lengths, kIndexDtypes))
      return decline("its input is not known to be int32 or int64");
    if (!runsAlongRows())
      return decline("it is not known to run along the last of one or two dimensions");
    if (zero_ != nullptr && !isZeroColumn())
      return decline("what is put in front is not known to be one zero for each row");
    if (!settleDtypes()) return decline("its result is not known to be int32 or int64");
    for (Node* node : match_.nodes) {
      if (!rewriter_.aliases.canMove(node, match_.anchor))
        return decline("something is written in the middle of it");
    }
    if (dropsLast_ && !facts_.assume(greater(facts_.shape(lengths).numel, number(0)))) {
      return decline("with no lengths it gives one offset, and they may be empty");
    }
    return match_;
  }

 private:
  Value* take(Value* value) { return match_.nodes.emplace_back(value->node())->input(0); }

  // What `node` puts a zero in front of, or null.
  Value* afterZero(Node* node) {
    if (const auto pieces = isCat(node) ? listElements(node->input(0)) : std::nullopt) {
      if (pieces->size() != 2) return nullptr;
      zero_ = pieces->front();
      cat_ = node;
      return pieces->back();
    }
    if (!isOp(node, "aten::pad") && !isOp(node, "aten::constant_pad_nd")) return nullptr;
    const auto fill = jit::toIValue(argument(node, "value"));
    const bool fillsZero = fill && (fill->isNone() || fill->toScalar().equal(0));
    const bool constant = constantString(argument(node, "mode"))
                              .value_or(isOp(node, "aten::pad") ? "" : "constant") == "constant";
    return fillsZero && constant && constantInts(node->input(1)) == std::vector<int64_t>{1, 0}
               ? node->input(0)
               : nullptr;
  }

  static bool isCumsum(const Value* value) {
    return isOp(value->node(), "aten::cumsum") && value->node()->inputs().size() == 3;
  }

  bool findParts() {
    Node* anchor = match_.anchor;
    if (isCumsum(anchor->output())) {
      sums_ = anchor->output();
      match_.lengths = afterZero(anchor->input(0)->node());
      if (match_.lengths != nullptr) take(anchor->input(0));
      return match_.lengths != nullptr;
    }
    const bool subtracts = isOp(anchor, "aten::sub") && anchor->inputs().size() == 3 &&
                           constantInt(anchor->input(2)) == 1;
    Value* value = subtracts ? anchor->input(0) : afterZero(anchor);
    if (value == nullptr) return false;
    const Node* slice = value->node();
    dropsLast_ = !subtracts && isOp(slice, "aten::slice") && isTensor(value) &&
                 (isNone(slice->input(2)) || constantInt(slice->input(2)) == 0) &&
                 constantInt(slice->input(3)) == -1 && constantInt(slice->input(4)) == 1 &&
                 constantInt(slice->input(1)) == 0;
    if (dropsLast_) value = take(value);
    if (!subtracts && isOp(value->node(), "aten::to") && isCumsum(value->node()->input(0)))
      value = take(cast_ = value);
    if (!isCumsum(value)) return false;
    match_.lengths = take(sums_ = value);
    if (subtracts || dropsLast_) match_.spec.kind = ScanKind::Exclusive;
    if (subtracts) subtrahend_ = anchor->input(1);
    return !subtracts || subtrahend_ == match_.lengths;
  }

  bool runsAlongRows() {
    Value* lengths = match_.lengths;
    auto rank = facts_.shape(lengths).knownRank();
    if (!rank && zero_ != nullptr) rank = facts_.shape(zero_).knownRank();
    rank_ = rank.value_or(constantInt(sums_->node()->input(1)) == 1 ? 2 : 1);
    const auto isLast = [&](const Value* dimension) {
      return constantInt(dimension) == -1 || constantInt(dimension) == rank_ - 1;
    };
    return (rank_ == 1 || (rank_ == 2 && match_.spec.kind == ScanKind::Complete)) &&
           isLast(sums_->node()->input(1)) && (cat_ == nullptr || isLast(cat_->input(1))) &&
           facts_.assumeRank(lengths, rank_);
  }

  bool isZeroColumn() {
    const auto constant = constantTensor(zero_);
    const bool zeros =
        constant ? !constant->any().item<bool>() && rewriter_.recipes.relyOnElements(*constant)
                 : isOp(zero_->node(), "aten::zeros") || isOp(zero_->node(), "aten::new_zeros");
    const Shape shape = facts_.shape(zero_);
    return zeros && !rewriter_.aliases.isWritten(zero_) && shape.knownRank() == rank_ &&
           asNumber(shape.sizes.back()) == 1 &&
           (rank_ == 1 || facts_.assume(equal(shape.sizes[0], facts_.size(match_.lengths, 0))));
  }

  bool settleDtypes() {
    Value* lengths = match_.lengths;
    const bool namesDtype = !isNone(sums_->node()->input(2));
    if (cast_ != nullptr && facts_.castTarget(cast_->node()) == nullptr) return false;
    // Wide sums that are cast back wrap as sums of the input's own dtype do.
    if (cast_ != nullptr && !namesDtype && facts_.haveSameDtype(cast_, lengths) &&
        (zero_ == nullptr || facts_.haveSameDtype(zero_, lengths))) {
      return true;
    }
    const auto summed = namesDtype ? facts_.settledDtype(sums_) : c10::kLong;
    const auto kept = cast_ != nullptr ? facts_.settledDtype(cast_) : summed;
    if (!summed || !kept || !isIndexType(*summed) || !isIndexType(*kept)) return false;
    match_.spec.castBefore = *summed == c10::kInt ? summed : kept;
    match_.spec.castAfter = kept;
    if (zero_ != nullptr && !facts_.assumeDtype(zero_, kIndexDtypes)) return false;
    if (*kept == c10::kLong || sums_ == match_.offsets) return true;
    // int32 sums take on the dtype of what they are joined with.
    if (subtrahend_ != nullptr) return facts_.settledDtype(subtrahend_) == c10::kInt;
    if (zero_ != nullptr) match_.spec.castAfter = facts_.settledDtype(zero_);
    return match_.spec.castAfter.has_value();
  }

  Rewriter& rewriter_;
  Facts& facts_;
  Remarks& remarks_;
  ScanMatch match_;
  Value* sums_ = nullptr;
  Value* cast_ = nullptr;
  Value* zero_ = nullptr;
  Value* subtrahend_ = nullptr;
  Node* cat_ = nullptr;
  bool dropsLast_ = false;
  int64_t rank_ = 0;
};

std::optional<ScanMatch> matchCore(Node* anchor, Rewriter& rewriter, Remarks& remarks) {
  if (anchor->outputs().size() != 1 || !isTensor(anchor->output()) || anchor->inputs().empty())
    return std::nullopt;
  ScanMatch match{.lengths = anchor->input(0),
                  .offsets = anchor->output(),
                  .anchor = anchor,
                  .nodes = {anchor}};
  if (isFbgemmScan(anchor)) {
    const std::string_view name = nameOf(anchor);
    match.spec.kind = name.ends_with("complete_cumsum")    ? ScanKind::Complete
                      : name.ends_with("exclusive_cumsum") ? ScanKind::Exclusive
                                                           : ScanKind::Inclusive;
  } else if (isOp(anchor, "fb::lengths_to_offsets")) {
    const auto hasLast = constantBool(anchor->input(1));
    if (!hasLast)
      return remarks.declined(anchor, "a scan stays: include_last_offset is not a constant");
    match.spec = {*hasLast ? ScanKind::Complete : ScanKind::Exclusive, ScanRules::Fb};
  } else if (isOp(anchor, "recfuse::offsets_1")) {
    match.lengths = anchor->input(1)->node()->input(0);
    match.spec = planOf<OffsetsPlan>(anchor).scans[0];
  } else {
    return PlainScanMatcher(rewriter, remarks, anchor).run();
  }
  return match;
}

bool isCast(const Node* node) {
  return node != nullptr && (isOp(node, "aten::to") || isOp(node, "aten::type_as"));
}

}  // namespace

std::optional<ScanMatch> matchScan(Node* anchor, Rewriter& rewriter, Remarks* remarks) {
  Remarks ignored;
  Remarks& out = remarks != nullptr ? *remarks : ignored;
  auto match = rewriter.facts.tentatively([&] { return matchCore(anchor, rewriter, out); });
  if (!match) return std::nullopt;
  const auto dtypeOf = [&](Node* cast) -> std::optional<c10::ScalarType> {
    const auto dtype = rewriter.facts.settledCast(cast);
    if (!dtype)
      return out.declined(
          cast,
          "a cast stays beside its scan: its dtype or device is not known (samples may tell)");
    if (rewriter.aliases.canMove(cast, anchor) || cast->isAfter(anchor)) return dtype;
    return out.declined(cast, "a cast stays beside its scan: something is written between them");
  };
  ScanSpec& spec = match->spec;
  if (Node* cast = match->lengths->node();
      isCast(cast) && rewriter.aliases.isUnchangedBetween(match->lengths, cast, anchor)) {
    const auto dtype = rewriter.facts.tentatively([&] {
      const auto own = dtypeOf(cast);
      // Two casts in a row are one only if the second changes nothing.
      return !spec.castBefore || spec.castBefore == own ? own : std::nullopt;
    });
    if (dtype) {
      spec.castBefore = dtype;
      match->lengths = cast->input(0);
      match->nodes.push_back(cast);
    }
  }
  Node* cast = onlyUser(match->offsets);
  const bool hasOwnDtype = !spec.castAfter || spec.castAfter == spec.castBefore;
  if (isCast(cast) && cast->input(0) == match->offsets &&
      cast->owningBlock() == anchor->owningBlock() && hasOwnDtype) {
    if (const auto dtype = dtypeOf(cast)) {
      spec.castAfter = dtype;
      match->offsets = cast->output();
      match->nodes.push_back(cast);
    }
  }
  return match;
}

std::optional<ScanMatch> findScanOf(Value* lengths, Node* maker, Rewriter& rewriter) {
  // A spelling's last node is a few steps from its input.
  constexpr int kMaxSteps = 5;
  std::vector<Value*> frontier{lengths};
  for (int step = 0; step < kMaxSteps; ++step) {
    for (const Value* value : std::exchange(frontier, {})) {
      for (const jit::Use& use : value->uses()) {
        Node* user = use.user;
        if (user->outputs().size() != 1 || !rewriter.aliases.nothingVisibleBetween(maker, user))
          continue;
        auto match = rewriter.facts.tentatively([&] {
          const auto scan = matchScan(user, rewriter);
          const bool fits = scan && scan->lengths == lengths &&
                            rewriter.aliases.isUnchangedBetween(lengths, maker, user);
          return fits ? scan : std::nullopt;
        });
        if (match) return match;
        if (isCast(user) || isOp(user, "aten::cumsum") || listElements(user->output()))
          frontier.push_back(user->output());
      }
    }
  }
  return std::nullopt;
}

Value* summedMatrixOf(Value* list, Facts& facts) {
  Node* tolist = list->node();
  if (tolist->kind() != c10::prim::tolist || makerOfList(list, tolist) == nullptr) return nullptr;
  Node* sum = tolist->input(0)->node();
  if (!isOp(sum, "aten::sum") || onlyUser(tolist->input(0)) != tolist ||
      isGiven(argument(sum, "dtype")) || constantBool(argument(sum, "keepdim")) != false) {
    return nullptr;
  }
  const auto dims = constantInts(sum->input(1));
  const bool alongRows = dims == std::vector<int64_t>{1} || dims == std::vector<int64_t>{-1};
  return alongRows && facts.shape(sum->input(0)).knownRank() == 2 ? sum->input(0) : nullptr;
}

bool areSameMatrix(Value* a, Value* b, Facts& facts) {
  if (a == b) return true;
  const auto rowsOf = [&](Value* view) {
    const Shape shape = facts.shape(view);
    return isOp(view->node(), "aten::view") && shape.knownRank() == 2 ? asNumber(shape.sizes[0])
                                                                      : std::nullopt;
  };
  return rowsOf(a) > 0 && rowsOf(a) == rowsOf(b) && a->node()->input(0) == b->node()->input(0);
}

}  // namespace recfuse
