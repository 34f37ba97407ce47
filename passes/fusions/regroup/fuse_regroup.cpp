// Each way to regroup columns is lowered to a plan. Plans that share sources are merged, plans that
// chain are composed, and the splits and casts that follow are taken in. What is left becomes one
// recfuse::regroup node, or nothing if it is the identity.
#include <algorithm>
#include <list>
#include <numeric>

#include "ops/core/fused_op.h"
#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {
namespace {

// Whether nothing but `reader` sees the value.
bool feedsOnly(const Value* value, const Regrouping& reader,
               std::unordered_set<const Node*>& seen) {
  if (std::ranges::count(reader.results, value) > 0) return true;
  return std::ranges::all_of(value->uses(), [&](const jit::Use& use) {
    if (!reader.absorbed.contains(use.user)) return false;
    return !seen.insert(use.user).second ||
           std::ranges::all_of(use.user->outputs(), [&](const Value* output) {
             return feedsOnly(output, reader, seen);
           });
  });
}

bool feedsOnly(const Value* value, const Regrouping& reader) {
  std::unordered_set<const Node*> seen;
  return feedsOnly(value, reader, seen);
}

class RegroupFuser {
 public:
  explicit RegroupFuser(PassContext& context)
      : context_(context), facts_(context.facts), aliases_(context.aliases) {}

  void run() {
    for (Node* node : allNodes(context_.graph.block())) {
      auto regrouping = matchRegrouping(node, context_);
      if (!regrouping) continue;
      for (size_t i = 0; i < regrouping->results.size(); ++i)
        facts_.learnWidth(regrouping->results[i], widthOf(regrouping->outputs[i]));
      all_.push_back(std::move(*regrouping));
    }
    while (combineOnePair()) {
    }
    for (Regrouping& regrouping : all_) {
      takeCasts(regrouping);
      takeSplits(regrouping);
      takeCasts(regrouping);
    }
    // Readers first, so that replacing a result also reaches the nodes made for its readers.
    all_.sort([](const Regrouping& a, const Regrouping& b) { return a.anchor->isAfter(b.anchor); });
    for (const Regrouping& regrouping : all_) emit(regrouping);
    destroyUnused(replaced_);
  }

