#include "passes/pipeline.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "passes/cleanup/cleanup.h"
#include "passes/fusions/fusions.h"
#include "passes/ir/inlining.h"
#include "passes/module/finishing.h"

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
constexpr std::string_view kFuseLookups = "fuse_lookups";
constexpr std::string_view kFoldBatchNorm = "fold_batch_norm";

// Ranges and jagged permutes take their scans before fuse_offsets takes the rest. Lookups take in
// the fused nodes around them. Row programs take in what is left beside those, and only then are
// the last lookups fused by themselves, and the last scans grouped.
constexpr std::array kPasses{
    Pass{"merge_duplicates", mergeDuplicates, false},
    Pass{"hoist_invariants", hoistInvariants, false},
    Pass{"drop_in_place", dropInPlace},
    Pass{"drop_masks", dropMasks},
    Pass{"expose_features", exposeFeatures},
    Pass{"expose_features", exposePermutedFeatures},
    Pass{"expose_features", exposeSplitFeatures},
    Pass{"expose_lookups", exposeLookups},
    Pass{"fuse_regroup", fuseRegroup},
    Pass{"cache_keyed_regroup", cacheKeyedRegroup},
    Pass{"fuse_ranges", fuseRanges},
    Pass{"fuse_jagged_permute", fuseJaggedPermute},
    Pass{"fuse_offsets", fuseOffsets},
    Pass{"undo_joins", undoJoins},
    Pass{kFuseLookups, fuseLookups},
    Pass{"fuse_quantized_lookups", fuseQuantizedLookups},
    Pass{kComputeOnce, sinkRepeats},
    Pass{kFuseDense, exposeRecurrences},
    Pass{kFuseDense, exposeItems},
    Pass{kFuseDense, exposeTakes},
    Pass{kFuseDense, exposeSizes},
    Pass{kFuseRows, fuseRows},
    Pass{kFuseLookups, fuseRemainingLookups},
    Pass{kFoldBatchNorm, foldBatchNorm, false},
    Pass{"group_lookups", groupLookups},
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
  const auto before = std::tuple(options.neverFold.size(), distrust.requestContainers,
                                 distrust.shapes, distrust.autocast);
  distrust.autocast |= std::ranges::any_of(allNodes(specialized.graph->block()), isAutocast);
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
      if (aliases.isWritten(value)) state.noteWrite(*tensor);
      if (aliases.isReshaped(value) || aliases.mayBeStored(value)) state.distrust(*tensor);
    } else if (aliases.isWritten(value) || aliases.escapes(value) || aliases.layoutIsRead(value)) {
      options.neverFold.insert(folded->second.begin(), folded->second.end());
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
  return before == std::tuple(options.neverFold.size(), distrust.requestContainers, distrust.shapes,
                              distrust.autocast);
}

int64_t sizeOf(Graph& graph) {
  return std::ranges::count_if(allNodes(graph.block()), [](const Node* node) {
    return node->kind() != c10::prim::Constant;
  });
}

}  // namespace

std::vector<std::string> passNames() {
  std::vector<std::string> names{std::string(kDropProfilerRanges), std::string(kSpecialize)};
  for (const Pass& pass : kPasses) {
    if (std::ranges::count(names, pass.name) == 0 && pass.name != kFuseDense)
      names.emplace_back(pass.name);
    if (pass.name == kFuseRows)
      names.insert(names.end(), {std::string(kFuseDense), std::string(kSkipPadding)});
  }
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
  if (options_.exact && (pass == kFuseDense || pass == kFoldBatchNorm)) return false;
  return (options_.passes.empty() || std::ranges::count(options_.passes, pass) > 0) &&
         std::ranges::count(options_.skip, pass) == 0;
}

bool Pipeline::dropsProfilerRanges() const { return runs(kDropProfilerRanges); }

std::shared_ptr<Graph> Pipeline::prepare(const jit::Method& method, Remarks& remarks) const {
  std::shared_ptr<Graph> graph;
  try {
    graph = asTorchRunsIt(*method.graph());
  } catch (const c10::Error& failure) {
    throw Unsupported(fmt::format("torch cannot run its {}: {}", method.name(), failure.msg()));
  }
  // Nothing could send a request elsewhere when the server has autocast on too.
  if (options_.stockOps && std::ranges::any_of(allNodes(graph->block()), isAutocast))
    throw Unsupported("it has an autocast block, which stock ops cannot guard");
  remarks.beginPass(kDropProfilerRanges);
  if (dropsProfilerRanges()) dropProfilerRanges(*graph, remarks);
  return graph;
}

