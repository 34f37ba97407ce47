#include "passes/fusions/rows/rehearsal.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_strided.h>

#include "ops/request/request_probe.h"
#include "ops/rows/compile.h"
#include "ops/weights/digest.h"
#include "passes/fusions/rows/row_nodes.h"
#include "passes/specializer/trial_run.h"

namespace recfuse {
namespace {

// Whoever rewrites a model draws the same numbers afterwards as without that.
bool tryRunKeepingSeed(Node* node, jit::Stack& stack) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const auto locked = [&](const auto& body) {
    const std::scoped_lock lock(generator.mutex());
    return body();
  };
  const at::Tensor state = locked([&] { return generator.get_state(); });
  const bool ran = tryRun(node, stack);
  locked([&] { generator.set_state(state); });
  return ran;
}

// An op that we do not know is given only copies, and so no object.
bool mayRehearse(Node* node) {
  const auto hasState = [](const Value* input) {
    return !isNone(input) && holdsType(input->type(), [](const TypePtr& type) {
      return type->kind() == c10::TypeKind::ClassType || type->kind() == c10::TypeKind::AnyType ||
             type->kind() == c10::TypeKind::GeneratorType;
    });
  };
  if (node->hasSideEffects() || node->maybeSchema() == nullptr) return false;
  if (isTrusted(node) && !drawsRandom(node)) return true;
  return !node->kind().is_prim() && !node->outputs().empty() &&
         std::ranges::none_of(node->inputs(), hasState);
}

// It changes only copies, and leaves out what might do more than compute.
class SampleRun {
 public:
  SampleRun(Rewriter& rewriter, const std::vector<IValue>& sample) : rewriter_(rewriter) {
    const auto inputs = rewriter.graph.inputs();
    values_[inputs[0]] = rewriter.state.module()._ivalue();
    const IValue copy = IValue(c10::ivalue::Tuple::create(sample)).deepcopy();
    for (size_t i = 0; i < sample.size() && i + 1 < inputs.size(); ++i)
      bind(inputs[i + 1], copy.toTupleRef().elements()[i]);
  }

  // False if the sample raises.
  bool run(Block* block) {
    blocks.insert(block);
    return std::all_of(block->nodes().begin(), block->nodes().end(),
                       [&](Node* node) { return runNode(node); });
  }

  std::unordered_map<size_t, IValue> seen;
  std::unordered_map<size_t, const char*> hiders;
  std::unordered_set<const Block*> blocks;
  int64_t rowsOfResults() const {
    Value* result = rewriter_.graph.outputs()[0];
    int64_t rows = 1;
    for (const Value* part :
         result->node()->kind().is_prim() ? result->node()->inputs() : c10::ArrayRef(result)) {
      const auto found = seen.find(part->unique());
      if (found != seen.end() && found->second.isTensor() && found->second.toTensor().dim() > 0)
        rows = std::max(rows, found->second.toTensor().size(0));
    }
    return rows;
  }

 private:
  void bind(const Value* value, const IValue& given) {
    if (value->hasUses()) values_[value] = given;
    seen[value->unique()] = given.isInt() || isTorchBind(given) ? given : IValue();
    if (!given.isTensor()) return;
    const at::Tensor& tensor = given.toTensor();
    if (tensor.defined() && isPlain(tensor.detach(), c10::kCPU))
      seen[value->unique()] =
          at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
  }

  std::optional<IValue> take(Value* value) {
    if (value->node()->kind() == c10::prim::Constant) {
      const auto constant = jit::toIValue(value);
      return isTensor(value) && rewriter_.aliases.isWritten(value) ? constant->deepcopy()
                                                                   : *constant;
    }
    if (ConstantPool::isList(value)) return rewriter_.constants.tensors();
    const auto found = values_.find(value);
    if (found == values_.end()) return std::nullopt;
    const bool staysNeeded = loops_ > 0 || ++reads_[value] < value->uses().size();
    return staysNeeded ? found->second : std::move(values_.extract(found).mapped());
  }

  bool runBranch(Node* node, bool condition) {
    Block* taken = node->blocks()[condition ? 0 : 1];
    if (!run(taken)) return false;
    for (Value* output : node->outputs()) {
      passOn(taken->outputs()[output->offset()], output);
    }
    return true;
  }

  void passOn(Value* from, const Value* to) {
    if (const auto result = take(from)) return bind(to, *result);
    if (hiders.contains(from->unique())) hiders[to->unique()] = hiders[from->unique()];
  }