 private:
  bool combineOnePair() {
    std::unordered_map<const Value*, std::list<Regrouping>::iterator> firstReader;
    std::unordered_map<const Value*, std::list<Regrouping>::iterator> maker;
    for (auto each = all_.begin(); each != all_.end(); ++each) {
      std::unordered_set<const Regrouping*> tried{&*each};
      for (const RegroupSource& source : each->sources) {
        const auto sibling = firstReader.try_emplace(source.tensor, each).first->second;
        if (tried.insert(&*sibling).second && merge(*sibling, *each)) return all_.erase(each), true;
        const auto inner = maker.find(source.tensor);
        if (inner != maker.end() && tried.insert(&*inner->second).second &&
            compose(*each, *inner->second)) {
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
    Regrouping merged = first;
    if (!canRunAt(second, first.anchor)) {
      if (!canRunAt(first, second.anchor)) return false;
      merged.anchor = second.anchor;
    }
    std::vector<size_t> indices;
    for (const RegroupSource& source : second.sources) {
      const auto index = merged.addSource(source);
      if (!index) return false;
      indices.push_back(*index);
    }
    // The dtype of each output is promoted over all the sources.
    const bool sameSources = merged.sources.size() == first.sources.size() &&
                             merged.sources.size() == second.sources.size();
    if (!sameSources && !haveOneDtype(merged.sources)) return false;
    for (ColumnOutput output : second.outputs) {
      for (ColumnRun& run : output) run.source = indices[run.source];
      merged.outputs.push_back(std::move(output));
    }
    merged.results.insert(merged.results.end(), second.results.begin(), second.results.end());
    merged.absorbed.insert(second.absorbed.begin(), second.absorbed.end());
    first = std::move(merged);
    return true;
  }

  bool isAbsorbed(Node* node) const {
    return std::ranges::any_of(
        all_, [&](const Regrouping& each) { return each.absorbed.contains(node); });
  }

  bool isResult(const Value* value) const {
    return std::ranges::any_of(
        all_, [&](const Regrouping& each) { return std::ranges::count(each.results, value) > 0; });
  }

  bool isSource(const Value* value) const {
    return std::ranges::any_of(all_, [&](const Regrouping& each) {
      return std::ranges::count(each.sources, value, &RegroupSource::tensor) > 0;
    });
  }

  // Makes `outer` read the sources of `inner`, whose results nothing else needs.
  bool compose(Regrouping& outer, const Regrouping& inner) {
    const auto isInner = [&](const RegroupSource& source) {
      return std::ranges::count(inner.results, source.tensor) > 0;
    };
    if (outer.fbgemmRules || inner.fbgemmRules || !canReadAt(inner, outer.anchor) ||
        !std::ranges::all_of(inner.results,
                             [&](const Value* result) { return feedsOnly(result, outer); })) {
      return false;
    }
    // Promoting in two steps may round twice.
    const bool promotesNothing = haveOneDtype(inner.sources);
    const auto isPlainInner = [&](const RegroupSource& source) {
      return isInner(source) && !source.spec.cast;
    };
    if (!promotesNothing && !std::ranges::all_of(outer.sources, isPlainInner)) return false;

    Regrouping composed;
    std::vector<ColumnSlicer> slicers;
    for (const RegroupSource& source : outer.sources) {
      const auto columns =
          isInner(source) ? addInner(composed, inner, source) : addWhole(composed, source);
      if (!columns) return false;
      slicers.emplace_back(*columns);
    }
    for (const ColumnOutput& output : outer.outputs) {
      ColumnOutput& to = composed.outputs.emplace_back();
      for (const ColumnRun& run : output)
        slicers[run.source].appendWindow(to, run.column, run.width);
    }
    composed.results = outer.results;
    composed.anchor = outer.anchor;
    composed.absorbed = outer.absorbed;
    composed.absorbed.insert(inner.absorbed.begin(), inner.absorbed.end());
    outer = std::move(composed);
    return true;
  }

  static std::optional<ColumnOutput> addWhole(Regrouping& to, const RegroupSource& source) {
    const auto index = to.addSource(source);
    return index ? std::optional(ColumnOutput{{*index, 0, source.spec.width}}) : std::nullopt;
  }

  // The columns of the inner result that `read` stands for. All of the inner sources are added,
  // even unused ones, since their rows were checked.
  static std::optional<ColumnOutput> addInner(Regrouping& to, const Regrouping& inner,
                                              const RegroupSource& read) {
    ColumnOutput columns = inner.outputs[static_cast<size_t>(
        std::ranges::find(inner.results, read.tensor) - inner.results.begin())];
    const bool fits = read.spec.exactWidth ? widthOf(columns) == read.spec.width
                                           : widthOf(columns) >= read.spec.width;
    if (!fits || read.spec.broadcast != Broadcast::None) return std::nullopt;
    std::vector<size_t> indices;
    for (RegroupSource source : inner.sources) {
      // Widening a lookup's halves to float32 rounds nothing, so a second cast may replace it.
      const auto table = lookupBehind(source.tensor) != nullptr
                             ? constantTensor(source.tensor->node()->input(0))
                             : std::nullopt;
      const bool widens =
          source.spec.cast == c10::kFloat && table && isKernelFloat(table->scalar_type());
      if (read.spec.cast && source.spec.cast && !widens) return std::nullopt;
      if (read.spec.cast) source.spec.cast = read.spec.cast;
      const auto index = to.addSource(source);
      if (!index) return std::nullopt;
      indices.push_back(*index);
    }
    for (ColumnRun& run : columns) run.source = indices[run.source];
    return columns;
  }

  Node* soleReader(const Regrouping& regrouping, Value* result) const {
    Node* user = onlyUser(result);
    const bool isFree = user != nullptr && user->input(0) == result &&
                        user->owningBlock() == regrouping.anchor->owningBlock();
    return isFree && !isSource(result) ? user : nullptr;
  }

  void takeCasts(Regrouping& regrouping) {
    if (regrouping.cast) return;
    std::optional<c10::ScalarType> dtype;
    for (Value* result : regrouping.results) {
      Node* cast = soleReader(regrouping, result);
      const auto each = cast != nullptr ? facts_.settledCast(cast) : std::nullopt;
      if (!each || each != dtype.value_or(*each)) return;
      dtype = each;
    }
    regrouping.cast = dtype;
    for (Value*& result : regrouping.results)
      result = (*regrouping.absorbed.insert(onlyUser(result)).first)->output();
  }

  // The pieces stop being views of one tensor, which only a write, a view() or a look at the
  // strides can tell.
  void takeSplits(Regrouping& regrouping) {
    for (size_t i = regrouping.results.size(); i-- > 0;) {
      Value* result = regrouping.results[i];
      Node* split = soleReader(regrouping, result);
      if (split == nullptr || (!isSplit(split) && !isOp(split, "aten::chunk")) ||
          !isColumns(result, split->input(2), facts_))
        continue;
      const int64_t width = widthOf(regrouping.outputs[i]);
      const auto widths = splitWidths(split, width, facts_);
      Node* unpack = onlyUser(split->output());
      if (!widths || std::reduce(widths->begin(), widths->end()) != width || unpack == nullptr ||
          unpack->kind() != c10::prim::ListUnpack || unpack->outputs().size() != widths->size() ||
          regrouping.results.size() + widths->size() - 1 > kMaxFixedOutputs) {
        context_.remarks.declined(split,
                                  "a split stays after its regrouping: its widths are not "
                                  "constant, do not fit, or are too many");
      } else if (aliases_.isWritten(result) || aliases_.layoutIsRead(result) ||
                 aliases_.isViewed(result)) {
        context_.remarks.declined(split,
                                  "a split stays after its regrouping: a piece is written to or "
                                  "viewed, or its strides are read");
      } else {
        replaceByPieces(regrouping, i, *widths, unpack);
        regrouping.absorbed.insert({split, unpack});
      }
    }
  }

  static void replaceByPieces(Regrouping& regrouping, size_t index,
                              const std::vector<int64_t>& widths, Node* unpack) {
    const ColumnSlicer slicer(regrouping.outputs[index]);
    regrouping.outputs.erase(regrouping.outputs.begin() + static_cast<int64_t>(index));
    regrouping.results.erase(regrouping.results.begin() + static_cast<int64_t>(index));
    int64_t column = 0;
    for (Value* piece : unpack->outputs()) {
      slicer.appendWindow(regrouping.outputs.emplace_back(), column, widths[piece->offset()]);
      regrouping.results.push_back(piece);
      column += widths[piece->offset()];
    }
  }

  // The sources that the results equal, if each may simply be used in its place.
  std::optional<std::vector<Value*>> identityOf(const Regrouping& regrouping) {
    if (regrouping.cast || regrouping.fbgemmRules ||
        regrouping.sources.size() != regrouping.results.size())
      return std::nullopt;
    std::vector<Value*> sources;
    for (const ColumnOutput& output : regrouping.outputs) {
      if (output.size() != 1) return std::nullopt;
      const auto& [tensor, spec, repeat] = regrouping.sources[output[0].source];
      Value* result = regrouping.results[sources.size()];
      const bool same = !spec.cast && repeat == nullptr &&
                        std::ranges::count(sources, tensor) == 0 &&
                        facts_.shape(tensor).knownRank() == 2 &&
                        facts_.settledSize(tensor, 1) == output[0].width &&
                        spec.width == output[0].width && facts_.isContiguous(tensor);
      const bool unnoticed =
          !aliases_.isWritten(tensor) && !aliases_.isWritten(result) &&
          !aliases_.layoutIsRead(result) &&
          !(aliases_.escapes(result) &&
            (aliases_.escapes(tensor) || !feedsOnly(tensor, regrouping) || constantTensor(tensor)));
      if (!same || !unnoticed) return std::nullopt;
      sources.push_back(tensor);
    }
    return areUniform(sources, facts_) ? std::optional(sources) : std::nullopt;
  }

  // A cat whose pieces' widths only the request knows need not be made either.
  std::vector<Value*> partsOf(const RegroupSource& source, const Regrouping& regrouping) {
    Node* cat = source.tensor->node();
    const auto pieces = isCat(cat) ? listElements(cat->input(0)) : std::nullopt;
    if (!pieces || pieces->size() < 2 || source.repeat != nullptr || isResult(source.tensor) ||
        !feedsOnly(source.tensor, regrouping) || !aliases_.canMove(cat, regrouping.anchor) ||
        facts_.dimension(source.tensor, cat->input(1)) != 1) {
      return {source.tensor};
    }
    replaced_.push_back(cat);
    return pieces->vec();
  }

  void emit(const Regrouping& regrouping) {
    const auto isBare = [](const Node* node) {
      return isCat(node) || node->kind() == c10::prim::ListConstruct;
    };
    const auto isLookup = [](const RegroupSource& source) {
      return lookupBehind(source.tensor) != nullptr;
    };
    const bool isOneCat =
        regrouping.absorbed.size() <= 2 && std::ranges::all_of(regrouping.absorbed, isBare);
    if (isOneCat && std::ranges::none_of(regrouping.sources, isLookup)) return;
    if (std::ranges::any_of(regrouping.outputs, [](const ColumnOutput& output) {
          return widthOf(output) > kMaxPlanValue;
        })) {
      context_.remarks.declined(regrouping.anchor, "a regrouping stays: it has over {} columns",
                                kMaxPlanValue);
      return;
    }
    auto results = identityOf(regrouping);
    if (results)
      context_.remarks.applied(regrouping.anchor, "removed a regrouping that changes nothing");
    if (!results) results = emitNode(regrouping);
    for (size_t i = 0; i < results->size(); ++i)
      aliases_.replace(regrouping.results[i], (*results)[i]);
    for (Node* node : regrouping.absorbed) {
      // A check that lies before a visible effect must still be made there.
      if (node->isAfter(regrouping.anchor) ||
          aliases_.nothingVisibleBetween(node, regrouping.anchor))
        replaced_.push_back(node);
    }
  }

  std::vector<Value*> emitNode(const Regrouping& regrouping) {
    ColumnPlan plan{{}, regrouping.outputs, regrouping.cast, regrouping.fbgemmRules};
    std::vector<Value*> inputs;
    std::vector<Value*> repeats;
    for (const RegroupSource& source : regrouping.sources) {
      const std::vector<Value*> parts = partsOf(source, regrouping);
      plan.sources.emplace_back(source.spec).parts = parts.size();
      inputs.insert(inputs.end(), parts.begin(), parts.end());
      if (source.repeat != nullptr) repeats.push_back(source.repeat);
    }
    context_.remarks.applied(regrouping.anchor, "fused a regrouping of {} inputs into {} outputs{}",
                             inputs.size(), plan.outputs.size(),
                             repeats.empty() ? "" : ", with a broadcast");
    const Builder here(regrouping.anchor);
    return here.fused(
        "regroup", encodePlan(plan),
        {here.tensors(inputs),
         repeats.empty() ? here.constant(IValue()) : here.list(c10::IntType::get(), repeats)},
        plan.outputs.size());
  }

  PassContext& context_;
  Facts& facts_;
  Aliases& aliases_;
  std::list<Regrouping> all_;
  std::vector<Node*> replaced_;
};

}  // namespace

void fuseRegroup(PassContext& context) { RegroupFuser(context).run(); }

}  // namespace recfuse