void Pipeline::specialize(Graph& source, const std::vector<Request>& samples, DeviceRule device,
                          const SharedParts& shared, const Finish& finish,
                          bool labelsTensors) const {
  SpecializerOptions options{.unroll = runs(kSpecialize), .labelsTensors = labelsTensors};
  Distrust distrust{.autocast = options_.stockOps ||
                                std::ranges::any_of(allNodes(source.block()), isAutocast)};
  Remarks giveUps;
  giveUps.beginPass(kSpecialize);
  const size_t trusted = shared.state.revision();
  while (true) {
    Assumptions assumptions =
        device == DeviceRule::Any || !options.unroll ? Assumptions() : Assumptions(samples, device);
    Facts facts(assumptions, distrust, shared.constants);
    Remarks remarks = giveUps;
    Specialized specialized;
    try {
      specialized = Specializer(shared.state, shared.recipes, facts, remarks, options).run(source);
    } catch (const OverBudget&) {
      if (!options.unroll) throw Unsupported("it is too large to specialize");
      giveUps.declined(
          nullptr,
          "all loops stay: unrolling takes over {} steps, or builds a container of over {} items",
          options.maxSteps, UINT16_MAX);
      options.unroll = false;
      continue;
    }
    const bool sound = checkBeliefs(specialized, facts, shared.state, options, distrust);
    if (shared.state.revision() != trusted) throw TrustWithdrawn();
    if (!sound) continue;
    removeDeadCode(*specialized.graph, facts);
    return finish(specialized, facts, remarks);
  }
}

void Pipeline::findWrites(Graph& source, const SharedParts& shared) const {
  specialize(source, {}, DeviceRule::Any, shared, [](const auto&...) {});
}

Specialized Pipeline::survey(Graph& source, const std::vector<Request>& samples,
                             const SharedParts& shared) const {
  Specialized result;
  specialize(
      source, samples, DeviceRule::Cpu, shared,
      [&](const Specialized& made, Facts&, Remarks&) { result = made; }, /*labelsTensors=*/true);
  return result;
}

Version Pipeline::run(Graph& source, const std::vector<Request>& samples, const Rounding& rounding,
                      DeviceRule device, const SharedParts& shared) const {
  Version version;
  const auto fuse = [&](const Specialized& specialized, Facts& facts, Remarks& remarks) {
    const std::shared_ptr<Graph>& graph = specialized.graph;
    const bool lints = sizeOf(*graph) <= kMaxLintedNodes;
    const PassSettings settings{samples,
                                facts.assumptions().enabled() ? device : DeviceRule::Any,
                                runs(kFuseRows),
                                runs(kFuseRows) && runs(kFuseLookups),
                                runs(kFuseDense),
                                runs(kComputeOnce),
                                runs(kSkipPadding),
                                options_.exact,
                                rounding};
    for (const Pass& pass : kPasses) {
      const bool isWanted = pass.name == kFuseRows ? settings.makesRowPrograms() : runs(pass.name);
      if (!isWanted || (pass.emitsOurOps && options_.stockOps)) continue;
      remarks.beginPass(pass.name);
      Rewriter rewriter(*graph, facts, remarks, shared.state, shared.constants, shared.recipes,
                        settings);
      pass.run(rewriter);
      rewriter.finish();
      removeDeadCode(*graph, facts);
      if (lints) graph->lint();
    }
    version = {.graph = graph,
               .remarks = std::move(remarks.all()),
               .programs = std::move(remarks.programs),
               .layers = std::move(remarks.layers)};
    if (!facts.assumptions().empty()) version.guard = facts.assumptions().guard();
  };
  specialize(source, samples, device, shared, fuse);
  Graph& graph = *version.graph;
  keepLoopsInPlace(graph);
  keepChecks(graph);
  separateResults(graph);
  hideConstants(graph);
  if (options_.stockOps) version.weights = readWeightsByName(graph, shared.state);
  poolConstants(graph, shared.constants);
  return version;
}

}  // namespace recfuse
