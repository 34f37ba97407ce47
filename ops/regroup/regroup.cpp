#include "ops/regroup/regroup.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "ops/core/op_family.h"

namespace recfuse {
namespace {

c10::ArrayRef<c10::IValue> repeatsOf(const c10::IValue& repeats) {
  return repeats.isNone() ? c10::ArrayRef<c10::IValue>() : repeats.toListRef();
}

bool widthFits(const ColumnSource& source, int64_t width) {
  return source.exactWidth ? width == source.width : width >= source.width;
}

std::vector<at::Tensor> gatherSources(const ColumnPlan& plan, at::TensorList inputs,
                                      c10::ArrayRef<c10::IValue> repeats) {
  TORCH_CHECK(inputs.size() == plan.inputCount() && repeats.size() == plan.repeatCount(),
              "recfuse::regroup: the plan takes ", plan.inputCount(), " inputs and ",
              plan.repeatCount(), " repeats, but got ", inputs.size(), " and ", repeats.size());
  std::vector<at::Tensor> sources;
  for (const ColumnSource& source : plan.sources) {
    at::Tensor tensor = source.parts == 1 ? inputs[0] : at::cat(inputs.slice(0, source.parts), 1);
    inputs = inputs.slice(source.parts);
    if (source.broadcast != Broadcast::None) {
      const int64_t count = repeats[0].toInt();
      repeats = repeats.slice(1);
      tensor = source.broadcast == Broadcast::Tile ? tensor.tile({count, 1})
                                                   : tensor.expand({count, source.width});
    }
    TORCH_CHECK(
        tensor.dim() >= 2 && widthFits(source, tensor.sym_size(1).guard_int(__FILE__, __LINE__)),
        "recfuse::regroup: source ", sources.size(), " has shape ", tensor.sym_sizes(),
        ", but needs ", source.exactWidth ? "" : "at least ", source.width, " columns");
    sources.push_back(castIfAsked(tensor, source.cast));
  }
  return sources;
}

void applyFbgemmRules(std::vector<at::Tensor>& sources) {
  const at::Tensor first = sources[0];
  for (at::Tensor& source : sources) {
    TORCH_CHECK(isKernelFloat(source.scalar_type()) && source.dtype() == first.dtype(),
                "recfuse::regroup: the inputs must be all float32, all float16 or all bfloat16, "
                "but got ",
                first.dtype(), " and ", source.dtype());
    if (source.sym_size(0) > first.sym_size(0))
      source = source.narrow_symint(0, 0, first.sym_size(0));
  }
}

}  // namespace

SourceSurvey::SourceSurvey(const ColumnPlan& plan, const c10::IValue& repeats, c10::Device device)
    : plan_(plan), repeats_(repeatsOf(repeats)), device_(device) {}

bool SourceSurvey::add(int64_t rows, int64_t width, c10::ScalarType dtype) {
  const ColumnSource& source = plan_.sources[dtypes_.size()];
  const c10::ScalarType seen = source.cast.value_or(dtype);
  if (!widthFits(source, width) || !isPlanDtype(dtype)) return false;
  if (dtypes_.empty()) {
    rows_ = rows;
    promoted_ = seen;
  } else if (seen != promoted_) {
    if (plan_.fbgemmRules) return false;
    promoted_ = c10::promoteTypes(promoted_, seen);
  }
  dtypes_.push_back(dtype);
  return rows == rows_;
}

bool SourceSurvey::addInput(const at::Tensor& input) {
  if (!isPlain(input, device_) || input.dim() != 2) return false;
  if (input.stride(1) != 1 && input.size(1) > 1 && input.size(0) > 0) return false;
  Matrix& matrix = inputs_.emplace_back(matrixOf(input));
  int64_t rows = input.size(0);
  if (const Broadcast broadcast = plan_.sources[dtypes_.size()].broadcast;
      broadcast != Broadcast::None) {
    if (repeats_.empty()) return false;
    const int64_t count = repeats_[0].toInt();
    repeats_ = repeats_.slice(1);
    if (rows == 1 && count >= 0) {
      matrix.rowStride = 0;
      rows = count;
    } else if (count != (broadcast == Broadcast::Tile ? 1 : rows)) {
      return false;
    }
  }
  return add(rows, input.size(1), input.scalar_type());
}

bool SourceSurvey::addInputs(TensorSpan inputs) {
  if (dtypes_.size() + inputs.size() != plan_.sources.size()) return false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!addInput(inputs[i])) return false;
  }
  return repeats_.empty();
}

