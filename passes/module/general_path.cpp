#include "passes/module/general_path.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>

#include "passes/cleanup/cleanup.h"
#include "passes/ir/inlining.h"
#include "passes/module/finishing.h"

namespace recfuse {
namespace {

bool isStateConstant(const Node* node) {
  return node->kind() == c10::prim::Constant &&
         (holdsTensor(node->output()->type()) ||
          holdsType(node->output()->type(),
                    [](const TypePtr& type) { return type->kind() == c10::TypeKind::ClassType; }));
}

class CallInliner {
 public:
  CallInliner(TypePtr root, bool ranges) : root_(std::move(root)), ranges_(ranges) {}

  void run(Graph& graph) {
    for (bool inlined = true; std::exchange(inlined, false);) {
      for (Node* call : allNodes(graph.block())) {
        jit::GraphFunction* callee = calleeToInline(call);
        if (callee == nullptr) continue;
        std::vector<Node*> function;
        if (call->kind() == c10::prim::CallFunction) {
          function.push_back(call->input(0)->node());
          call->removeInput(0);
        }
        jit::inlineCallTo(call, callee, callee->graph().get());
        destroyUnused(function);
        inlined = true;
      }
    }
  }

  bool callsRoot(Node* node) const {
    return node->kind() == c10::prim::CallMethod && node->input(0)->type() == root_;
  }

 private:
  jit::GraphFunction* calleeToInline(Node* call) {
    jit::GraphFunction* callee = callsRoot(call) ? nullptr : jit::tryToGraphFunction(call);
    if (callee == nullptr) return nullptr;
    if (!verdicts_.contains(callee)) {
      const bool verdict = std::ranges::any_of(allNodes(callee->graph()->block()), [&](Node* node) {
        return isStateConstant(node) || (ranges_ && node->kind() == c10::prim::Enter) ||
               calleeToInline(node) != nullptr;
      });
      verdicts_[callee] = verdict;
    }
    return verdicts_[callee] ? callee : nullptr;
  }

  TypePtr root_;
  bool ranges_;
  std::unordered_map<const jit::GraphFunction*, bool> verdicts_;
};

Value* readConstant(const IValue& value, const TypePtr& type, Node* before, ModuleState& state,
                    ConstantPool& constants) {
  const Builder here(before);
  if (value.isTensor()) return constants.read(value.toTensor(), before);
  if (value.isObject())
    return here.attribute(before->owningGraph()->inputs()[0], state.adopt(value), value.type());
  if (!value.isList() && !value.isTuple() && !value.isGenericDict()) return here.constant(value);
  const TypePtr own = type->isUnionType() ? plainType(value.type()) : type;
  std::vector<Value*> items;
  const auto add = [&](const IValue& item) {
    const size_t last = own->containedTypeSize() - 1;
    items.push_back(readConstant(item, own->containedType(value.isTuple() ? items.size() : last),
                                 before, state, constants));
  };
  if (!value.isGenericDict()) {
    forEachChild(value, add);
    return here.op(value.isList() ? "prim::ListConstruct" : "prim::TupleConstruct", items, own);
  }
  for (const auto& entry : value.toGenericDict()) {
    add(entry.key());
    add(entry.value());
  }
  return here.op("prim::DictConstruct", items, own);
}

// Loading code, torch compares each string in it with all the others. A list is spared that.
void moveKeysToAttribute(Graph& graph, ModuleState& state) {
  constexpr size_t kManyKeys = 256;
  static const Names kTakesKeys{"aten::__getitem__", "prim::DictConstruct", "prim::ListConstruct"};
  std::vector<Node*> keys = allNodes(graph.block());
  std::erase_if(keys, [](Node* node) {
    return node->kind() != c10::prim::Constant || !constantString(node->output()) ||
           !std::ranges::all_of(node->output()->uses(), [](const jit::Use& use) {
             return kTakesKeys.contains(nameOf(use.user));
           });
  });
  if (keys.size() < kManyKeys) return;
  const IValue texts = c10::fmap(keys, [](Node* key) { return key->s(c10::attr::value); });
  Value* list = Builder(ConstantPool::listIn(graph)->node()->next())
                    .attribute(graph.inputs()[0], state.adopt(texts), texts.type());
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    Node* key = keys[static_cast<size_t>(i)];
    const Builder here(key);
    key->output()->replaceAllUsesWith(
        here.op("aten::__getitem__", {list, here.constant(i)}, c10::StringType::get()));
    key->destroy();
  }
}

}  // namespace

std::shared_ptr<Graph> generalPathOf(const jit::Method& method, ModuleState& state,
                                     ConstantPool& constants, bool dropsRanges) {
  std::shared_ptr<Graph> graph = method.graph()->copy();
  CallInliner inliner(state.module().type(), dropsRanges);
  inliner.run(*graph);
  restoreNumbers(*graph);
  Remarks ignored;
  if (dropsRanges) dropProfilerRanges(*graph, ignored);
  for (Node* node : allNodes(graph->block())) {
    if (inliner.callsRoot(node))
      node->s_(c10::attr::name, std::string(kGeneralPathPrefix) + node->s(c10::attr::name));
    if (!isStateConstant(node) || node->mustBeNone()) continue;
    Value* constant = node->output();
    constant->replaceAllUsesWith(readConstant(jit::toIValue(constant).value(),
                                              plainType(constant->type()), node, state, constants));
    node->destroy();
  }
  moveKeysToAttribute(*graph, state);
  keepLoopsInPlace(*graph);
  separateResults(*graph);
  return graph;
}

}  // namespace recfuse
