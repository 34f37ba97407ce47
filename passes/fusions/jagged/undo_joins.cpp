// Before:  ids = cat([a, b, c]);  x, y, z = ids.split([numel(a), numel(b), numel(c)])
//          ids[: numel(a) + numel(b)]
//          l, m, n = cat([la, lb, lc]).view(3, -1).unbind()   # or the unbind of its scan
// After:   a, b, c;  cat([a, b]);  la, lb, lc                 # no node or size for each feature
// When:    the pieces are contiguous vectors of one dtype that nothing changes, the cat is cut
//          where they meet, and no window on it is returned. If FBGEMM repairs a window, the
//          pieces of it that are read afterwards stay views of it.
#include <algorithm>

#include "ops/offsets/scan_plan.h"
#include "passes/analysis/writes.h"
#include "passes/fusions/fusions.h"
#include "passes/fusions/jagged/features.h"

namespace recfuse {
namespace {

// The pieces from `first` up to `end`.
struct Window {
  Value* value;
  size_t first;
  size_t end;
  Node* scan = nullptr;  // if it is that scan of them
  bool stays = false;    // it is the cat itself
  // The repaired window through which it must be read.
  Window* within = nullptr;
  Value* joined = nullptr;
  Node* pieces = nullptr;
};

class JoinUndoer {
 public:
  JoinUndoer(Rewriter& rewriter, Node* cat, c10::ArrayRef<Value*> pieces)
      : rewriter_(rewriter), facts_(rewriter.facts), cat_(cat), pieces_(pieces.vec()) {}

  bool run() {
    if (!std::ranges::all_of(pieces_, [&](Value* piece) { return isPlainVector(piece); }))
      return false;
    const auto isPart = [&](const Window& window) { return !window.stays; };
    if (!findWindows(cat_->output()) || std::ranges::none_of(windows_, isPart) ||
        !std::ranges::all_of(windows_, [&](Window& window) { return canPart(window); }))
      return false;
    std::vector<Value*> fresh;
    for (Window& window : windows_)
      fresh.push_back(window.value->hasUses() ? valueOf(window) : window.value);
    for (size_t i = 0; i < fresh.size(); ++i) {
      if (fresh[i] != windows_[i].value) rewriter_.replace(windows_[i].value, fresh[i]);
    }
    rewriter_.remarks.applied(cat_, "read {} pieces of a cat where they came from", pieces_.size());
    rewriter_.retire(cuts_);
    rewriter_.retire(cat_);
    return true;
  }

 private:
  bool isPlainVector(Value* piece) {
    return facts_.assumeRank(piece, 1) && facts_.haveSameDtype(piece, pieces_[0]) &&
           facts_.isContiguous(piece) && facts_.isOnModelDevice(piece) &&
           keepsElements(piece, rewriter_.aliases, facts_);
  }

  // Each is a sum of all the sizes before it, so they are made only for a cat that is cut.
  const std::vector<LinearSum>& starts() {
    if (!starts_.empty()) return starts_;
    starts_ = {number(0)};
    for (Value* piece : pieces_) starts_.push_back(starts_.back() + facts_.shape(piece).numel);
    return starts_;
  }

  // Where the samples allow it, the guard makes a bound fall between two pieces.
  std::optional<size_t> pieceAt(const LinearSum& start, size_t from) {
    const auto known = std::find(starts().begin() + static_cast<int64_t>(from), starts().end(),
                                 facts_.assumptions().resolve(start));
    if (known != starts().end()) return known - starts().begin();
    // Lengths are cut at multiples of the batch.
    for (size_t i = from; i < starts().size(); ++i) {
      if (isMultiple(start, facts_.shape(pieces_[0]).numel, static_cast<int64_t>(i), facts_))
        return areEven() ? std::optional(i) : std::nullopt;
    }
    return std::nullopt;
  }

  bool areEven() {
    return std::ranges::all_of(pieces_, [&](Value* piece) {
      return facts_.assume(equal(facts_.shape(piece).numel, facts_.shape(pieces_[0]).numel));
    });
  }

  bool findWindows(Value* whole) {
    bool isRead = false;
    const bool fits = std::ranges::all_of(whole->uses(), [&](const jit::Use& use) {
      Node* user = use.user;
      const bool cuts = use.offset == 0 &&
                        (isSplit(user) || isOp(user, "aten::slice") || isOp(user, "aten::view"));
      if (!cuts) return isRead = true;
      if (cuts_.emplace_back(user)->owningBlock() != cat_->owningBlock()) return false;
      if (!isOp(user, "aten::view")) return isSplit(user) ? takeSplit(user) : takeSlice(user);
      if (!facts_.cannotRaise(user)) return false;
      const Sizes sizes = facts_.shape(user->output()).sizes;
      if (sizes.size() == 1) return findWindows(user->output());
      return sizes.size() == 2 && asNumber(sizes[0]) == std::ssize(pieces_) && areEven() &&
             takeRows(user->output(), nullptr);
    });
    if (isRead) windows_.push_back({.value = whole, .end = pieces_.size(), .stays = true});
    return fits;
  }

  Node* unpackOf(Node* maker) {
    Node* unpack = onlyUser(maker->output());
    return unpack != nullptr && unpack->kind() == c10::prim::ListUnpack ? cuts_.emplace_back(unpack)
                                                                        : nullptr;
  }

  bool takeSplit(Node* split) {
    const auto sizes = listElements(split->input(1));
    Node* unpack = unpackOf(split);
    if (!sizes || unpack == nullptr || sizes->size() != unpack->outputs().size() ||
        constantInt(split->input(2)) != 0)
      return false;
    size_t first = 0;
    for (Value* output : unpack->outputs()) {
      const auto end =
          pieceAt(starts()[first] + facts_.integer((*sizes)[output->offset()]), first + 1);
      if (!end) return false;
      windows_.push_back({output, std::exchange(first, *end), *end});
    }
    return first == pieces_.size();
  }

