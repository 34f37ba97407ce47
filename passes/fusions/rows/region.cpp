// A region grows down its block for as long as the importer takes calls. A node that it declines
// stays above the program, or if it needs one of its results, moves below it.
#include "passes/fusions/rows/region.h"

#include "ops/rows/compile.h"
#include "passes/analysis/writes.h"

namespace recfuse {
namespace {

using rows::require;

// An int, or the tensor in which a traced model computes with one.
bool isSizeArithmetic(Node* node, int depthLeft = 8) {
  const auto isSize = [](const Value* input) { return isOp(input->node(), "prim::NumToTensor"); };
  const auto isNumber = [&](Value* input) {
    const auto constant = constantTensor(input);
    return constant ? constant->dim() == 0
                    : !isTensor(input) || isSize(input) ||
                          isSizeArithmetic(input->node(), depthLeft - 1);
  };
  return depthLeft > 0 && hasRowTrait(node, rows::kCounts) && !nameOf(node).ends_with('_') &&
         std::ranges::all_of(node->inputs(), isNumber);
}

// A view, or a lookup of jagged ids. It is taken in for the sake of a later call.
bool prepares(Node* node) {
  const rows::OpRow* row = opRowOf(node);
  if (row == nullptr || row->has(rows::kPrepares)) return row != nullptr;
  if (isSizeArithmetic(node)) return true;
  const auto divides = [](const jit::Use& use) {
    return dividesItems(use.user) && use.offset == 0;
  };
  return isLookup(node) && node->outputs().size() == 1 && node->hasUses() &&
         std::ranges::all_of(node->output()->uses(), divides);
}

template <class Test>
bool readsAny(Node* node, const Test& test) {
  return std::ranges::any_of(node->inputs(),
                             [&](Value* input) {
                               const auto items = listElements(input);
                               return test(input) || (items && readsAny(input->node(), test));
                             }) ||
         std::ranges::any_of(node->blocks(), [&](Block* block) {
           return readsAny(block->return_node(), test) ||
                  std::any_of(block->nodes().begin(), block->nodes().end(),
                              [&](Node* inner) { return readsAny(inner, test); });
         });
}

bool drawsAnywhere(Node* node) {
  return drawsRandom(node) || std::ranges::any_of(node->blocks(), [](Block* block) {
           return std::any_of(block->nodes().begin(), block->nodes().end(), drawsAnywhere);
         });
}

class RegionGrower {
 public:
  RegionGrower(RegionSearch& search, std::unordered_set<Node*>& apart)
      : search_(search),
        rewriter_(search.rewriter),
        apart_(apart),
        importer_({.exact = !rewriter_.settings.fusesDense,
                   .approximates = rewriter_.settings.approximates(),
                   .oneBatch = true}) {}

  Region grow(Node* first) {
    constexpr int kLongestGap = 2000;
    if (auto obstacle = take(first)) {
      forgetIds(first);
      return {.obstacle = std::move(*obstacle)};
    }
    int gap = 0;
    for (Node* node = first->next();
         node != first->owningBlock()->return_node() && ++gap < kLongestGap; node = node->next()) {
      // Random numbers must be drawn in their order.
      const bool draws = drawsAnywhere(node);
      const bool depends = (draws && hasDraw_) || readsAny(node, [&](Value* input) {
                             return dependents_.contains(input->node());
                           });
      if (hasLastingEffect(node)) {
        if (depends || waitsForCheck_ || !readsPast(region_.dependents, node) ||
            !readsPast(region_.calls, node))
          break;
        continue;
      }
      // A check may be all that keeps a later op from reading out of bounds.
      const bool waits =
          (waitsForCheck_ && trustsBounds(node)) || (depends && readsAny(node, [&](Value* input) {
                                                       return waiting_.contains(input->node());
                                                     }));
      if (!waits && computesRows(node, rewriter_) && !search_.leftOut.contains(node)) {
        auto obstacle = take(node);
        if (obstacle && forgetIds(node)) obstacle = take(node);
        if (!obstacle) {
          gap = 0;
          continue;
        }
        if (depends && !obstacle->empty()) region_.cuts.emplace_back(node, std::move(*obstacle));
      }
      const bool isPlumbing = node->kind().is_prim() && node->blocks().empty();
      if (depends || (waitsForCheck_ && !isPlumbing && !prepares(node))) addDependent(node);
      if (dependents_.contains(node) && (waits || (!isPlumbing && !prepares(node))))
        waiting_.insert(node);
      hasDraw_ |= draws && dependents_.contains(node);
      waitsForCheck_ |= depends && !node->blocks().empty();
    }
    return std::move(region_);
  }

