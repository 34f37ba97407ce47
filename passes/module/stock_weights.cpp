// With no op of ours to follow the weights, a method reads each from its attribute, and refuses to
// run once they are no longer as the rewrite found them.
#include <fmt/format.h>

#include "passes/module/finishing.h"

namespace recfuse {
namespace {

class PathReader {
 public:
  explicit PathReader(Graph& graph)
      : self_(graph.inputs()[0]), here_(ConstantPool::listIn(graph)->node()->next()) {}

  const Builder& here() const { return here_; }

  Value* read(const StatePath& path) {
    if (path.parent == nullptr) return self_;
    Value* holder = read(*path.parent);
    Value*& value = values_[{holder, c10::str(path.step)}];
    if (value != nullptr) return value;
    if (path.step.isNone()) return value = here_.op("prim::unchecked_cast", holder, path.type);
    const c10::TypeKind kind = holder->type()->kind();
    if (kind == c10::TypeKind::ClassType)
      return value = here_.attribute(holder, path.step.toStringRef(), path.type);
    return value =
               here_.op(kind == c10::TypeKind::TupleType ? "prim::TupleIndex" : "aten::__getitem__",
                        {holder, here_.constant(path.step)}, path.type);
  }

  Value* tensorAt(const StatePath& path) {
    Value* value = read(path);
    return isTensor(value) ? value
                           : here_.op("prim::unchecked_cast", value, c10::TensorType::get());
  }

 private:
  Value* self_;
  Builder here_;
  std::map<std::pair<Value*, std::string>, Value*> values_;
};

}  // namespace

std::vector<at::Tensor> readWeightsByName(Graph& graph, const ModuleState& state) {
  std::vector<at::Tensor> weights;
  const std::vector<Node*> nodes = allNodes(graph.block());
  std::optional<PathReader> reader;
  for (Node* node : nodes) {
    const auto tensor = node->outputs().size() == 1 ? constantTensor(node->output()) : std::nullopt;
    const StatePath* path = tensor && tensor->defined() ? state.pathOf(*tensor) : nullptr;
    if (path == nullptr) continue;
    if (!reader) reader.emplace(graph);
    node->output()->replaceAllUsesWith(reader->tensorAt(*path));
    weights.push_back(*tensor);
  }
  for (Node* node : nodes) {
    if (node->kind() == c10::prim::Constant && !node->hasUses()) node->destroy();
  }
  return weights;
}

void refuseChangedWeights(Graph& graph, const ModuleState& state,
                          const std::vector<at::Tensor>& weights) {
  if (weights.empty()) return;
  PathReader reader(graph);
  const Builder& here = reader.here();
  const auto differs = [&](Value* a, Value* b) {
    return here.op("aten::ne", {a, b}, c10::BoolType::get());
  };
  const auto deviceOf = [&](Value* tensor) {
    return here.op("prim::device", tensor, c10::DeviceObjType::get());
  };
  Value* device =
      deviceOf(here.op("aten::__getitem__", {ConstantPool::listIn(graph), here.constant(0)},
                       c10::TensorType::get()));
  std::unordered_set<const void*> checked;
  for (const at::Tensor& weight : weights) {
    if (state.pathOf(weight) == nullptr || !checked.insert(weight.unsafeGetTensorImpl()).second)
      continue;
    Value* now = reader.tensorAt(*state.pathOf(weight));
    const std::vector changes{differs(deviceOf(now), device),
                              differs(here.op("prim::dtype", now, c10::IntType::get()),
                                      here.constant(static_cast<int64_t>(weight.scalar_type()))),
                              differs(here.op("aten::size", now, c10::ListType::ofInts()),
                                      here.integers(weight.sizes().vec()))};
    Value* changed =
        here.op("aten::any", here.list(c10::BoolType::get(), changes), c10::BoolType::get());
    Node* check = here.node("prim::If", changed, {});
    Builder(check->addBlock()->return_node())
        .raise(fmt::format("recfuse: {} has another dtype, shape or device than this model was "
                           "rewritten for. Change the original, and rewrite that.",
                           state.nameOfTensor(weight)));
    check->addBlock();
  }
}

}  // namespace recfuse