  bool takeSlice(Node* slice) {
    if (constantInt(slice->input(1)) != 0 || constantInt(slice->input(4)) != 1 ||
        !isInt(slice->input(2)) || !isInt(slice->input(3)))
      return false;
    const auto first = pieceAt(facts_.integer(slice->input(2)), 0);
    const auto end = first ? pieceAt(facts_.integer(slice->input(3)), *first + 1) : std::nullopt;
    if (end) windows_.push_back({slice->output(), *first, *end});
    return end.has_value();
  }

  Node* scanOfRows(Node* list) {
    Node* scan = list->kind() == c10::prim::ListConstruct ? onlyUser(list->output()) : nullptr;
    if (scan == nullptr || !isOp(scan, "recfuse::offsets_1") || !constantString(scan->input(0)))
      return nullptr;
    const ScanSpec spec = planOf<OffsetsPlan>(scan).scans[0];
    const bool goesByRows = spec.kind == ScanKind::Complete && spec.rules == ScanRules::Fbgemm &&
                            !rewriter_.aliases.isWritten(scan->output()) &&
                            facts_.assumeDtype(list->input(0), kIndexDtypes);
    return goesByRows ? scan : nullptr;
  }

  bool takeRows(Value* matrix, Node* scan) {
    return std::ranges::all_of(matrix->uses(), [&](const jit::Use& use) {
      Node* user = cuts_.emplace_back(use.user);
      if (user->owningBlock() != cat_->owningBlock()) return false;
      if (Node* next = scan == nullptr ? scanOfRows(user) : nullptr)
        return takeRows(next->output(), cuts_.emplace_back(next));
      Node* unpack =
          isOp(user, "aten::unbind") && constantInt(user->input(1)) == 0 ? unpackOf(user) : nullptr;
      if (unpack == nullptr || unpack->outputs().size() != pieces_.size()) return false;
      for (Value* row : unpack->outputs())
        windows_.push_back({row, row->offset(), row->offset() + 1, scan});
      return true;
    });
  }

  bool canPart(Window& window) {
    const Aliases& aliases = rewriter_.aliases;
    if (aliases.escapes(window.value) || aliases.layoutIsRead(window.value)) return false;
    if (window.scan != nullptr) return aliases.writersOf(cat_->output()).empty();
    return std::ranges::all_of(aliases.writersOf(window.value), [&](Node* writer) {
      if (!isOp(writer, "fbgemm::bounds_check_indices")) return false;
      const auto repaired =
          std::ranges::find(windows_, argument(writer, "indices"), &Window::value);
      if (repaired == windows_.end() ||
          aliases.mayAlias(argument(writer, "offsets"), window.value) ||
          aliases.mayAlias(argument(writer, "warning"), window.value))
        return false;
      const auto readsFirst = [&](const jit::Use& use) {
        return use.user->isBefore(writer) && !mayReturnPartOf(use.user, use.offset);
      };
      if (repaired->value == window.value || repaired->end <= window.first ||
          window.end <= repaired->first || std::ranges::all_of(window.value->uses(), readsFirst))
        return true;
      const bool isRepaired = std::ranges::any_of(window.value->uses(), repairs);
      const bool hasOneHolder = window.within == nullptr || window.within == &*repaired;
      window.within = &*repaired;
      return window.end == window.first + 1 && !window.stays && !isRepaired && hasOneHolder;
    });
  }

  static bool repairs(const jit::Use& use) { return hasTrait(use.user, kRepairs); }

  Value* valueOf(Window& window) const {
    if (window.stays) return window.value;
    const auto own = c10::ArrayRef(pieces_).slice(window.first, window.end - window.first);
    if (window.scan != nullptr) {
      const Builder here(window.scan);
      return here.op(nameOf(window.scan), {window.scan->input(0), here.tensors(own)},
                     c10::TensorType::get());
    }
    if (window.within != nullptr)
      return piecesOf(*window.within)->output(window.first - window.within->first);
    if (own.size() == 1 && std::ranges::none_of(window.value->uses(), repairs)) return own[0];
    const Builder here(cat_);
    if (window.joined == nullptr)
      window.joined =
          here.op("aten::cat", {here.tensors(own), here.constant(0)}, c10::TensorType::get());
    return window.joined;
  }

  Node* piecesOf(Window& window) const {
    if (window.pieces != nullptr) return window.pieces;
    const auto own = c10::ArrayRef(pieces_).slice(window.first, window.end - window.first);
    Value* whole = window.stays ? cat_->output() : valueOf(window);
    const Builder here(whole->node()->next());
    Value* sizes = here.op("recfuse::element_counts", here.tensors(own), c10::ListType::ofInts());
    Value* list =
        here.op("aten::split", {whole, sizes, here.constant(0)}, c10::ListType::ofTensors());
    return window.pieces = here.node("prim::ListUnpack", list,
                                     std::vector<TypePtr>(own.size(), c10::TensorType::get()));
  }

  Rewriter& rewriter_;
  Facts& facts_;
  Node* cat_;
  std::vector<Value*> pieces_;
  std::vector<LinearSum> starts_;
  std::vector<Window> windows_;
  std::vector<Node*> cuts_;
};

}  // namespace

void undoJoins(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    const auto pieces = isCat(node) ? listElements(node->input(0)) : std::nullopt;
    const int64_t dimension = pieces ? constantInt(node->input(1)).value_or(1) : 1;
    return (dimension == 0 || dimension == -1) && !pieces->empty() &&
           JoinUndoer(rewriter, node, *pieces).run();
  });
}

}  // namespace recfuse
