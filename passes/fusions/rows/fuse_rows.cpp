// Before:  e = embedding(t, d["id"].long()).unsqueeze(1);  ...;  x = cat([e, ...], 1).flatten(1)
//          y = sigmoid(linear(relu(batch_norm(linear(x, w1, b1))), w2, b2) + x.sum(1, True))
// After:   y = recfuse::row_program(plan, weights, [d["id"], ...], [], None)
// When:    the model is on the CPU, and each call treats the rows of the batch one by one, as
//          the importer finds with the shapes of a sample. Nothing is written in between but
//          temporaries. The calls look up, multiply, or are at least a few.
#include "ops/rows/compile.h"
#include "passes/fusions/fusions.h"
#include "passes/fusions/rows/region_plan.h"
#include "passes/fusions/rows/stand_ins.h"

namespace recfuse {
namespace {

using SourceKind = rows::Source::Kind;

bool matters(const Node* node) { return isLookup(node) || isProduct(node) || dividesItems(node); }

bool isWorthFusing(const RegionPlan& planned, const Region& region, const PassSettings& settings) {
  constexpr int64_t kFewestSteps = 3;
  constexpr size_t kFewestViews = 8;
  if (planned.calls.size() == 1 && isOp(planned.calls[0], "aten::embedding")) return false;
  const auto computes = [](const Node* node) { return !hasRowTrait(node, rows::kJoins); };
  return std::ranges::any_of(planned.calls, matters) ||
         planned.calls.size() - region.computing.size() >= kFewestViews ||
         (settings.fusesDense && std::ranges::count_if(region.computing, computes) >= kFewestSteps);
}

// The regroup op is made for many runs of whole inputs. It loses only where a program would save
// writing its sources or its repeats.
bool regroupsInputs(Node* node) {
  const auto sources = isFused(node, "regroup") && isNone(node->input(2))
                           ? listElements(node->input(1))
                           : std::nullopt;
  return sources && std::ranges::none_of(*sources, [](Value* source) {
           return opRowOf(makerOf(source)) != nullptr;
         });
}

class BlockFuser {
 public:
  BlockFuser(Rewriter& rewriter, Rehearsal& rehearsal, Block* block)
      : rewriter_(rewriter), block_(block), search_{rewriter, rehearsal} {
    for (Node* node : block->nodes()) {
      if (hasLastingEffect(node)) search_.effects.push_back(node);
      if (regroupsInputs(node)) search_.leftOut.insert(node);
      if (dividesItems(node) || hasRowTrait(node, rows::kPoolsIds)) {
        Value* items = node->input(dividesItems(node) ? 0 : 1);
        leaveItemsOut(items);
        findIdMaps(items);
      } else if (isFused(node, "pooled_lookup") || isFused(node, "quantized_lookup")) {
        findIdMaps(node->input(2));
      }
    }
  }

  void run() {
    fuseIdMaps();
    for (Node* node = block_->nodes().front(); node != block_->return_node(); node = node->next()) {
      for (Block* inner : node->blocks()) {
        auto own = std::ranges::any_of(allNodes(inner), matters)
                       ? search_.rehearsal.otherFor(inner, rewriter_)
                       : std::nullopt;
        BlockFuser(rewriter_, own ? *own : search_.rehearsal, inner).run();
      }
      node = fuseAt(node, Worth::IfItGains);
    }
  }

 private:
  enum class Worth : uint8_t { IfItGains, Always };

  // Returns the node after which the search goes on.
  Node* fuseAt(Node* node, Worth worth) {
    while (computesRows(node, rewriter_) && !search_.leftOut.contains(node)) {
      // The region's nodes go, and others move.
      Node* mark = Builder(node).constant(IValue())->node();
      if (rewriter_.facts.tentatively([&] { return fuseFrom(node, worth); })) return mark;
    }
    return node;
  }

  // The calls that compute jagged ids, one from each of their items.
  void findIdMaps(Value* ids) {
    Node* maker = makerOf(ids);
    if (maker->owningBlock() != block_ || !searched_.insert(ids).second) return;
    if (isLookup(maker)) return findIdMaps(maker->input(1));
    const IValue* seen = search_.rehearsal.find(ids);
    const bool isVector = seen != nullptr && seen->isTensor() && seen->toTensor().dim() == 1 &&
                          !seen->toTensor().is_floating_point();
    if (maker->kind() != c10::prim::ListConstruct && (!isVector || opRowOf(maker) == nullptr))
      return;
    const bool keepsItems = std::ranges::all_of(maker->inputs(), [&](const Value* input) {
      const IValue* own = search_.rehearsal.find(input);
      return own == nullptr || !own->isTensor() || own->toTensor().dim() <= 1;
    });
    if (!keepsItems) return;
    if (computesRows(maker, rewriter_) && !hasRowTrait(maker, rows::kJoins)) idMaps_.insert(maker);
    for (Value* input : maker->inputs()) findIdMaps(input);
  }

  // Their rows are items, so they get programs of their own, however few they are.
  void fuseIdMaps() {
    if (idMaps_.empty() || !rewriter_.settings.fusesLookups) return;
    std::unordered_set<Node*> others;
    for (Node* node : block_->nodes()) {
      if (!idMaps_.contains(node) && computesRows(node, rewriter_)) others.insert(node);
    }
    std::swap(others, search_.leftOut);
    for (Node* node = block_->nodes().front(); node != block_->return_node(); node = node->next())
      node = fuseAt(node, Worth::Always);
    // Some of those that were left out are gone.
    search_.leftOut.clear();
    for (Node* node : block_->nodes()) {
      if (others.contains(node) && computesRows(node, rewriter_)) search_.leftOut.insert(node);
    }
  }

