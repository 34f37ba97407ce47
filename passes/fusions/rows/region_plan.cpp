#include "passes/fusions/rows/region_plan.h"

#include <ATen/ops/empty_strided.h>

#include <ranges>

#include "passes/fusions/rows/stand_ins.h"

namespace recfuse {
namespace {

// The key in the request that the ids come from, or else the table's name.
std::string featureOf(Node* lookup, const Rewriter& rewriter) {
  Node* maker = makerOf(lookup->input(1));
  while (opRowOf(maker) != nullptr && isTensor(maker->input(0))) maker = makerOf(maker->input(0));
  const auto key =
      maker->kind() == c10::aten::__getitem__ ? constantString(maker->input(1)) : std::nullopt;
  const auto table = constantTensor(lookup->input(0));
  const std::string name = table ? rewriter.state.nameOfTensor(*table) : "";
  if (key && !name.empty()) return fmt::format("'{}', in {}", *key, name);
  return fmt::format("'{}'", key.value_or(name.empty() ? lookup->output(0)->debugName() : name));
}

void renumber(std::vector<Operand>& operands, const std::function<size_t(size_t)>& number) {
  for (Operand& operand : operands) {
    if (operand.kind == Operand::Kind::Entry)
      operand.number = static_cast<int64_t>(number(operand.number));
    renumber(operand.items, number);
  }
}

// A view of a result stays a view of it, so only computing calls give outputs.
void findOutputs(const Region& region, RegionPlan& planned) {
  std::unordered_set<Node*> gone(region.computing.begin(), region.computing.end());
  const std::unordered_set<Node*> calls(planned.calls.begin(), planned.calls.end());
  const auto isNeeded = [&](const Value* value) {
    return std::ranges::any_of(value->uses(),
                               [&](const jit::Use& use) { return !gone.contains(use.user); });
  };
  for (Node* node : std::views::reverse(region.dependents)) {
    const bool isPlumbing =
        node->kind() == c10::prim::ListConstruct ||
        (node->kind() == c10::prim::ListUnpack && calls.contains(node->input()->node()));
    if ((isPlumbing || calls.contains(node)) && std::ranges::none_of(node->outputs(), isNeeded))
      gone.insert(node);
    if (!gone.contains(node)) planned.staying.push_back(node);
  }
  std::ranges::reverse(planned.staying);
  for (Node* node : region.computing)
    std::ranges::copy_if(node->outputs(), std::back_inserter(planned.outputs), isNeeded);
  for (Value* output : planned.outputs) {
    const auto needsNoElement = [&](const jit::Use& use) {
      return gone.contains(use.user) || onlyMeasures(use.user);
    };
    if (std::ranges::all_of(output->uses(), needsNoElement)) planned.measured.insert(output);
  }
  // Calls that nothing needs are there for their errors.
  if (planned.outputs.empty()) planned.outputs.push_back(region.computing.back()->output(0));
}

// With batches of 2, and few jagged items, so that the first request has little to import.
std::vector<IValue> withSmallBatch(std::vector<IValue> values, const rows::Signature& signature) {
  constexpr int64_t kFewItems = 3;
  for (const auto& [source, value] : signature.numbers) {
    if (value.isBatch) values[source] = 2;
  }
  for (const rows::ExpectedTensor& expected : signature.tensors) {
    if (expected.sizes.empty() || expected.sizes[0].isFixed()) continue;
    const at::Tensor& tensor = values[expected.source].toTensor();
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes[0] = expected.sizes[0].isBatch ? 2 : kFewItems;
    values[expected.source] = at::empty_strided(sizes, tensor.strides(), tensor.options());
  }
  return values;
}

}  // namespace

RegionPlan planRegion(const Region& region, Rewriter& rewriter) {
  RegionPlan planned{{.computesOnce = rewriter.settings.computesOnce,
                      .skipsPadding = rewriter.settings.skipsPadding,
                      .exact = !rewriter.settings.fusesDense,
                      .approximates = rewriter.settings.approximates()}};
  std::unordered_set<Node*> needed(region.computing.begin(), region.computing.end());
  std::vector<Value*> read;
  std::vector<Value*> sources;
  for (Node* node : std::views::reverse(region.calls)) {
    if (needed.erase(node) == 0) continue;
    const size_t known = read.size();
    rows::OpCall& call = planned.plan.calls.emplace_back(callOf(node, read, rewriter));
    if (isLookup(node)) call.feature = featureOf(node, rewriter);
    planned.calls.push_back(node);
    for (Value* value : c10::ArrayRef(read).slice(known) | std::views::reverse)
      region.sources.contains(value) ? sources.push_back(value)
                                     : void(needed.insert(makerOf(value)));
  }
  std::ranges::reverse(planned.calls);
  std::ranges::reverse(planned.plan.calls);

  std::unordered_map<Value*, size_t> numbers;
  for (Value* value : std::views::reverse(sources)) {
    if (!numbers.try_emplace(value, numbers.size()).second) continue;
    planned.sources.push_back(value);
    planned.plan.sources.push_back(region.sources.at(value).source);
    planned.outlines.push_back(region.sources.at(value).value);
  }
  size_t next = numbers.size();
  for (size_t i = 0; i < planned.calls.size(); ++i) {
    renumber(planned.plan.calls[i].operands, [&](size_t entry) { return numbers.at(read[entry]); });
    for (Value* result : resultsOf(planned.calls[i])) numbers.try_emplace(result, next++);
  }
  findOutputs(region, planned);
  for (Value* output : planned.outputs) {
    const size_t entry = numbers.at(output);
    planned.plan.outputs.push_back(
        planned.measured.contains(output) ? addStandIn(planned.plan, entry, next) : entry);
  }
  return planned;
}

void keepSamples(RegionPlan& planned, const rows::Program& program) {
  std::vector<rows::Source>& sources = planned.plan.sources;
  std::vector<IValue> samples = withSmallBatch(planned.outlines, program.signature);
  try {
    if (toText(rows::compile(planned.plan, samples).program) != toText(program))
      samples = planned.outlines;
  } catch (const rows::Declined&) {
    samples = planned.outlines;
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].isWeight() || sources[i].kind == rows::Source::Kind::Integers ||
        samples[i].isObject())
      samples[i] = IValue();
    else if (!rows::isSmallSample(samples[i]))
      return;
  }
  for (size_t i = 0; i < sources.size(); ++i) sources[i].sample = samples[i];
}

}  // namespace recfuse
