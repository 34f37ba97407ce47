// Before:  ids = cat(vs);  offsets = recfuse::offsets(cat(ls))   # or a recfuse::permute_jagged
//          fbgemm::bounds_check_indices(ids, offsets, warning)   # perhaps pruning, and a second
//          a = fbgemm::int_nbit_split_embedding_codegen_lookup_function(rows, ids, offsets)
//          outs = recfuse::regroup(plan, [a, dense])
// After:   outs = recfuse::quantized_lookup(plan, [rows], vs + ls, [warning], [dense])
// When:    the model is on the CPU, and the layout of the rows is constant (table_layout.cpp).
//          A step before the lookup is taken in if nothing else uses its result. The regrouping
//          is, if only it uses the lookup's result, and no node in between could tell that the
//          check now runs later. Several lookups may share one regrouping.
#include <algorithm>

#include "passes/fusions/quantized/table_batches.h"
#include "passes/fusions/rows/row_nodes.h"

namespace recfuse {
namespace {

bool isRepeat(const Value* rows) {
  static const Names kRepeats{"aten::expand", "aten::expand_as", "aten::repeat",
                              "aten::repeat_interleave", "aten::tile"};
  return kRepeats.contains(nameOf(rows->node()));
}

bool leadsToProduct(Node* node, int depthLeft = 6) {
  return depthLeft > 0 && std::ranges::any_of(node->outputs(), [&](const Value* output) {
           return std::ranges::any_of(output->uses(), [&](const jit::Use& use) {
             const bool passesOn = use.user->kind().is_prim() || opRowOf(use.user) != nullptr;
             return isProduct(use.user) || (passesOn && leadsToProduct(use.user, depthLeft - 1));
           });
         });
}

// Builds one fused node, in the place of `anchor`.
class QuantizedFuser {
 public:
  QuantizedFuser(Rewriter& rewriter, Node* anchor) : rewriter_(rewriter), anchor_(anchor) {}

  bool fuseAlone() {
    if (!take(anchor_)) return false;
    const int64_t width = matches_[0].batch.width();
    emit({{{.width = width}}, {{{0, 0, width}}}}, {}, {});
    return true;
  }

  bool fuseRegrouping() {
    const auto sources = listElements(anchor_->input(1));
    const auto repeats =
        isNone(anchor_->input(2)) ? c10::ArrayRef<Value*>() : listElements(anchor_->input(2));
    if (!sources || !repeats || !constantString(anchor_->input(0))) return false;
    const auto columns = planOf<ColumnPlan>(anchor_);
    if (sources->size() != columns.sources.size() || repeats->size() != columns.repeatCount())
      return false;
    // A row program multiplies repeated columns once, if it sees them repeated.
    const PassSettings& settings = rewriter_.settings;
    const bool hasRepeats = !repeats->empty() || std::ranges::any_of(*sources, isRepeat);
    if (hasRepeats && settings.fusesDense && settings.computesOnce && leadsToProduct(anchor_))
      return false;
    // The op wants its batches first, in the order in which they ran.
    std::vector<size_t> order = takeLookups(*sources);
    std::vector<Value*> others;
    for (size_t i = 0; i < sources->size(); ++i) {
      if (absorbed_.contains((*sources)[i]->node())) continue;
      order.push_back(i);
      others.push_back((*sources)[i]);
    }
    // Under FBGEMM's rules the first source sets the rows, and must stay first.
    if (matches_.empty() || (columns.fbgemmRules && order[0] != 0)) return false;
    emit(reorderSources(columns, order), others, reorderRepeats(columns, *repeats, order));
    return true;
  }

 private:
  static std::vector<Value*> reorderRepeats(const ColumnPlan& plan, c10::ArrayRef<Value*> repeats,
                                            const std::vector<size_t>& order) {
    std::vector<Value*> bySource;
    size_t next = 0;
    for (const ColumnSource& source : plan.sources)
      bySource.push_back(source.broadcast == Broadcast::None ? nullptr : repeats[next++]);
    std::vector<Value*> reordered;
    for (const size_t source : order) {
      if (bySource[source] != nullptr) reordered.push_back(bySource[source]);
    }
    return reordered;
  }