  // Jagged items are not the rows of the batch, even if a sample has as many.
  void leaveItemsOut(Value* items) {
    Node* maker = items->node();
    if (isOp(maker, "aten::embedding") || isOp(maker, "recfuse::table_rows"))
      return leaveItemsOut(maker->input(1));
    const IValue* seen = search_.rehearsal.find(items);
    if (opRowOf(maker) == nullptr || seen == nullptr || !seen->isTensor() ||
        seen->toTensor().dim() != 1)
      return;
    if (computesRows(maker, rewriter_)) search_.leftOut.insert(maker);
    if (isTensor(maker->input(0))) leaveItemsOut(maker->input(0));
  }

  bool leave(c10::ArrayRef<Node*> nodes, const std::string& reason) {
    for (Node* node : nodes) {
      search_.leftOut.insert(node);
      if (matters(node) && !reason.empty() && (rewriter_.settings.fusesDense || !isProduct(node)))
        rewriter_.remarks.declined(node, "{} is in no row program: {}", nameOf(node), reason);
    }
    return false;
  }

  // If it returns false, more nodes are left out than before.
  bool fuseFrom(Node* first, Worth worth) {
    const Region region = growRegion(first, search_);
    if (region.computing.empty()) return leave(first, region.obstacle);
    RegionPlan planned = planRegion(region, rewriter_);
    if (worth == Worth::IfItGains && !isWorthFusing(planned, region, rewriter_.settings))
      return leave(region.computing, "");
    try {
      rows::OptimizedProgram optimized = rows::compile(planned.plan, planned.outlines);
      rewriter_.facts.assumptions().assumeDevice();
      keepSamples(planned, optimized.program);
      placeWeights(planned, optimized);
      const std::vector<Layer> layers = roundLayers(planned, optimized.program, rewriter_);
      describeRegion(region, planned, optimized, rewriter_);
      std::ranges::copy(layers, std::back_inserter(rewriter_.remarks.layers));
    } catch (const std::exception& failure) {
      return leave(region.computing, reasonFor(failure));
    }
    emit(region, planned);
    return true;
  }

  void placeWeights(RegionPlan& planned, const rows::OptimizedProgram& optimized) {
    const std::set<int>& packed = optimized.packable;
    std::vector<rows::Source>& sources = planned.plan.sources;
    std::vector<at::Tensor> weights;
    for (int i = 0; i < std::ssize(sources); ++i) {
      if (packed.contains(i) && sources[i].isWeight())
        weights.push_back(planned.outlines[i].toTensor());
      if (sources[i].kind == SourceKind::PackedWeight && !packed.contains(i))
        sources[i].kind =
            optimized.scored.contains(i) ? SourceKind::ScoredWeight : SourceKind::Weight;
    }
    if (!weights.empty()) {
      const auto cache = rewriter_.recipes.compute("recfuse::row_cache", {weights});
      rows::require(cache && rewriter_.recipes.isComputedFromWeights(*cache),
                    "its weights cannot be followed");
      planned.plan.cache = rewriter_.constants.indexOf(*cache);
    }
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i].isWeight())
        sources[i].index = rewriter_.constants.indexOf(planned.outlines[i].toTensor());
    }
  }

  void emit(const Region& region, RegionPlan& planned) {
    std::map<SourceKind, std::vector<Value*>> arguments;
    for (size_t i = 0; i < planned.sources.size(); ++i) {
      rows::Source& source = planned.plan.sources[i];
      if (source.isWeight() || source.kind == SourceKind::Integers) continue;
      std::vector<Value*>& list = arguments[source.kind];
      source.index = list.size();
      list.push_back(planned.sources[i]);
    }
    Node* last = region.computing.back();
    Value* weights = ConstantPool::listIn(rewriter_.graph);
    const Builder here(last);
    const std::vector<Value*>& others = arguments[SourceKind::Other];
    const auto results = here.fused("row_program", encodePlan(planned.plan),
                                    {weights, here.tensors(arguments[SourceKind::Request]),
                                     here.tensors(arguments[SourceKind::Input]),
                                     others.empty() ? here.constant(IValue()) : here.tuple(others)},
                                    planned.outputs.size());
    std::vector<Value*> standIns;
    for (size_t i = 0; i < results.size(); ++i) {
      const bool isMeasured = planned.measured.contains(planned.outputs[i]);
      if (isMeasured) standIns.push_back(results[i]);
      if (const IValue* seen = search_.rehearsal.find(planned.outputs[i]))
        search_.rehearsal.show(results[i], isMeasured ? standInFor(seen->toTensor()) : *seen);
    }
    rewriter_.replace(planned.outputs, results);
    std::vector<Node*> early;
    std::ranges::copy_if(planned.staying, std::back_inserter(early),
                         [&](Node* node) { return node->isBefore(last); });
    for (Node* node : early) node->moveBefore(last);
    std::vector<Node*> replaced = planned.calls;
    for (Node* call : planned.calls) replaced.push_back(resultsOf(call)[0]->node());
    destroyUnused(replaced);
    std::ranges::for_each(standIns, skipFirstSize);
  }

  Rewriter& rewriter_;
  Block* block_;
  RegionSearch search_;
  std::unordered_set<Node*> idMaps_;
  std::unordered_set<Value*> searched_;
};

}  // namespace

void fuseRows(Rewriter& rewriter) {
  const auto isCandidate = [&](Node* node) { return computesRows(node, rewriter); };
  if (std::ranges::none_of(allNodes(rewriter.graph.block()), isCandidate)) return;
  Rehearsal rehearsal(rewriter);
  BlockFuser(rewriter, rehearsal, rewriter.graph.block()).run();
}

}  // namespace recfuse
