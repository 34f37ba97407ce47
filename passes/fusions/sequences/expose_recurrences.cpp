// Before:  sorted, order = sort(lengths, descending);  data, sizes = pack(x[order], sorted)
//          out, h = gru(data, sizes, h0[:, order], ...);  y = pad(out, sizes)[inverse(order)]
// After:   y, h = recfuse::packed_gru(x, lengths, h0, ...)
// When:    each result is put back in the order of the request, as nn.GRU, nn.LSTM and
//          pad_packed_sequence do. Sorting mixes the rows, so no row program could hold the calls.
#include <algorithm>

#include "passes/fusions/fusions.h"

namespace recfuse {
namespace {

// Tracing passes a size through a tensor, and moves indices to the device that they are on.
Value* plain(Value* value) {
  static const Names kPassesOn{"aten::Int", "aten::ScalarImplicit", "prim::NumToTensor"};
  Node* node = value->node();
  const bool keeps = kPassesOn.contains(nameOf(node)) ||
                     (isOp(node, "aten::to") &&
                      (argument(node, "device") != nullptr || argument(node, "dtype") != nullptr) &&
                      (!isGiven(argument(node, "dtype")) ||
                       constantInt(argument(node, "dtype")) == static_cast<int64_t>(c10::kLong)));
  return keeps ? plain(node->input(0)) : value;
}

class RecurrenceMatch {
 public:
  RecurrenceMatch(Node* recurrence, Rewriter& rewriter)
      : recurrence_(recurrence), rewriter_(rewriter) {}

  bool find() {
    pack_ = recurrence_->input(0)->node();
    if (!isOp(pack_, "aten::_pack_padded_sequence") || recurrence_->input(1) != pack_->output(1) ||
        drawsRandom(recurrence_) || !constantBool(pack_->input(2)))
      return false;
    rows_ = *constantBool(pack_->input(2)) ? 0 : 1;
    sort_ = pack_->input(1)->node();
    if (!isOp(sort_, "aten::sort") || pack_->input(1) != sort_->output(0) ||
        sort_->owningBlock() != recurrence_->owningBlock() ||
        constantBool(argument(sort_, "descending")) != true || !isSorted(pack_->input(0), rows_) ||
        !rewriter_.aliases.isUnchangedBetween(lengths(), sort_, recurrence_))
      return false;
    const auto several = listElements(recurrence_->input(2));
    starts_ = several ? several->vec() : std::vector{recurrence_->input(2)};
    const auto isStart = [&](Value* start) {
      return (isOp(start->node(), "aten::zeros") && !rewriter_.aliases.isWritten(start)) ||
             isSorted(start, 1);
    };
    const auto isUnsorted = [&](Value* state) { return isOnlyUnsorted(state, 1); };
    const auto isMeasured = [&](const jit::Use& use) {
      return use.user == recurrence_ || use.user == pad_ || isOp(use.user, "prim::device") ||
             (use.user->input(0) == pack_->output(0)
                  ? measuresColumns(use.user)
                  : countsRows(use.user) || countsPositions(use.user));
    };
    return std::ranges::all_of(starts_, isStart) &&
           std::ranges::all_of(recurrence_->outputs().slice(1), isUnsorted) && findPad() &&
           std::ranges::all_of(pack_->output(0)->uses(), isMeasured) &&
           std::ranges::all_of(pack_->output(1)->uses(), isMeasured);
  }

  void rewrite() {
    Value* input = pack_->input(0)->node()->input(0);
    const bool stopsAtLongest = pad_ != nullptr && countsPositions(plain(pad_->input(4))->node());
    const Builder here(recurrence_);
    const auto starts = c10::fmap(starts_, [](Value* start) {
      return isOp(start->node(), "aten::zeros") ? start : start->node()->input(0);
    });
    const auto named = [&](const char* name) { return argument(recurrence_, name); };
    Node* packed = here.node(
        isOp(recurrence_, "aten::gru") ? "recfuse::packed_gru" : "recfuse::packed_lstm",
        {input, lengths(), isOp(recurrence_, "aten::gru") ? starts[0] : here.tensors(starts),
         named("params"), named("has_biases"), named("num_layers"), named("bidirectional"),
         pack_->input(2),
         here.constant(pad_ != nullptr ? *jit::toIValue(pad_->input(3)) : IValue(0)),
         pad_ != nullptr && !stopsAtLongest ? totalLength(here) : here.constant(-1)},
        std::vector<TypePtr>(recurrence_->outputs().size(), c10::TensorType::get()));
    for (size_t i = 1; i < packed->outputs().size(); ++i)
      replaceUsers(recurrence_->output(i), packed->output(i));
    if (pad_ != nullptr) {
      Value* padded = packed->output(0);
      if (stopsAtLongest) {
        padded = tensorOp(here, "aten::narrow",
                          {padded, here.constant(1 - rows_), here.constant(0), longest(here)});
        padded = tensorOp(here, "aten::contiguous", {padded, here.constant(0)});
      }
      replaceUsers(pad_->output(0), padded);
      replaceUsers(pad_->output(1),
                   tensorOp(here, "aten::clone", {lengths(), here.constant(IValue())}));
      rewriter_.retire(pad_);
    }
    replaceMeasures(input);
    rewriter_.remarks.applied(recurrence_, "took a packed {} for one call", nameOf(recurrence_));
    for (Value* sorted : starts_) rewriter_.retire(sorted->node());
    rewriter_.retire(
        {recurrence_, recurrence_->input(2)->node(), pack_, pack_->input(0)->node(), sort_});
    retireIndices(sort_->output(1));
  }

