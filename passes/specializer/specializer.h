// An abstract interpreter. It runs a graph with what is known before any request, and writes a new
// graph of only the work that is left. It knows nothing of any library's classes or fields.
//
//   evaluate.cpp      the walk, and the nodes that only pass values around
//   control_flow.cpp  branches and loops;  merge.cpp  what two branches leave behind
//   containers.cpp    lists, dicts and objects;  state.cpp  the module's attributes
//   arguments.cpp     the objects of the request;  labels.cpp  what they call their tensors
//   fold.cpp          running an op now;  recipes.cpp  remembering how;  emit.cpp  leaving it
#pragma once

#include "passes/analysis/facts.h"
#include "passes/analysis/module_state.h"
#include "passes/ir/remarks.h"
#include "passes/specializer/heap.h"
#include "passes/specializer/recipes.h"

namespace recfuse {

struct SpecializerOptions {
  bool unroll = true;
  int64_t maxSteps = 20'000'000;
  int64_t maxNodesPerLoop = 20'000;
  int64_t maxTrips = 100'000;
  int maxNesting = 200;
  // Nodes whose tensor is written to or returned, and so must be made anew on each call.
  std::unordered_set<const Node*> neverFold;
  bool labelsTensors = false;
};

// The specializer has used its budget of steps, or unrolled a container too large to build.
struct OverBudget : std::exception {};

// The names that the model's own code had for a tensor, by Value::unique(): each list of strings
// beside it in an object, and each key under which such an object was read from a dict.
using Labels = std::unordered_map<size_t, std::vector<std::vector<std::string>>>;

struct Specialized {
  std::shared_ptr<Graph> graph;
  // What was taken for granted, for the caller to check against the new graph: the nodes that each
  // folded tensor came from, by its storage, and the module's containers that the graph hands on.
  std::unordered_map<const void*, std::vector<const Node*>> foldedBy;
  std::vector<IValue> exposedState;
  // If they were asked for.
  Labels labels;
};

class Specializer {
 public:
  Specializer(ModuleState& state, Recipes& recipes, Facts& facts, Remarks& remarks,
              const SpecializerOptions& options)
      : state_(state), recipes_(recipes), facts_(facts), remarks_(remarks), options_(options) {}

  // `source` is an inlined method of the module.
  Specialized run(Graph& source);

 private:
  enum class Flow : uint8_t { Continues, Raises };
  using Kind = Abstract::Kind;
  friend class BranchMerger;

  // A block of the new graph, written on trial.
  struct Trial {
    Block* block = nullptr;
    bool raises = false;
    Abstracts results;
    Heap::Changes changes;
  };

  // evaluate.cpp
  Flow runBlock(Block* source);
  Flow runNode(Node* node);
  Flow runCall(Node* node, const Abstracts& inputs);
  bool runPlumbing(Node* node, const Abstracts& inputs);
  bool runTypeTest(Node* node, const Abstracts& inputs);
  Abstract current(Abstract value);
  Abstracts get(c10::ArrayRef<Value*> sources);
  bool bind(Node* node, const Abstracts& results);
  bool bind(Node* node, const Abstract& result) { return bind(node, Abstracts{result}); }

  // control_flow.cpp
  Flow runIf(Node* node);
  Flow runTakenBranch(Node* node, bool taken);
  void emitCheck(Node* node, const Abstract& test, bool raisesWhen);
  std::optional<bool> decide(const Abstract& test, std::optional<bool> survivable);
  Trial runTrial(Block* source, Block* target, const std::optional<Condition>& given);
  Flow runLoop(Node* node);
  std::optional<Flow> tryUnroll(Node* node);
  void emitLoop(Node* node);

  // containers.cpp
  bool runConstructor(Node* node, const Abstracts& inputs);
  bool runAttribute(Node* node, const Abstracts& inputs);
  bool runItemAccess(Node* node, const Abstracts& inputs);
  bool runRearrangement(Node* node, const Abstracts& inputs);
  const Cell* contentsOf(const Abstract& container);
  std::optional<Abstracts> unpack(Value* list);
  Abstract fromValue(const IValue& value, const TypePtr& type,
                     const std::function<Abstract(const IValue&, const TypePtr&)>& leaf);

  // labels.cpp
  void labelByFields(CellId object);
  void labelByKey(const Abstract& item, const Abstract& key);
  void labelTensorsIn(CellId object, const std::vector<std::string>& names);

  // state.cpp
  Abstract fromState(const IValue& value, std::shared_ptr<const StatePath> path);
  Abstract fromConstant(Node* node);
  Abstract stateAttribute(const Abstract& object, const std::string& name);
  const Cell& stateContents(const Abstract& container);
  bool runQueueCall(Node* node, const Abstracts& inputs);
  Value* readState(const StatePath& path);

  // arguments.cpp
  Abstract fromArgument(Value* value);
  Abstract fromRequestPart(Value* value);
  void storeField(CellId object, size_t slot, const Abstract& item);
  void mirror(const Abstract& value);
  bool isMirror(const Abstract& value) const {
    return value.kind == Kind::Cell && heap_.read(value.cell).mirrored != nullptr;
  }

  // fold.cpp
  bool fold(Node* node, const Abstracts& inputs);
  bool foldDeviceQuery(Node* node, const Abstracts& inputs);
  bool foldIdentity(Node* node);
  std::optional<IValue> toConstant(const Abstract& value, bool settle, bool& onModelDevice);

  // emit.cpp
  bool looksUpInLargeContainer(const Node* node, const Abstract& container);
  Abstracts withOptionalsSettled(const Node* node, Abstracts inputs);
  void emit(Node* node, const Abstracts& inputs);
  Abstract refine(Value* value);
  Node* append(c10::Symbol kind, c10::ArrayRef<Value*> inputs, const std::vector<TypePtr>& results);
  Value* use(const Abstract& value);
  Value* useAs(const Abstract& value, const TypePtr& type);
  Value* snapshot(const Abstract& value, bool deep);
  Value* construct(const Cell& cell, const std::function<Value*(const Abstract&)>& element);
  Value* escape(CellId id);
  void setField(Value* object, size_t slot, const Abstract& item);
  Value* constant(const Abstract& value);

  ModuleState& state_;
  Recipes& recipes_;
  Facts& facts_;
  Remarks& remarks_;
  const SpecializerOptions& options_;

  Specialized result_;
  Block* block_ = nullptr;  // of the new graph; nodes go at its end
  Node* source_ = nullptr;  // the node being run
  std::unordered_map<const Value*, Abstract> values_;
  Heap heap_;
  Knowledge path_;  // what the branches taken so far have shown
  std::unordered_map<std::string, Value*> constants_;
  std::unordered_map<const void*, Cell> stateContents_;
  std::vector<std::shared_ptr<Graph>> callees_;
  int64_t sourceSize_ = 0;
  int64_t steps_ = 0;
  int64_t emitted_ = 0;
  int nesting_ = 0;
};

}  // namespace recfuse
