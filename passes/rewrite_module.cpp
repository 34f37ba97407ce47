// Each method becomes: if the request and the weights fit, a fast path; else the general one.
#include "passes/rewrite_module.h"

#include <algorithm>

#include "passes/analysis/open_state.h"
#include "passes/ir/inlining.h"
#include "passes/module/assemble_module.h"
#include "passes/module/finishing.h"
#include "passes/module/follow_weights.h"
#include "passes/module/general_path.h"
#include "passes/module/guards.h"
#include "passes/module/state_copier.h"
#include "passes/pipeline.h"

namespace recfuse {
namespace {

constexpr const char* kExactMark = "recfuse_exact";

// All but the last have a guard.
std::shared_ptr<Graph> chooseAmong(const std::vector<Version>& versions, bool stockOps) {
  auto graph = std::make_shared<Graph>();
  for (Value* input : versions[0].graph->inputs()) graph->addInput()->copyMetadata(input);
  const TypePtr resultType = versions[0].graph->outputs()[0]->type();
  Block* block = graph->block();
  for (const Version& version : versions) {
    Block* own = block;
    if (&version != &versions.back()) {
      Value* fits = emitGuard(version.guard.value_or(Assumptions::Guard()), block, stockOps);
      Node* choice = Builder(block->return_node()).node("prim::If", fits, {resultType});
      block->registerOutput(choice->output());
      own = choice->addBlock();
      block = choice->addBlock();
    }
    const jit::WithInsertPoint end(own);
    own->registerOutput(jit::insertGraph(*graph, *version.graph, graph->inputs())[0]);
  }
  for (Node* node : allNodes(graph->block())) {
    if (node->outputs().size() != 1 || !ConstantPool::isList(node->output())) continue;
    Value* list = ConstantPool::listIn(*graph);
    if (list == node->output()) continue;
    node->output()->replaceAllUsesWith(list);
    node->destroy();
  }
  return graph;
}

Version callOf(const std::string& method, const Graph& like) {
  const auto graph = std::make_shared<Graph>();
  for (const Value* input : like.inputs()) graph->addInput()->setType(input->type());
  Node* call = Builder(graph->return_node())
                   .node("prim::CallMethod", graph->inputs(), {like.outputs()[0]->type()});
  graph->registerOutput(call->s_(c10::attr::name, method)->output());
  return {graph};
}

RewrittenMethod emptyMethod(const std::string& name, const TypePtr& self) {
  const auto graph = std::make_shared<Graph>();
  graph->addInput("self")->setType(self);
  graph->registerOutput(graph->insertConstant(IValue()));
  return {{name, "", {{"self", self}}, {{"", c10::NoneType::get()}}}, graph};
}

// Module::to() changes all the floats, so one tells of it. Others matter only if they were
// measured.
std::vector<at::Tensor> weightsToCheck(const Version& version, const Recipes& recipes) {
  std::vector<at::Tensor> weights = recipes.measured();
  const auto floats = std::ranges::find_if(version.weights, &at::Tensor::is_floating_point);
  if (!version.weights.empty())
    weights.push_back(floats != version.weights.end() ? *floats : version.weights[0]);
  return weights;
}

bool isStateMethod(const std::string& name) {
  return name == "__getstate__" || name == "__setstate__";
}

void requireSupport(const jit::Module& module) {
  if (!module.type()->getForwardHooks().empty() || !module.type()->getForwardPreHooks().empty())
    throw Unsupported("it has forward hooks");
  // The new module saves its attributes as they are. A submodule keeps its own way.
  if (!module.find_method("__getstate__")) return;
  for (const IValue& value : module._ivalue()->slots()) {
    if (value.isModule()) continue;
    forEachTensor(value, [](const at::Tensor& tensor) {
      if (!tensor.has_storage())
        throw Unsupported("only its own __getstate__ can save its weights");
    });
  }
}

// The first call that takes "cpu" as a constant. It would go on doing so on a GPU.
Node* findCallOnCpu(Graph& graph) {
  const auto namesCpu = [](const Value* input) {
    const auto constant = jit::toIValue(input);
    return constant && constant->isDevice() && constant->toDevice().is_cpu();
  };
  for (Node* node : allNodes(graph.block())) {
    if (std::ranges::any_of(node->outputs(), isTensor) &&
        std::ranges::any_of(node->inputs(), namesCpu))
      return node;
  }
  return nullptr;
}

class ModuleRewriter {
 public:
  ModuleRewriter(const jit::Module& module, const OptimizeOptions& options,
                 const Rounding& rounding)
      : original_(module),
        options_(options),
        rounding_(rounding),
        pipeline_(options),
        state_(inEvalMode(module)),
        holder_(module) {}

  Optimized run() {
    if (isRewritten(original_)) return unchanged("the model is already rewritten");
    try {
      prepare();
      while (true) {
        try {
          return rewriteAll();
        } catch (const TrustWithdrawn&) {
          continue;
        }
      }
    } catch (const Unsupported& reason) {
      return unchanged(fmt::format("the model is left as it was: {}", reason.what()));
    }
  }

 private:
  void step(std::string_view name) const {
    if (options_.onStep) options_.onStep(name);
  }

  Optimized unchanged(std::string reason) const {
    Report report{.remarks = {{"specialize", false, std::move(reason)}}};
    if (const auto forward = original_.find_method("forward"))
      report.before = report.after = report.fastPath =
          countNodes(inlinedCopy(*forward->graph())->block());
    return {original_, std::move(report)};
  }

