#include <fmt/format.h>

#include "passes/module/state_copier.h"
#include "runtime/batching.h"
#include "runtime/blank_requests.h"
#include "runtime/compare/outcomes.h"
#include "runtime/model_file.h"
#include "tools/deploy/triton.h"
#include "tools/deploy/triton_pack.h"

namespace recfuse {
namespace {

Tensors firstRows(const Tensors& tensors, int64_t count) {
  return c10::fmap(tensors, [&](const at::Tensor& tensor) { return tensor.slice(0, 0, count); });
}

int64_t countElements(const std::vector<Port>& ports, size_t sample) {
  int64_t count = 0;
  for (const Port& port : ports) count += port.seen[sample].numel();
  return count;
}

[[noreturn]] void refuseBatching(std::string_view reason) {
  throw Error(
      fmt::format("Triton's batching is not sure to be right for this model, since {}. Serve it "
                  "with --max-batch 0.",
                  reason));
}

}  // namespace

Tensors sampleOf(const std::vector<Port>& ports, size_t sample) {
  return c10::fmap(ports, [&](const Port& port) {
    return port.seen[sample].dim() > 0 ? port.seen[sample] : port.seen[sample].unsqueeze(0);
  });
}

std::vector<std::optional<Tensors>> callAsTriton(const TritonModel& model,
                                                 const std::vector<Tensors>& requests) {
  const auto& parameters = model.module.get_method("forward").function().getSchema().arguments();
  const auto argumentsOf = [&](const Tensors& tensors) {
    if (parameters.at(1).type()->kind() != c10::TypeKind::DictType)
      return Request(tensors.begin(), tensors.end());
    c10::Dict<std::string, at::Tensor> dict;
    for (size_t i = 0; i < tensors.size(); ++i) dict.insert(model.inputs[i].name, tensors[i]);
    return Request{dict};
  };
  const auto copy = [&] {
    const jit::Module own = StateCopier().copy(model.module._ivalue()).toModule();
    // The wrapper may name a GPU that only the server has.
    for (size_t slot = 0; !model.adaptations.empty() && slot < own.num_slots(); ++slot) {
      if (own._ivalue()->getSlot(slot).isDevice()) own._ivalue()->setSlot(slot, model.trialDevice);
    }
    return inEvalMode(movedTo(own, model.trialDevice));
  };
  Runner runner(
      copy, [&](const jit::Module&) { return c10::fmap(requests, argumentsOf); },
      model.trialDevice);
  return c10::fmap(runner.run(), [](const Outcome& outcome) -> std::optional<Tensors> {
    if (outcome.error) return std::nullopt;
    if (outcome.result.isTensor()) return Tensors{outcome.result.toTensor()};
    return c10::fmap(outcome.result.toTupleRef().elements().vec(),
                     [](const IValue& each) { return each.toTensor(); });
  });
}

void requireBatchable(const TritonModel& model, const jit::Module& module) {
  if (!model.packed.empty()) refuseBatching("a pack has no rows");
  int64_t most = 0;
  size_t largest = 0;
  for (size_t sample = 0; sample < model.inputs[0].seen.size(); ++sample) {
    const int64_t rows = sampleOf(model.inputs, sample)[0].size(0);
    for (const auto* ports : {&model.inputs, &model.outputs}) {
      for (const Port& port : *ports) {
        if (port.seen[sample].dim() == 0 || port.seen[sample].size(0) != rows)
          refuseBatching(fmt::format("the first size of {} is not the batch", port.name));
      }
    }
    if (rows > most) std::tie(most, largest) = std::pair(rows, sample);
  }
  if (most < 3) refuseBatching("no sample has three rows or more");
  if (const auto objection = objectionToBatching(module)) refuseBatching(*objection);
  // A lone row may lose a dimension, or take another path.
  const Tensors whole = sampleOf(model.inputs, largest);
  const auto results = callAsTriton(model, {firstRows(whole, 1), firstRows(whole, 2)});
  for (int64_t rows = 1; rows <= 2; ++rows) {
    const auto areAlike = [](const at::Tensor& alone, const at::Tensor& joined) {
      return alone.sizes() == joined.sizes() &&
             (!alone.is_floating_point() || alone.cpu().allclose(joined.cpu(), 1e-2, 1e-3, true));
    };
    const std::optional<Tensors>& alone = results[rows - 1];
    if (!alone ||
        !std::ranges::equal(*alone, firstRows(sampleOf(model.outputs, largest), rows), areAlike))
      refuseBatching(fmt::format("a batch of {} raises, or has other results", rows));
  }
}

Tensors warmUpRequest(const TritonModel& model, bool oneRow) {
  const std::vector<Port>& named = model.packed.empty() ? model.inputs : model.packed;
  size_t smallest = 0;
  for (size_t i = 0; i < named[0].seen.size(); ++i) {
    const int64_t least = countElements(named, smallest);
    if (const int64_t own = countElements(named, i); least == 0 || (own > 0 && own < least))
      smallest = i;
  }
  const Tensors sample =
      oneRow ? firstRows(sampleOf(named, smallest), 1) : sampleOf(named, smallest);
  const auto blank = blankOf({sample.begin(), sample.end()});
  if (!blank) return {};
  const auto filled = [&](int filler) {
    const Tensors tensors = c10::fmap(filledIn(*blank, filler, c10::kCPU),
                                      [](const IValue& each) { return each.toTensor(); });
    return model.packed.empty() ? tensors : PackLayout(named).pack(tensors);
  };
  const std::vector requests{filled(0), filled(1)};
  const auto results = callAsTriton(model, requests);
  return results[0] ? requests[0] : results[1] ? requests[1] : Tensors();
}

}  // namespace recfuse