 private:
  void addDependent(Node* node) {
    dependents_.insert(node);
    region_.dependents.push_back(node);
  }

  // To the aliases, a cast may be the tensor itself.
  bool isCopyFor(const Node* reader, Value* ids) const {
    Facts& facts = rewriter_.facts;
    const Node* list = onlyUser(ids);
    return facts.tentatively([&] {
      const auto dtype = facts.settledCast(ids->node());
      return dtype && list != nullptr && list->kind() == c10::prim::ListConstruct &&
             onlyUser(list->output()) == reader &&
             facts.settledDtype(ids->node()->input(0)).value_or(*dtype) != *dtype;
    });
  }

  // The repair of ids that the nodes do not read is the one effect that they may move past.
  bool readsPast(c10::ArrayRef<Node*> nodes, Node* effect) const {
    if (!hasTrait(effect, kRepairs)) return false;
    const Aliases& aliases = rewriter_.aliases;
    const auto isVisible = [&](Value* ids) {
      return aliases.escapes(ids) && !isCopyFor(effect, ids);
    };
    const auto isRepaired = [&](Value* input) {
      return isTensor(input) && mayRepair(effect, input, aliases, rewriter_.facts);
    };
    const auto readsRepairs = [&](Node* node) { return readsAny(node, isRepaired); };
    return std::ranges::none_of(repairedBy(effect), isVisible) &&
           std::ranges::none_of(nodes, readsRepairs);
  }

  bool canSink(Node* node) const {
    if (node->owningBlock() != current_->owningBlock()) return false;
    const auto& effects = search_.effects;
    auto effect =
        std::ranges::partition_point(effects, [&](Node* each) { return each->isBefore(node); });
    for (; effect != effects.end() && (*effect)->isBefore(current_); ++effect) {
      if (!readsPast(node, *effect)) return false;
    }
    return true;
  }

  // The reason why the node is no member. It is empty if it only waits for one that is none.
  std::optional<std::string> take(Node* node) {
    current_ = node;
    try {
      // The specializer left it because its result is large, and so would its twin be.
      require(
          readsAny(node, [](Value* input) { return isTensor(input) && !constantTensor(input); }),
          "it reads only weights");
      import(node);
      for (Value* result : resultsOf(node)) {
        const rows::Tracked& value = tracked_[result];
        require(!result->hasUses() ||
                    ((value.isKnown() || value.as<rows::Opaque>() == nullptr) && isTensor(result)),
                "one of its extra results is used");
        if (result->hasUses() && value.as<rows::Sequence>() != nullptr) importer_.viewOf(value);
        require(!result->hasUses() || value.dtype() != c10::kDouble, "it computes in Double");
      }
    } catch (const std::exception& failure) {
      for (Value* result : resultsOf(node)) tracked_.erase(result);
      std::erase(region_.calls, node);
      // It may well work on the real shapes.
      if (guessed_ != nullptr && dynamic_cast<const rows::Raises*>(&failure) != nullptr)
        return whyUnseen(guessed_, search_.rehearsal, rewriter_);
      return reasonFor(failure);
    }
    region_.computing.push_back(node);
    addDependent(node);
    return std::nullopt;
  }

