// Before:  a = embedding_bag(t1, ids1, recfuse::offsets(lengths1));  b = embedding(t2, ids2)
//          outs = recfuse::regroup(plan, [a, b, dense])
// After:   outs = recfuse::pooled_lookup(plan, tables, [ids1, lengths1, ids2, dense])
// When:    each table is a constant float matrix, bags pool by sum or mean with no padding_idx,
//          only the regrouping uses a lookup's result, and nothing is written in between. A bag
//          that joins no others becomes a node of its own.
#include <algorithm>

#include "ops/core/tensors.h"
#include "ops/lookup/lookup_plan.h"
#include "passes/fusions/offsets/scans.h"
#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {
namespace {

struct Bags {
  BagSource spec;
  std::vector<Value*> inputs;
  size_t key = 0;
};

std::optional<std::string> obstacleTo(Node* lookup, Rewriter& rewriter) {
  const auto table = constantTensor(lookup->input(0));
  if (!table) return "its table is not a constant";
  if (table->dim() != 2 || table->stride(1) != 1 || table->size(1) == 0 ||
      table->size(1) > kMaxPlanValue || !isKernelFloat(table->scalar_type())) {
    return "its table is not a float32, float16 or bfloat16 matrix of dense rows";
  }
  if (isOp(lookup, "aten::embedding")) {
    return rewriter.facts.assumeRank(lookup->input(1), 1)
               ? std::nullopt
               : std::optional("its ids are not known to be 1-D");
  }
  const auto mode = constantInt(argument(lookup, "mode"));
  const Value* weights = argument(lookup, "per_sample_weights");
  if (mode != 0 && mode != 1) return "it pools by neither sum nor mean";
  if (isGiven(argument(lookup, "padding_idx"))) return "it has a padding_idx";
  if (std::ranges::any_of(lookup->outputs().slice(1), &Value::hasUses))
    return "one of its extra outputs is used";
  if (!constantBool(argument(lookup, "include_last_offset")))
    return "include_last_offset is not a constant";
  if (isGiven(weights) && (!isTensor(weights) || mode != 0))
    return "its weights may be None, or come with a mean";
  return std::nullopt;
}

// A row program would also take in the nodes that make the ids or the offsets of each feature.
bool suitsRowProgram(Node* lookup, const PassSettings& settings) {
  if (!settings.makesRowPrograms() || !settings.fusesLookups || settings.samples.empty())
    return false;
  Node* maker = lookup->input(1)->node();
  if (isOp(lookup, "aten::embedding_bag"))
    return isOp(lookup->input(2)->node(), "aten::arange") ||
           (isOp(maker, "aten::to") && maker->input(0)->node()->kind() == c10::aten::__getitem__);
  if (Node* list = unpackedFrom(lookup->input(1))) return isOp(list, "aten::unbind");
  return maker->kind().is_aten() && maker->kind() != c10::aten::__getitem__;
}

// Builds one fused node, in the place of `anchor`.
class LookupFuser {
 public:
  LookupFuser(Rewriter& rewriter, Node* anchor, bool isLastChance)
      : rewriter_(rewriter), anchor_(anchor), isLastChance_(isLastChance) {}

  bool fuseRegrouping() {
    const auto columns = planOf<ColumnPlan>(anchor_);
    const std::vector<Value*> sources = anchor_->input(1)->node()->inputs().vec();
    if (columns.inputCount() != columns.sources.size()) return false;
    // The op wants its features first.
    std::vector<size_t> order;
    std::vector<size_t> others;
    for (size_t i = 0; i < sources.size(); ++i) {
      const bool pools = columns.sources[i].broadcast == Broadcast::None &&
                         rewriter_.facts.tentatively([&] { return canPool(sources[i]); });
      (pools ? order : others).push_back(i);
    }
    // Under FBGEMM's rules the first source sets the rows, and must stay first.
    if (order.empty() || (columns.fbgemmRules && order[0] != 0)) return false;
    for (const size_t i : order) addFeature(sources[i]->node());
    order.insert(order.end(), others.begin(), others.end());
    for (const size_t i : others) inputs_.push_back(sources[i]);
    plan_.columns = reorderSources(columns, order);
    emit(anchor_->outputs(), anchor_->input(2));
    return true;
  }

