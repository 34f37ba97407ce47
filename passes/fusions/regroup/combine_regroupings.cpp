#include "passes/fusions/regroup/combine_regroupings.h"

#include <algorithm>
#include <numeric>

#include "ops/core/fused_op.h"
#include "passes/fusions/rows/row_nodes.h"

namespace recfuse {
namespace {

bool staysWithin(Value* value, const Regrouping& reader, std::unordered_set<const Node*>& seen) {
  if (reader.makes(value)) return true;
  return std::ranges::all_of(value->uses(), [&](const jit::Use& use) {
    if (!reader.absorbed.contains(use.user)) return false;
    return !seen.insert(use.user).second ||
           std::ranges::all_of(use.user->outputs(),
                               [&](Value* output) { return staysWithin(output, reader, seen); });
  });
}

// Widening a lookup's halves to float32 rounds nothing, so a second cast may replace it.
bool widensLookup(const RegroupSource& source) {
  const auto table = lookupBehind(source.tensor) != nullptr
                         ? constantTensor(source.tensor->node()->input(0))
                         : std::nullopt;
  return source.spec.cast == c10::kFloat && table && isKernelFloat(table->scalar_type());
}

// torch's kernels choose their order of summation, and their vector code, by strides and addresses.
bool mayRoundByLayout(const Value* value) {
  return std::ranges::any_of(value->uses(), [](const jit::Use& use) {
    return use.user->kind().is_aten() && !hasTrait(use.user, kMeasures) &&
           !hasRowTrait(use.user, rows::kCounts | rows::kJoins | rows::kPassesOn);
  });
}

class Combiner {
 public:
  Combiner(std::list<Regrouping>& all, Rewriter& rewriter)
      : all_(all),
        remarks_(rewriter.remarks),
        facts_(rewriter.facts),
        aliases_(rewriter.aliases),
        exact_(rewriter.settings.exact) {}

  void run() {
    while (combineOnePair()) {
    }
    for (Regrouping& regrouping : all_) {
      facts_.tentatively([&] { return takeCasts(regrouping); });
      for (size_t i = regrouping.results.size(); i-- > 0;)
        facts_.tentatively([&] { return takeSplit(regrouping, i); });
      facts_.tentatively([&] { return takeCasts(regrouping); });
    }
  }

 private:
  bool combineOnePair() {
    std::unordered_map<const Value*, std::list<Regrouping>::iterator> firstReader;
    std::unordered_map<const Value*, std::list<Regrouping>::iterator> maker;
    for (auto each = all_.begin(); each != all_.end(); ++each) {
      std::unordered_set<const Regrouping*> tried{&*each};
      for (const RegroupSource& source : each->sources) {
        const auto sibling = firstReader.try_emplace(source.tensor, each).first->second;
        if (tried.insert(&*sibling).second &&
            facts_.tentatively([&] { return merge(*sibling, *each); }))
          return all_.erase(each), true;
        const auto inner = maker.find(source.tensor);
        if (inner != maker.end() && tried.insert(&*inner->second).second &&
            facts_.tentatively([&] { return compose(*each, *inner->second); })) {
          return all_.erase(inner->second), true;
        }
      }
      for (const Value* result : each->results) maker[result] = each;
    }
    return false;
  }

  // After their casts.
  bool haveOneDtype(const std::vector<RegroupSource>& sources) {
    const auto dtypeOf = [&](const RegroupSource& source) {
      return source.spec.cast ? source.spec.cast : facts_.settledDtype(source.tensor);
    };
    return std::ranges::all_of(sources, [&](const RegroupSource& source) {
      if (!source.spec.cast && !sources[0].spec.cast)
        return facts_.haveSameDtype(source.tensor, sources[0].tensor);
      return dtypeOf(source) == dtypeOf(sources[0]);
    });
  }

  bool canReadAt(const Regrouping& regrouping, Node* place) const {
    const auto exists = [&](const Value* value) {
      return value == nullptr || value->node()->kind() == c10::prim::Param ||
             value->node()->isBefore(place);
    };
    return aliases_.nothingVisibleBetween(regrouping.anchor, place) &&
           std::ranges::all_of(regrouping.sources, [&](const RegroupSource& source) {
             return exists(source.tensor) && exists(source.repeat) &&
                    aliases_.isUnchangedBetween(source.tensor, regrouping.anchor, place);
           });
  }

  bool canRunAt(const Regrouping& regrouping, Node* place) const {
    const auto canWait = [&](const Value* result) {
      return std::ranges::all_of(result->uses(), [&](const jit::Use& use) {
        return use.user->isAfter(place) && !isAbsorbed(use.user);
      });
    };
    return canReadAt(regrouping, place) &&
           (place->isBefore(regrouping.anchor) || std::ranges::all_of(regrouping.results, canWait));
  }