  void import(Node* node, int depth = 0) {
    std::vector<Value*> read;
    const rows::OpCall call = callOf(node, read, rewriter_);
    for (Value* value : read) track(value, depth);
    auto results = importer_.call(call, [&](size_t entry) { return tracked_.at(read[entry]); });
    for (size_t i = 0; i < results.size(); ++i)
      tracked_[resultsOf(node)[i]] = std::move(results[i]);
    region_.calls.push_back(node);
  }

  void track(Value* value, int depth) {
    constexpr int kDeepest = 100;
    if (tracked_.contains(value)) return;
    Node* maker = makerOf(value);
    const bool depends = dependents_.contains(value->node());
    if (depth < kDeepest && prepares(maker) && !apart_.contains(maker) &&
        !search_.leftOut.contains(maker) && canSink(maker)) {
      try {
        return import(maker, depth + 1);
      } catch (const std::exception& failure) {
        apart_.insert(maker);
        const std::string reason = reasonFor(failure);
        if (depends && !reason.empty()) region_.cuts.emplace_back(maker, reason);
      }
    }
    require(!depends, "");
    RowSource source =
        sourceOf(value, search_.rehearsal, std::max(importer_.batch(), int64_t{2}), rewriter_);
    tracked_[value] = importer_.addSource(source.source, source.value);
    if (source.isGuess) guessed_ = value;
    region_.sources[value] = std::move(source);
  }

  // Jagged ids and lengths must come whole. If a cast or a view made them into rows, it stays
  // above.
  bool forgetIds(Node* node) {
    if (!dividesItems(node) && !isLookup(node) && !isFused(node, "offsets")) return false;
    bool forgot = false;
    readsAny(node, [&](Value* input) {
      Node* maker = makerOf(input);
      if (!isTensor(input) || !prepares(maker) || dependents_.contains(maker)) return false;
      const auto found = tracked_.find(input);
      const bool isRows = found != tracked_.end() && found->second.as<rows::View>() != nullptr;
      const bool isRead = std::ranges::any_of(
          input->uses(), [&](const jit::Use& use) { return dependents_.contains(use.user); });
      if (isRead || (!isRows && !forgetIds(maker))) return false;
      forgot = true;
      isRows ? void(apart_.insert(maker)) : void(apart_.erase(maker));
      tracked_.erase(input);
      return false;
    });
    return forgot;
  }

  RegionSearch& search_;
  Rewriter& rewriter_;
  // Views that the importer declined, and so are inputs.
  std::unordered_set<Node*>& apart_;
  rows::Importer importer_;
  Region region_;
  std::unordered_map<Value*, rows::Tracked> tracked_;
  std::unordered_set<Node*> dependents_;
  // Those of them that need what runs below the program.
  std::unordered_set<Node*> waiting_;
  Node* current_ = nullptr;
  const Value* guessed_ = nullptr;
  bool waitsForCheck_ = false;
  // Whether a node that moves below the program draws random numbers.
  bool hasDraw_ = false;
};

}  // namespace

std::string reasonFor(const std::exception& failure) {
  return dynamic_cast<const rows::Declined*>(&failure) != nullptr ? failure.what()
                                                                  : rows::internalError(failure);
}

bool computesRows(Node* node, const Rewriter& rewriter) {
  const bool makesTensor = !node->outputs().empty() && holdsTensor(node->output(0)->type());
  const bool isWanted = rewriter.settings.fusesLookups || (!isLookup(node) && !dividesItems(node));
  return makesTensor && isWanted && opRowOf(node) != nullptr && !prepares(node);
}

bool hasLastingEffect(Node* node) {
  for (Block* block : node->blocks()) {
    if (std::any_of(block->nodes().begin(), block->nodes().end(), hasLastingEffect)) return true;
  }
  return node->kind() != c10::prim::RaiseException && hasEffect(node) && !writesOnlyTemporary(node);
}

Region growRegion(Node* first, RegionSearch& search) {
  std::unordered_set<Node*> apart;
  Region region = RegionGrower(search, apart).grow(first);
  // A view that the importer declined may have taken another size for the batch.
  if (region.computing.empty() && !apart.empty()) region = RegionGrower(search, apart).grow(first);
  return region;
}

}  // namespace recfuse