  // The stack holds the most trips, whether to make one, and what they carry.
  bool runLoop(Node* node, jit::Stack stack) {
    constexpr int64_t kMostTrips = 10'000;
    Block* body = node->blocks()[0];
    const int64_t trips = stack[0].toInt();
    for (int64_t trip = 0; trip < trips && stack[1].toBool(); ++trip) {
      if (++trips_ > kMostTrips || isDoubtful_) return skip(node);
      bind(body->inputs()[0], trip);
      for (size_t i = 2; i < stack.size(); ++i) bind(body->inputs()[i - 1], stack[i]);
      ++loops_;
      const bool ends = run(body);
      stack.resize(1);
      for (Value* output : body->outputs()) {
        if (auto value = take(output)) stack.push_back(std::move(*value));
      }
      --loops_;
      if (!ends) return false;
      if (stack.size() < node->inputs().size()) return skip(node, body->outputs());
    }
    for (Value* output : node->outputs()) bind(output, stack[output->offset() + 2]);
    return true;
  }

  // The nodes that only the interpreter knows.
  bool rearrange(Node* node, jit::Stack& stack) {
    const c10::Symbol kind = node->kind();
    if (kind == c10::prim::ListConstruct) {
      c10::impl::GenericList list(node->output()->type()->containedType(0));
      for (IValue& item : stack) list.push_back(std::move(item));
      stack = {list};
    } else if (kind == c10::prim::DictConstruct) {
      const TypePtr& type = node->output()->type();
      c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
      for (size_t i = 0; i < stack.size(); i += 2) dict.insert_or_assign(stack[i], stack[i + 1]);
      stack = {dict};
    } else if (kind == c10::prim::TupleConstruct) {
      stack = {c10::ivalue::Tuple::create(stack)};
    } else if (kind == c10::prim::ListUnpack || kind == c10::prim::TupleUnpack) {
      stack = itemsIn(stack[0]);
    } else if (kind == c10::prim::SetAttr) {
      stores_[{stack[0].toObject(), node->s(c10::attr::name)}] = stack[1];
      stack.clear();
    } else if (kind == c10::prim::GetAttr) {
      if (const auto stored = stores_.find({stack[0].toObject(), node->s(c10::attr::name)});
          stored != stores_.end()) {
        stack = {stored->second};
        return true;
      }
      const c10::ivalue::Object& object = stack[0].toObjectRef();
      const auto slot = object.type()->findAttributeSlot(node->s(c10::attr::name));
      if (!slot) return false;
      // An object is safe, since no store in one reaches it.
      const IValue field = object.getSlot(*slot);
      stack = {field.isObject() || !rewriter_.aliases.writesShared(node->output()->type())
                   ? field
                   : field.deepcopy()};
    } else if (kind != c10::prim::unchecked_cast) {
      return false;
    }
    return stack.size() == node->outputs().size();
  }

  // What it would have checked or written, later ops can no longer count on.
  bool skip(Node* node, c10::ArrayRef<Value*> needed = {}) {
    const char* hider = node->kind().toQualString();
    for (const Value* input : needed.empty() ? node->inputs() : needed) {
      if (hiders.contains(input->unique())) hider = hiders[input->unique()];
    }
    for (const Value* output : node->outputs()) {
      values_.erase(output);
      hiders[output->unique()] = hider;
    }
    isDoubtful_ |= !node->blocks().empty() || node->kind() == c10::prim::SetAttr;
    for (size_t i = 0; i < node->inputs().size(); ++i)
      isDoubtful_ |= holdsTensor(node->input(i)->type()) && writesTo(node, i);
    return true;
  }

  bool runNode(Node* node) {
    if (node->kind() == c10::prim::RaiseException) return false;
    if (node->kind() == c10::prim::Constant) return true;
    jit::Stack stack;
    for (Value* input : node->inputs()) {
      if (auto value = take(input)) stack.push_back(std::move(*value));
    }
    if (stack.size() < node->inputs().size() || (isDoubtful_ && trustsBounds(node)))
      return skip(node);
    if (node->kind() == c10::prim::If) return runBranch(node, stack[0].toBool());
    if (node->kind() == c10::prim::Loop) return runLoop(node, std::move(stack));
    if (node->kind() == c10::prim::tolist || node->kind() == c10::prim::TupleIndex) {
      if (!tryRun(node, stack)) return false;
    } else if (hasTrait(node, kStructural)) {
      if (!rearrange(node, stack)) return skip(node);
    } else if (!mayRehearse(node)) {
      return skip(node);
    } else if (isTrusted(node) && !drawsRandom(node) ? !tryRun(node, stack)
                                                     : !tryRunKeepingSeed(node, stack)) {
      return false;
    }
    for (size_t i = 0; i < std::min(stack.size(), node->outputs().size()); ++i)
      bind(node->output(i), stack[i]);
    return true;
  }