  // The last first, since an earlier one must move past the later ones. Returns their indices.
  std::vector<size_t> takeLookups(c10::ArrayRef<Value*> sources) {
    std::vector<size_t> candidates;
    for (size_t i = 0; i < sources.size(); ++i) {
      Node* maker = sources[i]->node();
      if (isTableBatchedLookup(maker) && maker->owningBlock() == anchor_->owningBlock() &&
          onlyUser(sources[i]) == anchor_->input(1)->node() &&
          onlyUser(anchor_->input(1)) == anchor_)
        candidates.push_back(i);
    }
    std::ranges::sort(candidates, [&](size_t a, size_t b) {
      return sources[a]->node()->isAfter(sources[b]->node());
    });
    std::vector<size_t> taken;
    for (const size_t i : candidates) {
      if (rewriter_.facts.tentatively([&] { return take(sources[i]->node()); }))
        taken.insert(taken.begin(), i);
    }
    return taken;
  }

  bool take(Node* lookup) {
    auto match =
        matchTableBatch(lookup, rewriter_, lookup == anchor_ ? &rewriter_.remarks : nullptr);
    if (!match) return false;
    if (lookup != anchor_ && !canWait(*match)) return false;
    absorbed_.insert(match->absorbed.begin(), match->absorbed.end());
    matches_.insert(matches_.begin(), std::move(*match));
    return true;
  }

  // Whether the batch may run at the anchor, before those that were taken so far.
  bool canWait(const BatchMatch& match) {
    const auto passes = [&](Node* node) {
      if (absorbed_.contains(node)) return true;
      if (match.batch.checkCount() > 0) return checkCanPass(node, rewriter_);
      return node->blocks().empty() && !hasEffect(node);
    };
    const std::vector<Node*> between = nodesBetween(match.lookup, anchor_);
    const auto obstacle = std::ranges::find_if_not(between, passes);
    if (obstacle != between.end()) {
      rewriter_.remarks.declined(
          match.lookup, "a quantized lookup stays apart from its regrouping: {} runs between them",
          nameOf(*obstacle));
      return false;
    }
    return matches_.empty() || match.lookup->isBefore(matches_[0].first);
  }

  void emit(ColumnPlan columns, const std::vector<Value*>& others,
            const std::vector<Value*>& repeats) {
    QuantizedPlan plan{.columns = std::move(columns)};
    BatchMatch all;
    std::vector<Value*> sizes;
    size_t features = 0;
    for (const BatchMatch& match : matches_) {
      plan.batches.push_back(match.batch);
      for (const auto list : {&BatchMatch::tables, &BatchMatch::bags, &BatchMatch::warnings})
        std::ranges::copy(match.*list, std::back_inserter(all.*list));
      if (match.size != nullptr) sizes.push_back(match.size);
      features += match.batch.features.size();
      rewriter_.retire(match.bypassed);
    }
    const Builder here(anchor_);
    Value* none = here.constant(IValue());
    const auto integers = [&](const std::vector<Value*>& items) {
      return items.empty() ? none : here.list(c10::IntType::get(), items);
    };
    rewriter_.replace(anchor_->outputs(),
                      here.fused("quantized_lookup", encodePlan(plan),
                                 {here.tensors(all.tables), here.tensors(all.bags),
                                  here.tensors(all.warnings), here.tensors(others), integers(sizes),
                                  integers(repeats), all.warnings.empty() ? none : all.warnings[0]},
                                 anchor_->outputs().size()));
    rewriter_.remarks.applied(
        anchor_, "fused {} quantized lookups of {} features and {} bounds checks into {} outputs",
        matches_.size(), features, all.warnings.size(), anchor_->outputs().size());
    absorbed_.insert(anchor_);
    for (Node* node : absorbed_) rewriter_.retire(node);
  }

  Rewriter& rewriter_;
  Node* anchor_;
  std::vector<BatchMatch> matches_;  // in graph order
  std::unordered_set<Node*> absorbed_;
};

}  // namespace

void fuseQuantizedLookups(Rewriter& rewriter) {
  const auto isOnCpu = [&] {
    return rewriter.facts.assumptions().assumeDevice() == DeviceRule::Cpu;
  };
  rewriter.tryEach([&](Node* node) {
    return isFused(node, "regroup") && isOnCpu() && QuantizedFuser(rewriter, node).fuseRegrouping();
  });
  rewriter.tryEach([&](Node* node) {
    if (!isTableBatchedLookup(node)) return false;
    if (isOnCpu()) return QuantizedFuser(rewriter, node).fuseAlone();
    rewriter.remarks.declined(node,
                              "a quantized lookup stays: the model is not known to be on the CPU");
    return false;
  });
  rewriter.tryEach([&](Node* node) {
    if (isOp(node, "fbgemm::bounds_check_indices"))
      rewriter.remarks.declined(
          node,
          "a bounds check stays: no fused lookup of the same ids and tables comes right after it");
    return false;
  });
}

}  // namespace recfuse
