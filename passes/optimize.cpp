// Each method becomes: if the request fits, a fast path; else the general one.
#include "passes/optimize.h"

#include "passes/module/assemble_module.h"
#include "passes/module/guards.h"
#include "passes/pipeline.h"

namespace recfuse {
namespace {

// All but the last have a guard.
std::shared_ptr<Graph> chooseAmong(const std::vector<Version>& versions, bool stockOps) {
  if (versions.size() == 1) return versions[0].graph;
  auto graph = std::make_shared<Graph>();
  for (Value* input : versions[0].graph->inputs()) graph->addInput()->copyMetadata(input);
  const TypePtr resultType = versions[0].graph->outputs()[0]->type();
  const auto insert = [&](const Version& version, Block* block) {
    const jit::WithInsertPoint end(block);
    block->registerOutput(jit::insertGraph(*graph, *version.graph, graph->inputs())[0]);
    for (Node* node : allNodes(block)) {
      if (node->kind() != c10::prim::GetAttr ||
          node->s(c10::attr::name) != ConstantPool::kAttribute)
        continue;
      node->output()->replaceAllUsesWith(ConstantPool::listIn(*graph));
      node->destroy();
    }
  };
  Block* block = graph->block();
  for (const Version& version : versions) {
    if (!version.guard) {
      insert(version, block);
      break;
    }
    Value* fits = emitGuard(*version.guard, block, stockOps);
    Node* choice = Builder(block->return_node()).node("prim::If", fits, {resultType});
    block->registerOutput(choice->output());
    insert(version, choice->addBlock());
    block = choice->addBlock();
  }
  return graph;
}

class ModuleRewriter {
 public:
  ModuleRewriter(const jit::Module& module, const OptimizeOptions& options)
      : options_(options), pipeline_(options), state_(module) {}

  Optimized run() {
    const jit::Module& module = state_.module();
    if (isRewritten(module)) return unchanged("the model is already rewritten");
    if (!module.type()->getForwardHooks().empty() || !module.type()->getForwardPreHooks().empty()) {
      return unchanged("the model is left as it was: it has forward hooks");
    }
    step("inlining");
    for (const jit::Method& method : module.get_methods()) {
      // These restore attributes, which the new module no longer has.
      if (method.name() == "__getstate__" || method.name() == "__setstate__") continue;
      Remarks ignored;
      sources_.push_back(
          {method.function().getSchema().cloneWithName(method.name(), ""),
           pipeline_.prepare(method, method.name() == "forward" ? remarks_ : ignored)});
    }
    remarks_.beginPass("specialize");
    if (module.hasattr("training") && module.is_training())
      remarks_.applied(nullptr, "the model was in training mode, and is now in eval mode");
    while (true) {
      try {
        return rewriteAll();
      } catch (const TrustWithdrawn&) {
        continue;
      } catch (const Unsupported& reason) {
        return unchanged(fmt::format("the model is left as it was: {}", reason.what()));
      }
    }
  }

 private:
  void step(std::string_view name) const {
    if (options_.onStep) options_.onStep(name);
  }

  Optimized unchanged(std::string reason) const {
    Report report{.remarks = {{"specialize", false, std::move(reason)}}};
    if (const auto forward = state_.module().find_method("forward")) {
      Remarks ignored;
      report.before = report.after = report.fastPath =
          countNodes(pipeline_.prepare(*forward, ignored)->block());
    }
    return {state_.module(), std::move(report)};
  }

  std::vector<Version> versionsOf(const RewrittenMethod& source,
                                  const std::vector<Request>& samples, ConstantPool& constants) {
    const auto make = [&](DeviceRule device, const char* what) {
      step(fmt::format("{}: {}", source.schema.name(), what));
      return pipeline_.run(*source.graph, samples, device, state_, constants);
    };
    std::vector<Version> versions{make(DeviceRule::Cpu, "the fast path")};
    const auto guard = versions[0].guard;
    if (guard && guard->plan.device != DeviceRule::Any)
      versions.push_back(make(DeviceRule::Cuda, "the fast path for a GPU"));
    if (versions.back().guard) versions.push_back(make(DeviceRule::Any, "the general path"));
    return versions;
  }

  Optimized rewriteAll() {
    ConstantPool constants;
    Report report{.remarks = remarks_.all()};
    std::vector<RewrittenMethod> methods;
    for (const RewrittenMethod& source : sources_) {
      const bool isForward = source.schema.name() == "forward";
      const auto versions =
          versionsOf(source, isForward ? options_.samples : std::vector<Request>{}, constants);
      methods.push_back({source.schema, chooseAmong(versions, options_.stockOps)});
      if (!isForward) continue;
      report.before = countNodes(source.graph->block());
      report.after = countNodes(methods.back().graph->block());
      report.fastPath = countNodes(versions[0].graph->block());
      if (const auto& guard = versions[0].guard)
        report.guard = describeGuard(*guard, source.schema);
      report.remarks.insert(report.remarks.end(), versions[0].remarks.begin(),
                            versions[0].remarks.end());
    }
    return {assembleModule(state_, constants, methods), std::move(report)};
  }

  const OptimizeOptions& options_;
  Pipeline pipeline_;
  ModuleState state_;
  Remarks remarks_;
  std::vector<RewrittenMethod> sources_;
};

}  // namespace

Optimized optimize(const jit::Module& module, const OptimizeOptions& options) {
  return ModuleRewriter(module, options).run();
}

bool isRewritten(const jit::Module& module) { return module.hasattr(ConstantPool::kAttribute); }

}  // namespace recfuse