  void fuseAlone() {
    addFeature(anchor_);
    const int64_t width = anchor_->input(0)->node()->t(c10::attr::value).size(1);
    plan_.columns = {{{.width = width}}, {{{0, 0, width}}}};
    emit(anchor_->output(0), Builder(anchor_).constant(IValue()));
  }

 private:
  void emit(c10::ArrayRef<Value*> old, Value* repeats) {
    Value* tables = ConstantPool::listIn(rewriter_.graph);
    const Builder here(anchor_);
    const auto results = here.fused("pooled_lookup", encodePlan(plan_),
                                    {tables, here.tensors(inputs_), repeats}, old.size());
    rewriter_.replace(old, results);
    rewriter_.remarks.applied(anchor_, "fused {} lookups and {} scans into {} outputs",
                              plan_.features.size(), scans_, results.size());
    rewriter_.retire(anchor_);
  }

  bool canPool(Value* source) {
    Node* lookup = source->node();
    if (lookupBehind(source) != lookup ||
        (!isLastChance_ && suitsRowProgram(lookup, rewriter_.settings)) ||
        obstacleTo(lookup, rewriter_))
      return false;
    const char* reason = nullptr;
    if (!rewriter_.aliases.canMove(lookup, anchor_)) reason = "something is written between them";
    if (onlyUser(source) != anchor_->input(1)->node()) reason = "its result has other users";
    if (reason != nullptr && isLastChance_ == isOp(lookup, "aten::embedding"))
      rewriter_.remarks.declined(lookup, "a lookup stays apart from its cat: {}", reason);
    return reason == nullptr;
  }

  void addFeature(Node* lookup) {
    const Bags bags = bagsOf(lookup);
    const auto [found, added] =
        bagIndices_.try_emplace({bags.spec, bags.inputs}, plan_.bags.size());
    if (added) {
      plan_.bags.push_back(bags.spec);
      inputs_.insert(inputs_.end(), bags.inputs.begin(), bags.inputs.end());
      scans_ += bags.spec.bounds == Bounds::Lengths ? 1 : 0;
    }
    const at::Tensor table = lookup->input(0)->node()->t(c10::attr::value);
    plan_.features.push_back({found->second, bags.key, rewriter_.constants.indexOf(table),
                              constantInt(argument(lookup, "mode")) == 1, bags.spec.weighted,
                              featureName(lookup->input(1), table)});
    rewriter_.retire(lookup);
  }

  std::string featureName(const Value* ids, const at::Tensor& table) const {
    const auto key = ids->node()->kind() == c10::aten::__getitem__
                         ? constantString(ids->node()->input(1))
                         : std::nullopt;
    const std::string name = key.value_or(rewriter_.state.nameOfTensor(table));
    return name.empty() ? fmt::format("#{}", plan_.features.size()) : name;
  }

  // The node's result is made at the anchor instead.
  bool canAbsorb(Node* node) const {
    return rewriter_.aliases.canMove(node, anchor_) &&
           rewriter_.aliases.isUnchangedBetween(node->output(0), node, anchor_);
  }

  std::optional<ScanMatch> scanBehind(Value* offsets) {
    return isOp(offsets->node(), "recfuse::offsets_1") && canAbsorb(offsets->node())
               ? matchScan(offsets->node(), rewriter_)
               : std::nullopt;
  }

  Bags bagsOf(Node* lookup) {
    if (isOp(lookup, "aten::embedding")) return {{.bounds = Bounds::OnePerBag}, {lookup->input(1)}};
    const bool hasLast = constantBool(argument(lookup, "include_last_offset")) == true;
    Value* weights = argument(lookup, "per_sample_weights");
    Bags bags{{.bounds = hasLast ? Bounds::Offsets : Bounds::Starts, .weighted = isGiven(weights)},
              {lookup->input(1), lookup->input(2)}};
    if (bags.spec.weighted) bags.inputs.push_back(weights);
    // For one key, reading the lengths of all would cost more than it saves.
    if (hasLast && lookup != anchor_) {
      if (auto packed = rewriter_.facts.tentatively([&] { return packedBags(bags); }))
        return *packed;
    }
    const auto scan = scanBehind(bags.inputs[1]);
    if (scan && scan->offsets == bags.inputs[1] &&
        scan->spec.kind == (hasLast ? ScanKind::Complete : ScanKind::Exclusive)) {
      bags.spec.bounds = Bounds::Lengths;
      bags.spec.scan = scan->spec;
      bags.inputs[1] = scan->lengths;
      rewriter_.retire(scan->nodes);
    }
    return bags;
  }

