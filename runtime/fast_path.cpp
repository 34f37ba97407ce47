#include "runtime/fast_path.h"

#include "passes/ir/inlining.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

// Returns the type of the tuple.
TypePtr wrapResults(Block* block, bool cpuOnly) {
  Node* choice = block->outputs()[0]->node();
  if (!isGuard(choice) || choice->outputs().size() != 1 || choice->owningBlock() != block) {
    block->replaceOutput(0, Builder(block->return_node()).tuple(block->outputs()));
    return block->outputs()[0]->type();
  }
  TypePtr tuple = wrapResults(choice->blocks()[0], cpuOnly);
  choice->output()->setType(c10::OptionalType::create(tuple));
  if (!cpuOnly && isGuard(choice->blocks()[1]->outputs()[0]->node())) {
    wrapResults(choice->blocks()[1], cpuOnly);
  } else {
    choice->eraseBlock(1);
    Block* miss = choice->addBlock();
    miss->registerOutput(Builder(miss->return_node()).constant(IValue()));
  }
  return tuple;
}

// Follows what may share memory with the module.
class StateReach {
 public:
  explicit StateReach(Graph& graph) : nodes_(allNodes(graph.block())), reached_{graph.inputs()[0]} {
    for (size_t before = 0; before != reached_.size();) {
      before = reached_.size();
      for (Node* node : nodes_) follow(node);
    }
  }

  bool isUntouched() const {
    return std::ranges::none_of(nodes_, [&](Node* node) { return touches(node); });
  }

 private:
  bool isReached(const Value* value) const {
    return (holdsTensor(value->type()) || holdsContainer(value->type())) &&
           (reached_.contains(value) || value->node()->kind() == c10::prim::Constant);
  }

  void follow(Node* node) {
    bool passesOn = false;
    for (size_t i = 0; i < node->inputs().size(); ++i)
      passesOn |=
          isReached(node->input(i)) && (!node->blocks().empty() || mayReturnPartOf(node, i));
    for (Block* block : node->blocks()) {
      for (const Value* output : block->outputs()) passesOn |= isReached(output);
      if (passesOn) reached_.insert(block->inputs().begin(), block->inputs().end());
    }
    if (passesOn) reached_.insert(node->outputs().begin(), node->outputs().end());
  }

  bool touches(Node* node) const {
    if (!node->blocks().empty() || node->kind() == c10::prim::RaiseException ||
        node->kind() == c10::prim::Constant || hasTrait(node, kRepairs))
      return false;
    const bool isStore = node->kind() == c10::prim::SetAttr;
    if (!isStore && node->hasSideEffects()) return true;
    // An op of torch or FBGEMM without a rule still tells of its writes in its schema.
    const c10::FunctionSchema* schema = node->maybeSchema();
    const bool isKnown = node->kind().is_aten() || nameOf(node).starts_with("fbgemm::");
    if (!isTrusted(node) && (!isKnown || schema == nullptr)) return true;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      const bool writes = isStore           ? i == 0
                          : isTrusted(node) ? writesTo(node, i)
                                            : schema->is_mutable();
      // A container that is written takes in the other inputs, which could be written later.
      const auto mayBeWritten =
          isTensor(node->input(i)) ? node->inputs().slice(i, 1) : node->inputs();
      if (writes && std::ranges::any_of(mayBeWritten, [&](Value* each) { return isReached(each); }))
        return true;
    }
    return false;
  }

  std::vector<Node*> nodes_;
  std::unordered_set<const Value*> reached_;
};

}  // namespace

bool isGuard(const Node* node) {
  return node->kind() == c10::prim::If && isOp(node->input()->node(), "recfuse::request_matches");
}

std::shared_ptr<Graph> fastPathOf(const jit::Module& module, bool cpuOnly) {
  std::shared_ptr<Graph> graph = module.get_method("forward").graph()->copy();
  wrapResults(graph->block(), cpuOnly);
  return graph;
}

WarmUpKind warmUpKindOf(const jit::Module& module) {
  const PlainModes modes;
  const std::shared_ptr<Graph> graph = inlinedCopy(*fastPathOf(module, /*cpuOnly=*/false));
  if (!StateReach(*graph).isUntouched()) return WarmUpKind::None;
  return std::ranges::any_of(allNodes(graph->block()), drawsRandom) ? WarmUpKind::DrawsRandom
                                                                    : WarmUpKind::Harmless;
}

}  // namespace recfuse
