#include "passes/specializer/recipes.h"

#include <algorithm>
#include <map>

#include "ops/weights/digest.h"
#include "passes/rules/rule.h"
#include "passes/specializer/abstract.h"
#include "passes/specializer/trial_run.h"

namespace recfuse {
namespace {

// A result may be this large, or as large as its inputs.
constexpr size_t kFreeBytes = size_t{64} << 10;
// All results together may be this large, beside their share of the weights that they come from.
constexpr size_t kFreeTotalBytes = size_t{1} << 20;

const void* implOf(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

std::string keyOfValues(c10::ArrayRef<IValue> values) {
  std::string key;
  for (const IValue& value : values) {
    const std::string own = value.isList() || value.isTuple()
                                ? value.type()->repr_str() + keyOfValues(itemsIn(value))
                                : fingerprint(value);
    key += std::to_string(own.size()) + ":" + own;
  }
  return key;
}

bool fitsInPlan(const IValue& value) { return value.isTensor() || literalOperand(value); }

Operand operandOf(const IValue& value, ConstantPool& constants) {
  using Kind = Operand::Kind;
  if (const auto literal = literalOperand(value)) return *literal;
  if (value.isTensor())
    return {Kind::Entry, static_cast<int64_t>(constants.indexOf(value.toTensor()))};
  Operand operand{Kind::List};
  for (const IValue& item : itemsIn(value)) operand.items.push_back(operandOf(item, constants));
  return operand;
}

}  // namespace

const Recipes::Recipe* Recipes::recipeOf(const at::Tensor& tensor) const {
  const auto found = made_.find(implOf(tensor));
  return found != made_.end() ? found->second : nullptr;
}

// The constants of a frozen model have no name to be updated by, but may share their memory.
bool Recipes::isWeight(const at::Tensor& tensor) const {
  return tensor.defined() && !made_.contains(implOf(tensor)) &&
         (repeatable_ || state_.pathOf(tensor) != nullptr || state_.isVolatile(tensor));
}

void Recipes::forEachSource(const at::Tensor& tensor, std::unordered_set<const Recipe*>& visited,
                            const std::function<void(const at::Tensor&)>& visit) const {
  if (isWeight(tensor)) return visit(tensor);
  const Recipe* recipe = recipeOf(tensor);
  if (recipe == nullptr || !visited.insert(recipe).second) return;
  for (const at::Tensor& input : tensorsIn(recipe->inputs)) forEachSource(input, visited, visit);
}

bool Recipes::relyOnElements(const at::Tensor& tensor) {
  std::vector<at::Tensor> sources;
  std::unordered_set<const Recipe*> visited;
  forEachSource(tensor, visited, [&](const at::Tensor& source) { sources.push_back(source); });
  const auto canBeChecked = [&](const at::Tensor& source) {
    return repeatable_ && c10::isIntegralType(source.scalar_type(), true) &&
           !state_.isVolatile(source);
  };
  if (!std::ranges::all_of(sources, canBeChecked)) return false;
  reliedOn_.insert(reliedOn_.end(), sources.begin(), sources.end());
  return true;
}

std::optional<std::vector<int64_t>> Recipes::integersOf(const Value* value, c10::ScalarType dtype) {
  const auto tensor = constantTensor(value);
  if (!tensor || !tensor->is_cpu() || tensor->scalar_type() != dtype || !tensor->is_contiguous() ||
      !relyOnElements(*tensor))
    return std::nullopt;
  const at::Tensor wide = tensor->to(c10::kLong);
  return std::vector(wide.const_data_ptr<int64_t>(), wide.const_data_ptr<int64_t>() + wide.numel());
}

bool Recipes::run(Node* node, jit::Stack& stack, bool namesHost) {
  const std::vector<at::Tensor> given = tensorsIn(stack);
  const auto mayBeTensor = [](const Value* output) { return holdsTensor(output->type()); };
  const bool readsElements = !hasTrait(node, kMeasures);
  if (readsElements && !std::ranges::all_of(node->outputs(), mayBeTensor) &&
      !std::ranges::all_of(given, [&](const at::Tensor& each) { return relyOnElements(each); }))
    return false;
  static const Names kReadsRank{"aten::dim", "prim::dtype", "prim::layout"};
  if (!readsElements && !kReadsRank.contains(nameOf(node)))
    std::ranges::copy_if(given, std::back_inserter(measured_),
                         [&](const at::Tensor& each) { return isWeight(each); });
  if (std::ranges::any_of(node->outputs(), mayBeTensor)) {
    if (!isOp(node, "aten::pin_memory")) return runForTensors(node, stack, namesHost);
    stack.resize(1);
    return true;
  }
  return tryRun(node, stack);
}

std::optional<at::Tensor> Recipes::compute(std::string_view op, jit::Stack arguments) {
  // Only its types matter, which choose the overload.
  Graph graph;
  const auto inputs = c10::fmap(arguments, [&](const IValue& argument) {
    return graph.addInput()->setType(plainType(argument.type()));
  });
  Node* call = Builder(graph.return_node()).node(op, inputs, {c10::TensorType::get()});
  return run(call, arguments, false) ? std::optional(arguments[0].toTensor()) : std::nullopt;
}

bool Recipes::canRepeat(Node* node, const jit::Stack& inputs, bool namesHost) const {
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (!repeatable_ || namesHost || schema == nullptr || schema->is_vararg()) return false;
  const auto op = jit::findOperatorFor(schema->operator_name());
  const auto isGeneric = [](const c10::Argument& each) { return each.type()->hasFreeVariables(); };
  return op && op->hasOperation() && op->schema() == *schema &&
         std::ranges::none_of(schema->arguments(), isGeneric) &&
         std::ranges::all_of(inputs, [](const IValue& input) {
           return input.isList() ? std::ranges::all_of(input.toListRef(), fitsInPlan)
                                 : fitsInPlan(input);
         });
}

bool Recipes::runForTensors(Node* node, jit::Stack& stack, bool namesHost) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  std::string key = c10::str(nameOf(node), schema != nullptr ? schema->overload_name() : "",
                             namesHost ? " host " : " ", keyOfValues(stack));
  if (const auto found = calls_.find(key); found != calls_.end()) {
    stack = found->second.second;
    return true;
  }
  const jit::Stack inputs = stack;
  const std::vector<at::Tensor> given = tensorsIn(inputs);
  std::unordered_set<const void*> storages;
  const size_t allowed = std::max(kFreeBytes, newBytesIn(inputs, storages));
  const size_t givenCount = storages.size();
  for (const at::Tensor& tensor : given) {
    if (!made_.contains(implOf(tensor))) givenBytes_ += newBytesIn({tensor}, givenStorages_);
  }
  const bool follows =
      !hasTrait(node, kMeasures) &&
      std::ranges::any_of(given, [&](const at::Tensor& each) { return dependsOnWeights(each); });
  size_t& total = follows ? computedBytes_ : savedBytes_;
  const size_t budget = kFreeTotalBytes + (follows ? 2 * givenBytes_ : givenBytes_ / 10);
  const size_t limit = std::min(allowed, budget - total);
  if (mayAllocateOver(node, stack, limit) || !tryRun(node, stack)) return false;
  const size_t bytes = newBytesIn(stack, storages);
  if (bytes > limit) return false;