  Rewriter& rewriter_;
  std::unordered_map<const Value*, IValue> values_;
  std::unordered_map<const Value*, size_t> reads_;
  // What the fields of objects would hold now.
  std::map<std::pair<c10::intrusive_ptr<c10::ivalue::Object>, std::string>, IValue> stores_;
  bool isDoubtful_ = false;
  // How many it is in, and the trips of all so far.
  int loops_ = 0;
  int64_t trips_ = 0;
};

int64_t elementsIn(const std::vector<IValue>& sample) {
  int64_t count = 0;
  for (const IValue& argument : sample)
    forEachTensor(argument, [&](const at::Tensor& tensor) { count += tensor.numel(); });
  return count;
}

// Those that the guard lets in, with the largest first.
std::vector<std::vector<IValue>> fittingSamples(Rewriter& rewriter) {
  const RequestMatcher guard(rewriter.facts.assumptions().guard().plan);
  std::vector<std::vector<IValue>> samples;
  std::ranges::copy_if(rewriter.settings.samples, std::back_inserter(samples),
                       [&](const auto& sample) {
                         return guard.matches(c10::kCPU, c10::ivalue::Tuple::create(sample));
                       });
  std::ranges::stable_sort(samples, std::greater(), elementsIn);
  return samples;
}

}  // namespace

Rehearsal::Rehearsal(Rewriter& rewriter) {
  constexpr size_t kMostTries = 3;
  const rows::TwinModes modes;
  const auto samples = fittingSamples(rewriter);
  for (const std::vector<IValue>& sample :
       c10::ArrayRef(samples).slice(0, std::min(samples.size(), kMostTries))) {
    SampleRun run(rewriter, sample);
    const bool ends = run.run(rewriter.graph.block());
    if (!ends && run.seen.size() <= seen_.size()) continue;
    batch_ = run.rowsOfResults();
    seen_ = std::move(run.seen);
    hiders_ = std::move(run.hiders);
    taken_ = std::move(run.blocks);
    if (!ends) continue;
    // With one row, calls that mix rows would pass for calls that do not.
    for (auto& [value, outline] : seen_) {
      if (batch_ > 1 || !outline.isTensor() || outline.toTensor().dim() == 0 ||
          outline.toTensor().size(0) != 1)
        continue;
      std::vector<int64_t> sizes = outline.toTensor().sizes().vec();
      sizes[0] = 2;
      outline = outline.toTensor().new_empty(sizes);
    }
    return;
  }
}

std::optional<Rehearsal> Rehearsal::otherFor(const Block* branch, Rewriter& rewriter) {
  constexpr int kMostBranches = 8;
  constexpr size_t kMostTries = 8;
  const Node* owner = branch->owningNode();
  if (taken_.contains(branch) || !taken_.contains(owner->owningBlock()) ||
      owner->kind() != c10::prim::If || ++branchesTried_ > kMostBranches)
    return std::nullopt;
  const rows::TwinModes modes;
  // Most branches are for small requests.
  const auto samples = fittingSamples(rewriter);
  for (size_t i = 1; i <= std::min(samples.size(), kMostTries); ++i) {
    SampleRun run(rewriter, samples[samples.size() - i]);
    if (!run.run(rewriter.graph.block()) || !run.blocks.contains(branch)) continue;
    Rehearsal other;
    other.batch_ = run.rowsOfResults();
    other.seen_ = std::move(run.seen);
    other.hiders_ = std::move(run.hiders);
    other.taken_ = std::move(run.blocks);
    return other;
  }
  return std::nullopt;
}

const IValue* Rehearsal::find(const Value* value) const {
  const auto found = seen_.find(value->unique());
  return found != seen_.end() && !found->second.isNone() ? &found->second : nullptr;
}

const char* Rehearsal::hiderOf(const Value* value) const {
  const auto found = hiders_.find(value->unique());
  return found != hiders_.end() ? found->second : nullptr;
}

}  // namespace recfuse