  // The two share a source, so all their sources must have the same rows in any case.
  bool merge(Regrouping& first, const Regrouping& second) {
    if (first.fbgemmRules || second.fbgemmRules ||
        first.results.size() + second.results.size() > kMaxFixedOutputs)
      return false;
    const bool waits = !canRunAt(second, first.anchor);
    if (waits && !canRunAt(first, second.anchor)) return false;
    auto merged = first.mergedWith(second);
    if (!merged) return false;
    // The dtype of each output is promoted over all the sources.
    const bool sameSources = merged->sources.size() == first.sources.size() &&
                             merged->sources.size() == second.sources.size();
    if (!sameSources && !haveOneDtype(merged->sources)) return false;
    first = {std::move(*merged), waits ? second.anchor : first.anchor, std::move(first.absorbed)};
    first.absorbed.insert(second.absorbed.begin(), second.absorbed.end());
    return true;
  }

  bool isAbsorbed(Node* node) const {
    return std::ranges::any_of(
        all_, [&](const Regrouping& each) { return each.absorbed.contains(node); });
  }

  bool isSource(Value* value) const {
    return std::ranges::any_of(all_, [&](const Regrouping& each) { return each.reads(value); });
  }

  // Makes `outer` read the sources of `inner`, whose results nothing else needs.
  bool compose(Regrouping& outer, const Regrouping& inner) {
    if (outer.fbgemmRules || inner.fbgemmRules || !canReadAt(inner, outer.anchor) ||
        !std::ranges::all_of(inner.results,
                             [&](Value* result) { return feedsOnly(result, outer); })) {
      return false;
    }
    // Promoting in two steps may round twice.
    const bool promotesNothing = haveOneDtype(inner.sources);
    const auto isPlainInner = [&](const RegroupSource& source) {
      return inner.makes(source.tensor) && !source.spec.cast;
    };
    if (!promotesNothing && !std::ranges::all_of(outer.sources, isPlainInner)) return false;

    auto composed = outer.composedWith(inner, widensLookup);
    if (!composed) return false;
    outer = {std::move(*composed), outer.anchor, std::move(outer.absorbed)};
    outer.absorbed.insert(inner.absorbed.begin(), inner.absorbed.end());
    return true;
  }

  Node* soleReader(const Regrouping& regrouping, Value* result) const {
    Node* user = onlyUser(result);
    const bool isFree = user != nullptr && user->input(0) == result &&
                        user->owningBlock() == regrouping.anchor->owningBlock();
    return isFree && !isSource(result) ? user : nullptr;
  }

  bool takeCasts(Regrouping& regrouping) {
    if (regrouping.cast) return false;
    std::optional<c10::ScalarType> dtype;
    for (Value* result : regrouping.results) {
      Node* cast = soleReader(regrouping, result);
      const auto each = cast != nullptr ? facts_.settledCast(cast) : std::nullopt;
      if (!each || each != dtype.value_or(*each)) return false;
      dtype = each;
    }
    regrouping.cast = dtype;
    for (Value*& result : regrouping.results)
      result = (*regrouping.absorbed.insert(onlyUser(result)).first)->output();
    return true;
  }

  // The pieces stop being views of one tensor, which only a write, a view() or a look at the
  // strides can tell.
  bool takeSplit(Regrouping& regrouping, size_t i) {
    Value* result = regrouping.results[i];
    Node* split = soleReader(regrouping, result);
    if (split == nullptr || (!isSplit(split) && !isOp(split, "aten::chunk")) ||
        !isColumns(result, split->input(2), facts_))
      return false;
    const int64_t width = widthOf(regrouping.outputs[i]);
    const auto widths = splitWidths(split, width, facts_);
    Node* unpack = onlyUser(split->output());
    if (!widths || std::reduce(widths->begin(), widths->end()) != width || unpack == nullptr ||
        unpack->kind() != c10::prim::ListUnpack || unpack->outputs().size() != widths->size() ||
        regrouping.results.size() + widths->size() - 1 > kMaxFixedOutputs) {
      remarks_.declined(split,
                        "a split stays after its regrouping: its widths are not "
                        "constant, do not fit, or are too many");
      return false;
    }
    if (aliases_.isWritten(result) || aliases_.layoutIsRead(result) || aliases_.isViewed(result)) {
      remarks_.declined(split,
                        "a split stays after its regrouping: a piece is written to or "
                        "viewed, or its strides are read");
      return false;
    }
    if (exact_ && std::ranges::any_of(unpack->outputs(), mayRoundByLayout)) {
      remarks_.declined(
          split,
          "a split stays after its regrouping: what reads a piece might round in another way");
      return false;
    }
    regrouping.splitOutput(i, *widths, unpack->outputs().vec());
    regrouping.absorbed.insert({split, unpack});
    return true;
  }

  std::list<Regrouping>& all_;
  Remarks& remarks_;
  Facts& facts_;
  const Aliases& aliases_;
  bool exact_;
};

}  // namespace

bool feedsOnly(Value* value, const Regrouping& reader) {
  std::unordered_set<const Node*> seen;
  return staysWithin(value, reader, seen);
}

void combineRegroupings(std::list<Regrouping>& all, Rewriter& rewriter) {
  Combiner(all, rewriter).run();
}

}  // namespace recfuse
