// Branches and loops. What can be decided is followed. What cannot is written on trial, and if it
// turns out to disturb an older container, that one is built first and the trial is repeated.
#include <algorithm>

#include "passes/specializer/merge.h"

namespace recfuse {
namespace {

// A loop that only computes is unrolled up to this size. More would gain nothing.
constexpr int64_t kMaxNodesOfPlainLoop = 256;

bool alwaysRaises(Block* block) {
  return std::ranges::any_of(block->nodes(), [](Node* node) {
    return node->kind() == c10::prim::RaiseException ||
           (node->kind() == c10::prim::If && std::ranges::all_of(node->blocks(), alwaysRaises));
  });
}

bool touchesContainers(Block* block) {
  return std::ranges::any_of(allNodes(block), [](Node* node) {
    static const Names kAccesses{"aten::__getitem__", "aten::_set_item", "aten::append",
                                 "aten::extend"};
    return kAccesses.contains(nameOf(node));
  });
}

Block* branchOf(Node* node, bool taken) { return node->blocks()[taken ? 0 : 1]; }

}  // namespace

// `survivable` is the outcome that does not raise, if the other does.
std::optional<bool> Specializer::decide(const Abstract& test, std::optional<bool> survivable) {
  if (test.isConstant()) return test.constant.toBool();
  if (test.kind != Kind::Runtime) return std::nullopt;
  const Condition condition = facts_.condition(test.value);
  Assumptions& assumptions = facts_.assumptions();
  if (const auto known = assumptions.decide(condition, &path_)) return known;
  // The guard then sends a request that would raise here to the general path.
  if (survivable && assumptions.assume(*survivable ? condition : negate(condition)))
    return survivable;
  return facts_.assumeNotEmpty(test.value);
}

Specializer::Trial Specializer::runTrial(Block* source, Block* target,
                                         const std::optional<Condition>& given) {
  Block* outer = std::exchange(block_, target);
  Node* owner = source_;
  const size_t knownBefore = path_.size();
  if (given && isModest(given->sum)) path_.learn(*given);
  heap_.begin();
  Trial trial{.block = target, .raises = runBlock(source) == Flow::Raises};
  if (!trial.raises) trial.results = get(source->outputs());
  trial.changes = heap_.rollback();
  path_.forgetAfter(knownBefore);
  source_ = owner;
  block_ = outer;
  return trial;
}

Specializer::Flow Specializer::runTakenBranch(Node* node, bool taken) {
  const Flow flow = runBlock(branchOf(node, taken));
  if (flow == Flow::Continues) bind(node, get(branchOf(node, taken)->outputs()));
  return flow;
}

void Specializer::emitCheck(Node* node, const Abstract& test, bool raisesWhen) {
  Node* check = append(c10::prim::If, use(test), {});
  check->addBlock();
  check->addBlock();
  const Condition holds = facts_.condition(check->input());
  runTrial(branchOf(node, raisesWhen), branchOf(check, raisesWhen),
           raisesWhen ? holds : negate(holds));
  if (isModest(holds.sum)) path_.learn(raisesWhen ? negate(holds) : holds);
}

Specializer::Flow Specializer::runIf(Node* node) {
  const Abstract test = get(node->input())[0];
  if (test.isConstant()) return runTakenBranch(node, test.constant.toBool());
  std::optional<bool> survivable;
  if (alwaysRaises(branchOf(node, true))) survivable = false;
  if (alwaysRaises(branchOf(node, false))) survivable = true;

  for (bool pairCells = true;;) {
    if (const auto taken = decide(test, survivable)) return runTakenBranch(node, *taken);
    if (survivable) {
      emitCheck(node, test, !*survivable);
      return runTakenBranch(node, *survivable);
    }
    const size_t remarkCount = remarks_.all().size();
    const CellId firstNewCell = heap_.size();
    Node* merged = append(c10::prim::If, use(test), {});
    const Condition holds = facts_.condition(merged->input());
    const BranchMerger::Trials trials{
        runTrial(branchOf(node, true), merged->addBlock(), holds),
        runTrial(branchOf(node, false), merged->addBlock(), negate(holds))};
    BranchMerger merger(*this, merged, trials, firstNewCell, pairCells);
    if (trials[0].raises || trials[1].raises) {
      survivable = !trials[0].raises;
    } else if (const auto results = merger.merge(node)) {
      remarks_.declined(node, "a branch stays: it depends on the request");
      bind(node, *results);
      return Flow::Continues;
    } else if (merger.conflicts().empty()) {
      pairCells = false;
    }
    merged->destroy();
    remarks_.all().resize(remarkCount);
    // Rather than lose a container, make this the fast path of one outcome.
    if (merger.conflicts().empty() || facts_.assumptions().assumeLikely(holds)) continue;
    remarks_.declined(
        node,
        "containers are built at run time, since a branch that stays changes their structure");
    for (const CellId id : merger.conflicts()) escape(id);
  }
}

Specializer::Flow Specializer::runLoop(Node* node) {
  if (options_.unroll) {
    if (const auto flow = tryUnroll(node)) return *flow;
  }
  emitLoop(node);
  return Flow::Continues;
}

std::optional<Specializer::Flow> Specializer::tryUnroll(Node* node) {
  // The values are the trip count or the index, whether to go on, and then what the loop carries.
  Abstracts values = get(node->inputs());
  const auto trips =
      values[0].kind == Kind::Runtime ? facts_.settledInt(values[0].value) : values[0].asInt();
  if (!trips) return remarks_.declined(node, "a loop stays: its trip count depends on the request");
  Block* body = node->blocks()[0];
  // A loop over a model's features grows with the model.
  const int64_t budget = touchesContainers(body) ? std::max(options_.maxNodesPerLoop, sourceSize_)
                                                 : kMaxNodesOfPlainLoop;
  const int64_t emittedBefore = emitted_;
  const size_t knownBefore = path_.size();
  const size_t remarkCount = remarks_.all().size();
  Node* marker = append(c10::prim::Uninitialized, {}, {});
  heap_.begin();

  std::string obstacle;
  Flow flow = Flow::Continues;
  for (int64_t trip = 0; trip < *trips && flow == Flow::Continues; ++trip) {
    const auto goesOn = decide(values[1], std::nullopt);
    if (goesOn == false) break;
    if (!goesOn) obstacle = "its end depends on the request";
    if (trip >= options_.maxTrips)
      obstacle = fmt::format("it has over {} trips", options_.maxTrips);
    if (emitted_ - emittedBefore > budget)
      obstacle = fmt::format("unrolled, it has over {} nodes", budget);
    if (!obstacle.empty()) break;
    values_[body->inputs()[0]] = Abstract::of(trip);
    for (size_t i = 1; i < body->inputs().size(); ++i) values_[body->inputs()[i]] = values[i + 1];
    flow = runBlock(body);
    if (flow == Flow::Continues) std::ranges::move(get(body->outputs()), values.begin() + 1);
  }
  source_ = node;
  if (obstacle.empty()) {
    heap_.commit();
    marker->destroy();
    bind(node, Abstracts(values.begin() + 2, values.end()));
    return flow;
  }
  heap_.rollback();
  path_.forgetAfter(knownBefore);
  remarks_.all().resize(remarkCount);
  while (marker->next() != block_->return_node()) block_->return_node()->prev()->destroy();
  marker->destroy();
  emitted_ = emittedBefore;
  return remarks_.declined(node, "a loop stays: {}", obstacle);
}

void Specializer::emitLoop(Node* node) {
  Block* body = node->blocks()[0];
  std::vector<TypePtr> types;
  for (const Value* input : body->inputs().slice(1)) types.push_back(plainType(input->type()));
  std::vector<Value*> inputs;
  for (const Abstract& input : get(node->inputs())) {
    inputs.push_back(inputs.size() < 2 ? use(input) : useAs(input, types[inputs.size() - 2]));
  }
  while (true) {
    const size_t remarkCount = remarks_.all().size();
    Node* loop = append(c10::prim::Loop, inputs, types);
    Block* outer = std::exchange(block_, loop->addBlock());
    for (Value* input : body->inputs()) {
      values_[input] = Abstract::runtime(block_->addInput()->setType(plainType(input->type())));
    }
    const size_t knownBefore = path_.size();
    heap_.begin();
    const bool raises = runBlock(body) == Flow::Raises;
    source_ = node;
    for (size_t i = 0; i < body->outputs().size(); ++i) {
      const TypePtr type = i == 0 ? c10::BoolType::get() : types[i - 1];
      // A `for` can be saved only if it is plain that it goes on.
      const Abstract unreached = i == 0 ? Abstract::of(true) : Abstract::unset(type);
      block_->registerOutput(useAs(raises ? unreached : get(body->outputs()[i])[0], type));
    }
    const Heap::Changes changes = heap_.rollback();
    path_.forgetAfter(knownBefore);
    block_ = outer;
    if (changes.empty()) {
      for (Value* output : loop->outputs())
        values_[node->output(output->offset())] = Abstract::runtime(output);
      return;
    }
    loop->destroy();
    remarks_.all().resize(remarkCount);
    for (const auto& change : changes) escape(change.first);
  }
}

}  // namespace recfuse