  // Key k of a jagged tensor: values.split(sizes)[k] and scan(lengths).unbind()[k].
  std::optional<Bags> packedBags(Bags bags) {
    Value* offsets = bags.inputs[1];
    Node* unbind = unpackedFrom(offsets);
    if (unbind == nullptr || !isOp(unbind, "aten::unbind") || constantInt(unbind->input(1)) != 0)
      return std::nullopt;
    const auto scan = scanBehind(unbind->input(0));
    if (!scan || scan->offsets != unbind->input(0) || scan->spec.kind != ScanKind::Complete)
      return std::nullopt;
    bags.key = offsets->offset();
    bags.spec = {Bounds::Lengths, scan->spec, offsets->node()->outputs().size(),
                 bags.spec.weighted};
    std::vector<Node*> nodes = scan->nodes;
    nodes.insert(nodes.end(), {unbind, offsets->node()});
    Value* sizes = nullptr;
    for (size_t i = 0; i < bags.inputs.size(); i += 2) {
      Value* piece = bags.inputs[i];
      Node* split = unpackedFrom(piece);
      if (split == nullptr || !isSplit(split) || constantInt(split->input(2)) != 0 ||
          piece->offset() != bags.key || piece->node()->outputs().size() != bags.spec.packedKeys) {
        return std::nullopt;
      }
      if (i == 0) sizes = split->input(1);
      if (isInt(sizes) || sizes != split->input(1) || !canAbsorb(split)) return std::nullopt;
      nodes.insert(nodes.end(), {split, piece->node()});
      bags.inputs[i] = split->input(0);
    }
    bags.inputs[1] = scan->lengths;
    bags.spec.sized = !areRowSums(sizes, scan->lengths);
    if (bags.spec.sized) {
      bags.inputs.push_back(tensorOf(sizes));
    } else {
      nodes.insert(nodes.end(), {sizes->node()->input(0)->node(), sizes->node()});
    }
    rewriter_.retire(nodes);
    return bags;
  }

  // lengths.sum(1).tolist(), which the op works out anyway.
  bool areRowSums(Value* sizes, Value* lengths) {
    Value* matrix = summedMatrixOf(sizes, rewriter_.facts);
    return matrix != nullptr && areSameMatrix(matrix, lengths, rewriter_.facts) &&
           canAbsorb(sizes->node()->input(0)->node());
  }

  Value* tensorOf(Value* sizes) {
    Value*& tensor = sizeTensors_[sizes];
    if (tensor != nullptr) return tensor;
    const Builder here(anchor_);
    Value* none = here.constant(IValue());
    return tensor = here.op("aten::tensor", {sizes, none, none, here.constant(false)},
                            c10::TensorType::get());
  }

  Rewriter& rewriter_;
  Node* anchor_;
  bool isLastChance_;

  LookupPlan plan_;
  std::vector<Value*> inputs_;
  std::map<std::pair<BagSource, std::vector<Value*>>, size_t> bagIndices_;
  std::unordered_map<Value*, Value*> sizeTensors_;
  size_t scans_ = 0;
};

void fuseAll(Rewriter& rewriter, bool isLastChance) {
  rewriter.tryEach([&](Node* node) {
    return isFused(node, "regroup") && LookupFuser(rewriter, node, isLastChance).fuseRegrouping();
  });
  rewriter.tryEach([&](Node* node) {
    if (node->outputs().empty() || lookupBehind(node->output(0)) != node ||
        (!isLastChance && suitsRowProgram(node, rewriter.settings)))
      return false;
    auto obstacle = obstacleTo(node, rewriter);
    if (!obstacle && isOp(node, "aten::embedding"))
      obstacle = "it only copies rows, and goes into no cat";
    if (obstacle && isLastChance) rewriter.remarks.declined(node, "a lookup stays: {}", *obstacle);
    if (!obstacle) LookupFuser(rewriter, node, isLastChance).fuseAlone();
    return !obstacle;
  });
}

}  // namespace

void fuseLookups(Rewriter& rewriter) { fuseAll(rewriter, false); }

void fuseRemainingLookups(Rewriter& rewriter) { fuseAll(rewriter, true); }

}  // namespace recfuse