  std::vector<at::Tensor> results = tensorsIn(stack);
  const auto isNew = [&](const at::Tensor& result) {
    return std::ranges::none_of(given,
                                [&](const at::Tensor& each) { return each.is_same(result); });
  };
  const Recipe* recipe = nullptr;
  if (follows && std::ranges::any_of(results, isNew)) {
    const auto isVolatile = [&](const at::Tensor& each) { return state_.isVolatile(each); };
    const auto isOnCpu = [](const at::Tensor& each) { return each.defined() && each.is_cpu(); };
    const bool onlyViews = storages.size() == givenCount;
    if (!canRepeat(node, inputs, namesHost) || !std::ranges::all_of(results, isOnCpu) ||
        (!onlyViews && std::ranges::any_of(given, isVolatile)))
      return false;
    recipe = &recipes_.emplace_back(
        Recipe{recipes_.size(), schema->operator_name(), inputs, results, onlyViews});
  }
  for (const at::Tensor& result : results) {
    if (isNew(result)) made_.try_emplace(implOf(result), recipe);
  }
  total += bytes;
  calls_.try_emplace(std::move(key), inputs, stack);
  return true;
}

bool Recipes::readsInferenceTensor() const {
  return std::ranges::any_of(recipes_, [](const Recipe& recipe) {
    return !recipe.onlyViews &&
           std::ranges::any_of(tensorsIn(recipe.inputs), &at::Tensor::is_inference);
  });
}

void Recipes::describe(ConstantPool& constants, WeightsPlan& plan) const {
  const size_t keptCount = constants.tensors().size();
  std::map<size_t, std::pair<const Recipe*, WeightStep>> steps;
  // The pool grows by what the steps read.
  for (size_t entry = 1; entry < constants.tensors().size(); ++entry) {
    const Recipe* recipe = recipeOf(constants.tensors()[entry]);
    if (recipe == nullptr || steps.contains(recipe->order)) continue;
    const auto operands =
        c10::fmap(recipe->inputs, [&](const IValue& input) { return operandOf(input, constants); });
    steps[recipe->order] = {recipe, {recipe->op.name, recipe->op.overload_name, operands}};
  }
  std::map<size_t, int64_t> sources;
  std::unordered_set<const Recipe*> visited;
  for (auto& [order, each] : steps) {
    auto& [recipe, step] = each;
    for (const at::Tensor& result : recipe->results) {
      const auto entry = recipeOf(result) == recipe ? constants.find(result) : std::nullopt;
      step.results.push_back({entry, digestOf(result), entry && *entry < keptCount});
    }
    plan.steps.push_back(std::move(step));
    if (recipe->onlyViews) continue;
    for (const at::Tensor& input : tensorsIn(recipe->inputs)) {
      forEachSource(input, visited,
                    [&](const at::Tensor& source) { sources[constants.indexOf(source)]; });
    }
  }
  for (const at::Tensor& tensor : reliedOn_) {
    int64_t& digest = sources[constants.indexOf(tensor)];
    if (digest == kAnyDigest) digest = digestOfElements(tensor);
  }
  for (const auto& [entry, digest] : sources) plan.sources.push_back({entry, digest});
}

}  // namespace recfuse