 private:
  static Value* tensorOp(const Builder& here, const char* name, c10::ArrayRef<Value*> inputs) {
    return here.op(name, inputs, c10::TensorType::get());
  }
  Value* lengths() const { return sort_->input(0); }
  Value* longest(const Builder& here) const {
    return here.op("aten::Int", tensorOp(here, "aten::max", lengths()), c10::IntType::get());
  }

  bool isOrder(Value* value) const { return plain(value) == sort_->output(1); }
  bool isSorted(Value* value, int64_t dimension) const {
    Node* node = value->node();
    return isOp(node, "aten::index_select") && node->owningBlock() == recurrence_->owningBlock() &&
           constantInt(node->input(1)) == dimension && isOrder(node->input(2)) &&
           !rewriter_.aliases.isWritten(value) &&
           rewriter_.aliases.isUnchangedBetween(node->input(0), node, recurrence_);
  }

  // empty_like(order).scatter_(0, order, arange(order.numel()))
  bool isInverse(Value* given, Node* reader) const {
    Value* value = plain(given);
    const std::vector<Node*>& writers = rewriter_.aliases.writersOf(value);
    if (writers.size() != 1 || !isOp(writers[0], "aten::scatter_") ||
        writers[0]->inputs().size() != 4)
      return false;
    Node* scatter = writers[0];
    Node* empty = scatter->input(0)->node();
    Node* count = scatter->input(3)->node();
    if (!isOp(empty, "aten::empty_like") || !isOp(count, "aten::arange")) return false;
    Node* size = plain(argument(count, "end"))->node();
    const Value* start = argument(count, "start");
    return (value == scatter->output() || value == empty->output()) && scatter->isBefore(reader) &&
           scatter->owningBlock() == recurrence_->owningBlock() && isOrder(empty->input(0)) &&
           constantInt(scatter->input(1)) == 0 && isOrder(scatter->input(2)) &&
           isOp(size, "aten::numel") && isOrder(size->input()) &&
           argument(count, "step") == nullptr && (start == nullptr || constantInt(start) == 0);
  }

  bool isOnlyUnsorted(Value* value, int64_t dimension) const {
    return std::ranges::all_of(value->uses(), [&](const jit::Use& use) {
      Node* user = use.user;
      const auto indices = isOp(user, "aten::index") ? listElements(user->input(1)) : std::nullopt;
      const bool picks =
          indices ? dimension == 0 && indices->size() == 1 && isInverse(indices->front(), user)
                  : isOp(user, "aten::index_select") && constantInt(user->input(1)) == dimension &&
                        isInverse(user->input(2), user);
      return use.offset == 0 && picks &&
             (value->uses().size() == 1 || !rewriter_.aliases.isWritten(user->output()));
    });
  }

  // Of the packed data.
  static bool measuresColumns(Node* node) {
    return isOp(node, "prim::dtype") || isOp(node, "aten::dim") ||
           (isOp(node, "aten::size") && constantInt(argument(node, "dim")) == -1);
  }
  // Of the packed sizes.
  bool countsRows(Node* node) const {
    return isOp(node, "aten::select") && node->input(0) == pack_->output(1) &&
           constantInt(node->input(1)) == 0 && constantInt(node->input(2)) == 0;
  }
  bool countsPositions(Node* node) const {
    return isOp(node, "aten::size") && node->input(0) == pack_->output(1) &&
           constantInt(argument(node, "dim")) == 0;
  }