std::optional<Matrices> SourceSurvey::makeOutputs(c10::ArrayRef<int64_t> widths,
                                                  Outputs& outputs) const {
  if (plan_.fbgemmRules && !isKernelFloat(promoted_)) return std::nullopt;
  const c10::ScalarType result = plan_.cast.value_or(promoted_);
  for (size_t i = 0; i < dtypes_.size(); ++i) {
    const c10::ScalarType own = dtypes_[i];
    // One conversion does the work of a chain whose other steps round nothing more.
    const auto harmless = [&](c10::ScalarType step) {
      return step == own || step == result || (step == c10::kFloat && isKernelFloat(own));
    };
    if (!harmless(plan_.sources[i].cast.value_or(own)) || !harmless(promoted_)) return std::nullopt;
    if (own != result && !(isKernelFloat(own) && isKernelFloat(result))) return std::nullopt;
  }
  Matrices matrices;
  for (size_t i = 0; i < widths.size(); ++i) {
    matrices.push_back(matrixOf(outputs.make(i, {rows_, widths[i]}, result, device_)));
  }
  return matrices;
}

std::vector<int64_t> outputWidths(const ColumnPlan& plan) {
  std::vector<int64_t> widths(plan.outputs.size());
  std::ranges::transform(plan.outputs, widths.begin(), widthOf);
  return widths;
}

std::vector<at::Tensor> regroupReference(const ColumnPlan& plan, at::TensorList inputs,
                                         const c10::IValue& repeats) {
  std::vector<at::Tensor> sources = gatherSources(plan, inputs, repeatsOf(repeats));
  if (plan.fbgemmRules) applyFbgemmRules(sources);
  // No column of every source: it makes cat check and promote them all, used or not.
  std::vector<at::Tensor> nothing;
  nothing.reserve(sources.size());
  for (const at::Tensor& source : sources) nothing.push_back(source.narrow(1, 0, 0));
  const at::Tensor seed = at::cat(nothing, 1);

  std::vector<at::Tensor> results;
  for (const ColumnOutput& output : plan.outputs) {
    std::vector<at::Tensor> pieces{seed};
    for (const ColumnRun& run : output) {
      pieces.push_back(sources[run.source].narrow(1, run.column, run.width));
    }
    results.push_back(castIfAsked(at::cat(pieces, 1), plan.cast));
  }
  return results;
}

RegroupKernel::RegroupKernel(ColumnPlan plan)
    : plan_(std::move(plan)),
      inputCount_(plan_.inputCount()),
      widths_(outputWidths(plan_)),
      copier_(plan_) {}

bool RegroupKernel::runFast(const Arguments& arguments, Outputs& outputs) const {
  const TensorSpan inputs(arguments[0]);
  if (inputs.size() != inputCount_) return false;
  if (inputCount_ > plan_.sources.size()) return runInParts(arguments, outputs);
  const c10::Device device = inputs[0].device();
  SourceSurvey survey(plan_, arguments[1], device);
  if (!survey.addInputs(inputs)) return false;
  const std::optional<Matrices> results = survey.makeOutputs(widths_, outputs);
  if (results) copier_.copy(survey.inputs(), *results, survey.rows(), device);
  return results.has_value();
}

bool RegroupKernel::runInParts(const Arguments& arguments, Outputs& outputs) const {
  const TensorSpan inputs(arguments[0]);
  std::vector<int64_t> widths;
  for (const ColumnSource& source : plan_.sources) {
    const at::Tensor& first = inputs[widths.size()];
    int64_t total = 0;
    for (size_t i = 0; i < source.parts; ++i) {
      const at::Tensor& part = inputs[widths.size()];
      if (!isPlain(part, first.device()) || part.dim() != 2 || part.dtype() != first.dtype())
        return false;
      total += widths.emplace_back(part.size(1));
    }
    if (!widthFits(source, total) || total > kMaxPlanValue) return false;
  }
  const std::string_view key(reinterpret_cast<const char*>(widths.data()),
                             widths.size() * sizeof(int64_t));
  const auto split = [&] { return std::make_shared<RegroupKernel>(splitParts(plan_, widths)); };
  return byWidths_.get(key, split)->runFast(arguments, outputs);
}

std::vector<at::Tensor> RegroupKernel::runReference(const Arguments& arguments) const {
  return regroupReference(plan_, TensorSpan(arguments[0]).vec(), arguments[1]);
}

Outline RegroupKernel::outline(const Arguments& arguments) const {
  // The reference of one empty output makes all the checks, without a call for each run.
  ColumnPlan checks = plan_;
  checks.outputs.assign(1, {});
  const at::Tensor seed = regroupReference(checks, TensorSpan(arguments[0]).vec(), arguments[1])[0];
  std::vector<c10::SymInt> sizes = seed.sym_sizes().vec();
  std::vector<at::Tensor> results;
  for (const int64_t width : widths_) {
    sizes[1] = width;
    results.push_back(seed.new_empty_symint(sizes));
  }
  return {results};
}

const OpFamily kRegroup({.name = "regroup",
                         .parameters = "Tensor[] inputs, int[]? repeats=None",
                         .parse = parseKernel<RegroupKernel, ColumnPlan>,
                         .withGradient = regroupWithGradient});

}  // namespace recfuse
