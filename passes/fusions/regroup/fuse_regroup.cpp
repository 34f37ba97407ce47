// Before:  a, b = cat([x, y], 1).split(...);  u = cat([b, z[:, 4:8]], 1);  v = a.half()
// After:   u, v = recfuse::regroup(plan, [x, y, z])   # or nothing, if the plan changes nothing
// When:    the widths are known, and no source is written between its old and its new reading.
//          regroupings.cpp has the spellings, which include FBGEMM's ops, and
//          combine_regroupings.cpp says which may join. A cat alone stays, unless of lookups.
#include <algorithm>

#include "passes/fusions/regroup/combine_regroupings.h"

namespace recfuse {
namespace {

bool isTooWide(const Regrouping& regrouping) {
  return std::ranges::any_of(regrouping.outputs, [](const ColumnOutput& output) {
    return widthOf(output) > kMaxPlanValue;
  });
}

// torch's own cat is as fast as ours.
bool isPlainCat(const Regrouping& regrouping) {
  const auto isBare = [](const Node* node) {
    return isCat(node) || node->kind() == c10::prim::ListConstruct;
  };
  const auto isLookup = [](const RegroupSource& source) {
    return canBePooledInPlace(source.tensor);
  };
  return regrouping.absorbed.size() <= 2 && std::ranges::all_of(regrouping.absorbed, isBare) &&
         std::ranges::none_of(regrouping.sources, isLookup);
}

// Only after combining is it known which matches are of no use. The search then starts again
// without those, so that they leave no assumption behind.
std::list<Regrouping> findRegroupings(Rewriter& rewriter) {
  std::unordered_set<Node*> useless;
  std::list<Regrouping> all;
  const auto match = [&](Node* node) {
    auto regrouping = useless.contains(node) ? std::nullopt : matchRegrouping(node, rewriter);
    if (!regrouping) return false;
    for (size_t i = 0; i < regrouping->results.size(); ++i)
      rewriter.facts.learnWidth(regrouping->results[i], widthOf(regrouping->outputs[i]));
    all.push_back(std::move(*regrouping));
    return true;
  };
  const auto search = [&] {
    all.clear();
    const size_t remarkCount = rewriter.remarks.all().size();
    rewriter.tryEach(match);
    combineRegroupings(all, rewriter);
    std::list<Regrouping> dropped;
    std::ranges::copy_if(all, std::back_inserter(dropped), [](const Regrouping& each) {
      return isPlainCat(each) || isTooWide(each);
    });
    if (!dropped.empty()) rewriter.remarks.all().resize(remarkCount);
    for (const Regrouping& each : dropped) {
      useless.insert(each.anchor);
      if (!isPlainCat(each))
        rewriter.remarks.declined(each.anchor, "a regrouping stays: it has over {} columns",
                                  kMaxPlanValue);
    }
    return dropped.empty();
  };
  while (!rewriter.facts.tentatively(search)) {
  }
  return all;
}

class RegroupEmitter {
 public:
  RegroupEmitter(Rewriter& rewriter, const std::list<Regrouping>& all)
      : rewriter_(rewriter), facts_(rewriter.facts), aliases_(rewriter.aliases), all_(all) {}

  void emit(const Regrouping& regrouping) {
    auto results = facts_.tentatively([&] { return identityOf(regrouping); });
    if (results)
      rewriter_.remarks.applied(regrouping.anchor, "removed a regrouping that changes nothing");
    rewriter_.replace(regrouping.results, results ? *results : emitNode(regrouping));
    for (Node* node : regrouping.absorbed) {
      // A check that lies before a visible effect must still be made there.
      if (node->isAfter(regrouping.anchor) ||
          aliases_.nothingVisibleBetween(node, regrouping.anchor))
        rewriter_.retire(node);
    }
  }

 private:
  // The sources that the results equal, if each may simply be used in its place.
  std::optional<std::vector<Value*>> identityOf(const Regrouping& regrouping) {
    auto sources = regrouping.copiedSources();
    if (!sources) return std::nullopt;
    for (size_t i = 0; i < sources->size(); ++i) {
      Value* tensor = (*sources)[i];
      Value* result = regrouping.results[i];
      const bool same = facts_.shape(tensor).knownRank() == 2 &&
                        facts_.settledSize(tensor, 1) == widthOf(regrouping.outputs[i]) &&
                        facts_.isContiguous(tensor);
      const bool unnoticed =
          !aliases_.isWritten(tensor) && !aliases_.isWritten(result) &&
          !aliases_.layoutIsRead(result) &&
          !(aliases_.escapes(result) &&
            (aliases_.escapes(tensor) || !feedsOnly(tensor, regrouping) || constantTensor(tensor)));
      if (!same || !unnoticed) return std::nullopt;
    }
    return areUniform(*sources, facts_) ? sources : std::nullopt;
  }

  // A cat whose pieces' widths only the request knows need not be made either.
  std::vector<Value*> partsOf(const RegroupSource& source, const Regrouping& regrouping) {
    Node* cat = source.tensor->node();
    const auto pieces = isCat(cat) ? listElements(cat->input(0)) : std::nullopt;
    const auto makesIt = [&](const Regrouping& each) { return each.makes(source.tensor); };
    const auto joinsColumns = [&] { return facts_.dimension(source.tensor, cat->input(1)) == 1; };
    if (!pieces || pieces->size() < 2 || source.repeat != nullptr ||
        std::ranges::any_of(all_, makesIt) || !feedsOnly(source.tensor, regrouping) ||
        !aliases_.canMove(cat, regrouping.anchor) || !facts_.tentatively(joinsColumns)) {
      return {source.tensor};
    }
    rewriter_.retire(cat);
    return pieces->vec();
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
    rewriter_.remarks.applied(regrouping.anchor,
                              "fused a regrouping of {} inputs into {} outputs{}", inputs.size(),
                              plan.outputs.size(), repeats.empty() ? "" : ", with a broadcast");
    const Builder here(regrouping.anchor);
    return here.fused(
        "regroup", encodePlan(plan),
        {here.tensors(inputs),
         repeats.empty() ? here.constant(IValue()) : here.list(c10::IntType::get(), repeats)},
        plan.outputs.size());
  }

  Rewriter& rewriter_;
  Facts& facts_;
  const Aliases& aliases_;
  const std::list<Regrouping>& all_;
};

}  // namespace

void fuseRegroup(Rewriter& rewriter) {
  std::list<Regrouping> all = findRegroupings(rewriter);
  // Readers first, so that replacing a result also reaches the nodes made for its readers.
  all.sort([](const Regrouping& a, const Regrouping& b) { return a.anchor->isAfter(b.anchor); });
  RegroupEmitter emitter(rewriter, all);
  for (const Regrouping& regrouping : all) emitter.emit(regrouping);
}

}  // namespace recfuse