  bool findPad() {
    if (!recurrence_->output(0)->hasUses()) return true;
    pad_ = onlyUser(recurrence_->output(0));
    if (pad_ == nullptr || !isOp(pad_, "aten::_pad_packed_sequence") ||
        pad_->input(1) != pack_->output(1))
      return false;
    Node* total = plain(pad_->input(4))->node();
    const bool isKnownEarly = constantInt(total->output(0)) > 0 || countsPositions(total) ||
                              (isOp(total, "aten::size") && constantInt(argument(total, "dim")) &&
                               total->input(0)->node()->isBefore(recurrence_) &&
                               !rewriter_.aliases.isReshaped(total->input(0)));
    return isKnownEarly && pad_->owningBlock() == recurrence_->owningBlock() &&
           constantBool(pad_->input(2)) == (rows_ == 0) && jit::toIValue(pad_->input(3)) &&
           isOnlyUnsorted(pad_->output(0), rows_) && isOnlyUnsorted(pad_->output(1), 0);
  }

  Value* totalLength(const Builder& here) const {
    Value* total = plain(pad_->input(4));
    if (const auto known = constantInt(total)) return here.constant(*known);
    Node* size = total->node();
    return here.op("aten::size", {size->input(0), here.constant(*constantInt(size->input(1)))},
                   c10::IntType::get());
  }

  void replaceUsers(Value* sorted, Value* inOrder) {
    for (const jit::Use& use : sorted->uses()) {
      rewriter_.replace(use.user->output(), inOrder);
      rewriter_.retire(use.user);
    }
  }

  void replaceMeasures(Value* input) {
    for (Value* packed : pack_->outputs()) {
      for (const jit::Use& use : jit::use_list(packed->uses())) {
        Node* user = use.user;
        const Builder here(user);
        if (countsRows(user)) {
          Value* rows = here.op("aten::size", {lengths(), here.constant(0)}, c10::IntType::get());
          rewriter_.replace(user->output(), tensorOp(here, "prim::NumToTensor", rows));
          rewriter_.retire(user);
        } else if (countsPositions(user)) {
          Value* most = tensorOp(here, "aten::max", lengths());
          Value* count = here.op("aten::Int", most, c10::IntType::get());
          rewriter_.replace(user->output(), count);
          rewriter_.retire({user, count->node(), most->node()});
          retireIndices(count);
        } else if (isOp(user, "aten::dim")) {
          Value* rank = here.op("aten::dim", input, c10::IntType::get());
          rewriter_.replace(user->output(),
                            here.op("aten::sub", {rank, here.constant(1)}, c10::IntType::get()));
          rewriter_.retire(user);
        } else if (user != recurrence_ && user != pad_) {
          user->replaceInput(0, packed->offset() == 0 ? input : lengths());
        }
      }
    }
  }

  // What only serves the sorting. It stays if anything else needs it.
  void retireIndices(Value* value) {
    static const Names kOfIndices{"aten::Int",           "aten::ScalarImplicit", "aten::arange",
                                  "aten::empty_like",    "aten::numel",          "aten::to",
                                  "prim::ListConstruct", "prim::NumToTensor",    "prim::device"};
    for (const jit::Use& use : value->uses()) {
      if (isOp(use.user, "aten::scatter_") && isInverse(use.user->output(), recurrence_)) {
        const auto goes = [&](const jit::Use& each) {
          return each.user == use.user || leadsOnlyToRetired(each.user);
        };
        if (std::ranges::all_of(use.user->input(0)->uses(), goes) && leadsOnlyToRetired(use.user))
          rewriter_.retire(use.user);
      } else if (!kOfIndices.contains(nameOf(use.user)) || rewriter_.isRetired(use.user)) {
        continue;
      } else {
        rewriter_.retire(use.user);
      }
      retireIndices(use.user->output());
    }
  }

  bool leadsOnlyToRetired(Node* node) const {
    const bool passesOn = isOp(node, "aten::to") || isOp(node, "aten::scatter_") ||
                          node->kind() == c10::prim::ListConstruct;
    return passesOn ? std::ranges::all_of(
                          node->output()->uses(),
                          [&](const jit::Use& use) { return leadsOnlyToRetired(use.user); })
                    : rewriter_.isRetired(node);
  }

  Node* recurrence_;
  Rewriter& rewriter_;
  Node* sort_ = nullptr;
  Node* pack_ = nullptr;
  Node* pad_ = nullptr;
  int64_t rows_ = 0;
  std::vector<Value*> starts_;
};

}  // namespace

void exposeRecurrences(Rewriter& rewriter) {
  if (!rewriter.settings.makesRowPrograms()) return;
  rewriter.tryEach([&](Node* node) {
    if ((!isOp(node, "aten::gru") && !isOp(node, "aten::lstm")) ||
        argument(node, "batch_sizes") == nullptr)
      return false;
    RecurrenceMatch match(node, rewriter);
    if (!match.find()) return false;
    rewriter.facts.assumptions().assumeDevice();
    match.rewrite();
    return true;
  });
}

}  // namespace recfuse
