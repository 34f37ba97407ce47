#include "passes/pipeline.h"

#include <fmt/ranges.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>

#include <algorithm>

#include "passes/cleanup/cleanup.h"
#include "passes/fusions/fusions.h"
#include "passes/module/finishing.h"
#include "passes/specializer/specializer.h"

namespace recfuse {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Rewriter&);
  bool emitsOurOps = true;
};

// torch's check of the IR takes quadratic time.
constexpr int64_t kMaxLintedNodes = 1000;

constexpr std::string_view kDropProfilerRanges = "drop_profiler_ranges";
constexpr std::string_view kSpecialize = "specialize";

// Ranges and jagged permutes take their scans before fuse_offsets takes the rest. Lookups take in
// the fused nodes around them, and only the scans that they leave are grouped.
constexpr std::array kPasses{
    Pass{"merge_duplicates", mergeDuplicates, false},
    Pass{"hoist_invariants", hoistInvariants, false},
    Pass{"expose_lookups", exposeLookups},
    Pass{"fuse_regroup", fuseRegroup},
    Pass{"cache_keyed_regroup", cacheKeyedRegroup},
    Pass{"fuse_ranges", fuseRanges},
    Pass{"fuse_jagged_permute", fuseJaggedPermute},
    Pass{"fuse_offsets", fuseOffsets},
    Pass{"fuse_lookups", fuseLookups},
    Pass{"fuse_quantized_lookups", fuseQuantizedLookups},
    Pass{"group_offsets", groupOffsets},
    Pass{"gather_dict_reads", gatherDictReads},
    Pass{"wrap_method_calls", wrapMethodCalls},
};

std::vector<Value*> allValues(Graph& graph) {
  std::vector<Value*> values = graph.inputs().vec();
  for (Node* node : allNodes(graph.block())) {
    values.insert(values.end(), node->outputs().begin(), node->outputs().end());
    for (Block* block : node->blocks())
      values.insert(values.end(), block->inputs().begin(), block->inputs().end());
  }
  return values;
}

// The specializer takes it that nothing changes its constants, the shapes that it measured, or the
// request's containers. The first write that could break that is in the graph that it wrote. For
// each such write, this withdraws the belief. Returns whether all of them held.
bool checkBeliefs(const Specialized& specialized, Facts& facts, ModuleState& state,
                  SpecializerOptions& options, Distrust& distrust) {
  const Aliases aliases(*specialized.graph);
  const auto before =
      std::tuple(options.neverFold.size(), distrust.requestContainers, distrust.shapes);
  std::unordered_set<size_t> reshaped;
  for (Value* value : allValues(*specialized.graph)) {
    if (isTensor(value) && aliases.isReshaped(value)) {
      reshaped.insert(value->unique());
      distrust.shapes |= facts.wasMeasured(value);
    }
    const auto tensor = constantTensor(value);
    if (!tensor) continue;
    const auto folded = specialized.foldedBy.find(storageOf(*tensor));
    if (folded == specialized.foldedBy.end()) {
      if (aliases.isWritten(value)) state.distrust(*tensor);
    } else if (aliases.isWritten(value) || aliases.escapes(value) || aliases.layoutIsRead(value)) {
      options.neverFold.insert(folded->second);
    }
  }
  facts.ignoreShapes(std::move(reshaped));
  const auto mayChange = [&](const TypePtr& type) { return aliases.writesShared(type); };
  for (const IValue& exposed : specialized.exposedState) {
    if (holdsType(plainType(exposed.type()), mayChange)) state.distrust(exposed);
  }
  for (const Value* input : specialized.graph->inputs().slice(1)) {
    distrust.requestContainers |= holdsType(
        input->type(), [&](const TypePtr& type) { return isContainer(type) && mayChange(type); });
  }
  return before ==
         std::tuple(options.neverFold.size(), distrust.requestContainers, distrust.shapes);
}

int64_t sizeOf(Graph& graph) {
  return std::ranges::count_if(allNodes(graph.block()), [](const Node* node) {
    return node->kind() != c10::prim::Constant;
  });
}

}  // namespace

std::vector<std::string> passNames() {
  std::vector<std::string> names{std::string(kDropProfilerRanges), std::string(kSpecialize)};
  for (const Pass& pass : kPasses) names.emplace_back(pass.name);
  return names;
}

Pipeline::Pipeline(const OptimizeOptions& options) : options_(options) {
  const std::vector<std::string> known = passNames();
  for (const auto* names : {&options.passes, &options.skip}) {
    for (const std::string& name : *names) {
      if (std::ranges::count(known, name) == 0)
        throw Error(fmt::format("there is no pass '{}'. The passes are: {}.", name,
                                fmt::join(known, ", ")));
    }
  }
}

bool Pipeline::runs(std::string_view pass) const {
  return (options_.passes.empty() || std::ranges::count(options_.passes, pass) > 0) &&
         std::ranges::count(options_.skip, pass) == 0;
}

std::shared_ptr<Graph> Pipeline::prepare(const jit::Method& method, Remarks& remarks) const {
  std::shared_ptr<Graph> graph = inlinedCopy(*method.graph());
  // What torch drops cannot raise in the original, and so must not raise here.
  jit::ConstantPropagationImmutableTypes(graph);
  jit::EliminateDeadCode(graph);
  remarks.beginPass(kDropProfilerRanges);
  if (runs(kDropProfilerRanges)) dropProfilerRanges(*graph, remarks);
  return graph;
}

Version Pipeline::run(Graph& source, const std::vector<Request>& samples, DeviceRule device,
                      ModuleState& state, ConstantPool& constants) const {
  SpecializerOptions options{.unroll = runs(kSpecialize)};
  Distrust distrust;
  Remarks giveUps;
  giveUps.beginPass(kSpecialize);
  const size_t trusted = state.revision();
  while (true) {
    Assumptions assumptions =
        device == DeviceRule::Any || !options.unroll ? Assumptions() : Assumptions(samples, device);
    Facts facts(assumptions, distrust, constants);
    Remarks remarks = giveUps;
    Specialized specialized;
    try {
      specialized = Specializer(state, facts, remarks, options).run(source);
    } catch (const OverBudget&) {
      if (!options.unroll) throw Unsupported("it is too large to specialize");
      giveUps.declined(
          nullptr,
          "all loops stay: unrolling takes over {} steps, or builds a container of over {} items",
          options.maxSteps, UINT16_MAX);
      options.unroll = false;
      continue;
    }
    const bool sound = checkBeliefs(specialized, facts, state, options, distrust);
    if (state.revision() != trusted) throw TrustWithdrawn();
    if (!sound) continue;

    Graph& graph = *specialized.graph;
    removeDeadCode(graph, facts);
    const int64_t size = sizeOf(graph);
    if (options.unroll) remarks.applied(nullptr, "{} nodes became {}", sizeOf(source), size);
    for (const Pass& pass : kPasses) {
      if (!runs(pass.name) || (pass.emitsOurOps && options_.stockOps)) continue;
      remarks.beginPass(pass.name);
      Rewriter rewriter(graph, facts, remarks, state, constants);
      pass.run(rewriter);
      rewriter.finish();
      removeDeadCode(graph, facts);
      if (size <= kMaxLintedNodes) graph.lint();
    }
    keepChecks(graph);
    separateResults(graph);
    poolConstants(graph, constants);
    return {specialized.graph,
            assumptions.empty() ? std::nullopt : std::optional(assumptions.guard()),
            std::move(remarks.all())};
  }
}

}  // namespace recfuse