  void prepare() {
    requireSupport(original_);
    preserveAttributes(state_, options_.preserve);
    findUncountedWrites(state_);
    step("inlining");
    for (const jit::Method& method : original_.get_methods()) {
      if (isStateMethod(method.name())) continue;
      Remarks ignored;
      sources_.push_back(
          {method.function().getSchema().cloneWithName(method.name(), ""),
           pipeline_.prepare(method, method.name() == "forward" ? remarks_ : ignored)});
    }
    remarks_.beginPass("specialize");
    if (state_.module()._ivalue() != original_._ivalue())
      remarks_.applied(nullptr, "the model was in training mode, and is now in eval mode");
  }

  // Adds the method, and its general path if that is a method too. Returns its first version.
  Version rewrite(const RewrittenMethod& source, const SharedParts& shared,
                  std::vector<RewrittenMethod>& methods) {
    const std::string& name = source.schema.name();
    state_.enterMethod(name);
    const auto make = [&](DeviceRule device, const char* what) {
      step(fmt::format("{}: {}", name, what));
      return pipeline_.run(*source.graph,
                           name == "forward" ? options_.samples : std::vector<Request>{},
                           name == "forward" ? rounding_ : Rounding{}, device, shared);
    };
    std::vector<Version> versions{make(DeviceRule::Cpu, "the fast path")};
    const auto guard = versions[0].guard;
    if (guard && guard->plan.device != DeviceRule::Any)
      versions.push_back(make(DeviceRule::Cuda, "the fast path for a GPU"));
    if (const Node* call = findCallOnCpu(*versions.back().graph)) {
      Remarks remarks;
      remarks.beginPass("specialize");
      remarks.declined(call, "the model names the CPU in {}, so this file is not for a GPU",
                       nameOf(call));
      versions[0].remarks.push_back(remarks.all()[0]);
    }
    if (options_.stockOps) {
      // Without the plugin, Static Runtime would refuse the calls in the original's code.
      if (versions.back().guard) versions.push_back(make(DeviceRule::Any, "the general path"));
      methods.push_back({source.schema, chooseAmong(versions, true)});
      refuseChangedWeights(*methods.back().graph, state_,
                           weightsToCheck(versions.back(), shared.recipes));
      return versions[0];
    }
    step(name + ": the general path");
    if (guard) pipeline_.findWrites(*source.graph, shared);
    const std::string general = std::string(kGeneralPathPrefix) + name;
    methods.push_back({source.schema.cloneWithName(general, ""),
                       generalPathOf(original_.get_method(name), state_, shared.constants,
                                     pipeline_.dropsProfilerRanges())});
    holder_.readSavedWeights(*methods.back().graph);
    versions.push_back(callOf(general, *versions[0].graph));
    methods.push_back({source.schema, chooseAmong(versions, false)});
    holder_.readCurrentWeights(*methods.back().graph);
    return versions[0];
  }

  Optimized rewriteAll() {
    ConstantPool constants;
    Recipes recipes(state_, /*repeatable=*/!options_.stockOps);
    Report report{.remarks = remarks_.all()};
    std::vector<RewrittenMethod> methods;
    for (const RewrittenMethod& source : sources_) {
      const Version fast = rewrite(source, {state_, constants, recipes}, methods);
      if (source.schema.name() != "forward") continue;
      report.before = countNodes(source.graph->block());
      report.after = countNodes(methods.back().graph->block());
      report.fastPath = countNodes(fast.graph->block());
      report.programs = fast.programs;
      report.layers = fast.layers;
      if (fast.guard) report.guard = describeGuard(*fast.guard, source.schema);
      report.remarks.push_back({"specialize", true,
                                fmt::format("{} nodes became {}{}", totalOf(report.before),
                                            totalOf(fast.guard ? report.fastPath : report.after),
                                            fast.guard ? " on the fast path" : "")});
      report.remarks.insert(report.remarks.end(), fast.remarks.begin(), fast.remarks.end());
    }
    methods.push_back(emptyMethod("recfuse_refresh", original_.type()));
    const auto assemble = [&] {
      jit::Module module = assembleModule(state_, recipes, constants, methods);
      if (options_.exact) module.type()->addConstant(kExactMark, true);
      return module;
    };
    if (options_.stockOps) return {assemble(), std::move(report)};
    holder_.forgetWeights(*methods.back().graph);
    const WeightsPlan plan = planWeights(state_, recipes, constants);
    jit::Module module = assemble();
    holder_.addTo(module, plan);
    return {module, std::move(report)};
  }

  const jit::Module& original_;
  const OptimizeOptions& options_;
  const Rounding& rounding_;
  Pipeline pipeline_;
  ModuleState state_;
  WeightsHolder holder_;
  Remarks remarks_;
  std::vector<RewrittenMethod> sources_;
};

}  // namespace

Optimized rewriteModule(const jit::Module& module, const OptimizeOptions& options,
                        const Rounding& rounding) {
  const PlainModes modes;
  return ModuleRewriter(module, options, rounding).run();
}

bool isRewritten(const jit::Module& module) { return module.hasattr(ConstantPool::kAttribute); }

bool isExact(const jit::Module& module) { return module.type()->hasConstant(kExactMark); }

}  // namespace recfuse
