// The backward pass of recfuse::regroup is more regrouping: from the gradients, and zeros for the
// omitted columns, back to the inputs. Columns used n times make n layers, which are added.
#include <torch/csrc/autograd/custom_function.h>

#include <map>

#include "ops/core/op_family.h"
#include "ops/regroup/regroup.h"

namespace recfuse {
namespace {

// The gradient's runs for one source, by the column where they land.
using Layer = std::map<int64_t, ColumnRun>;

bool isFree(const Layer& layer, int64_t column, int64_t width) {
  const auto next = layer.lower_bound(column + width);
  return next == layer.begin() || std::prev(next)->first + std::prev(next)->second.width <= column;
}

// Each plan takes the outputs' gradients and then the zeros.
std::vector<std::string> backwardPlans(const ColumnPlan& forward) {
  std::vector<std::vector<Layer>> layers(1, std::vector<Layer>(forward.sources.size()));
  ColumnPlan plan;
  for (const ColumnOutput& output : forward.outputs) {
    int64_t column = 0;
    for (const ColumnRun& run : output) {
      // Above every earlier use of these columns, so that they add up in the order of use.
      size_t depth = layers.size();
      while (depth > 0 && isFree(layers[depth - 1][run.source], run.column, run.width)) --depth;
      if (depth == layers.size()) layers.emplace_back(forward.sources.size());
      layers[depth][run.source][run.column] = {plan.sources.size(), column, run.width};
      column += run.width;
    }
    plan.sources.push_back({.width = column});
  }
  const size_t zeros = plan.sources.size();
  plan.sources.push_back(
      {.width = std::ranges::max(forward.sources, {}, &ColumnSource::width).width});

  std::vector<std::string> plans;
  for (const std::vector<Layer>& layer : layers) {
    plan.outputs.assign(layer.size(), {});
    for (size_t source = 0; source < layer.size(); ++source) {
      int64_t column = 0;
      for (const auto& [start, run] : layer[source]) {
        appendRun(plan.outputs[source], {zeros, 0, start - column});
        appendRun(plan.outputs[source], run);
        column = start + run.width;
      }
      appendRun(plan.outputs[source], {zeros, 0, forward.sources[source].width - column});
    }
    plans.push_back(encodePlan(plan));
  }
  return plans;
}

std::vector<at::Tensor> callRegroup(const std::string& plan, at::TensorList inputs) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("recfuse::regroup", "");
  torch::jit::Stack stack{plan, inputs, c10::IValue()};
  op.callBoxed(stack);
  return stack[0].toTensorVector();
}

const ColumnPlan& planOf(const FusedKernel& kernel) {
  return dynamic_cast<const RegroupKernel&>(kernel).plan();
}

struct RegroupFunction : torch::autograd::Function<RegroupFunction> {
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                         const std::string& plan) {
    context->saved_data["plan"] = plan;
    const at::AutoDispatchBelowADInplaceOrView below;
    return callRegroup(plan, inputs);
  }

  // Autograd casts each result to the dtype of its input.
  static Tensors backward(torch::autograd::AutogradContext* context, Tensors gradients) {
    static ContentCache<std::vector<std::string>> plans(256);
    const std::string& plan = context->saved_data["plan"].toStringRef();
    const auto kernel = OpFamily::named("regroup").kernel(plan);
    const ColumnPlan& forward = planOf(*kernel);
    const auto layers = plans.get(
        plan, [&] { return std::make_shared<std::vector<std::string>>(backwardPlans(forward)); });
    const int64_t widest = std::ranges::max(forward.sources, {}, &ColumnSource::width).width;
    // The gradient of a sum is one number with no strides, which the kernels do not take.
    for (at::Tensor& gradient : gradients) gradient = gradient.contiguous();
    gradients.push_back(
        gradients[0].new_zeros({1, widest}).expand_symint({gradients[0].sym_size(0), widest}));
    Tensors results = callRegroup(layers->front(), gradients);
    for (size_t depth = 1; depth < layers->size(); ++depth) {
      const Tensors more = callRegroup((*layers)[depth], gradients);
      for (size_t i = 0; i < results.size(); ++i) results[i].add_(more[i]);
    }
    results.emplace_back();
    return results;
  }
};

}  // namespace

std::optional<std::vector<at::Tensor>> regroupWithGradient(const std::string& plan,
                                                           const Arguments& arguments) {
  const TensorSpan inputs(arguments[0]);
  const auto kernel = OpFamily::named("regroup").kernel(plan);
  const ColumnPlan& columns = planOf(*kernel);
  if (columns.fbgemmRules || inputs.size() != columns.sources.size()) return std::nullopt;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ColumnSource& source = columns.sources[i];
    if (!source.exactWidth || source.broadcast != Broadcast::None || inputs[i].dim() != 2)
      return std::nullopt;
  }
  const std::vector<at::Tensor> tensors = inputs.vec();
  return RegroupFunction::apply(at::TensorList(tensors), plan);
}

}  // namespace recfuse
