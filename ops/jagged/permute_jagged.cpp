// Reorders the keys of a jagged tensor: its lengths, values, weights and the offsets that follow.
#include <ATen/ops/arange.h>

#include "ops/core/op_family.h"
#include "ops/cpu/parallel.h"
#include "ops/jagged/device_gather.h"
#include "ops/jagged/jagged_plan.h"
#include "ops/offsets/offsets.h"

namespace recfuse {
namespace {

constexpr const char* kJaggedOp = "recfuse::permute_jagged: ";

struct JaggedCall {
  const at::Tensor& order;
  TensorSpan lengths;
  TensorSpan values;
  TensorSpan weights;
  std::optional<int64_t> size;
};

// Where each key starts, with an entry for the end.
using Starts = std::vector<int64_t>;

Starts permutedStarts(const Starts& starts, c10::ArrayRef<int32_t> order) {
  Starts permuted{0};
  permuted.reserve(order.size() + 1);
  for (const int32_t key : order) {
    TORCH_CHECK(key >= 0 && key < std::ssize(starts) - 1, kJaggedOp, "the order names key ", key,
                ", but there are ", starts.size() - 1);
    permuted.push_back(permuted.back() + starts[key + 1] - starts[key]);
  }
  return permuted;
}

void copyKeys(const JoinedTensor& from, const Starts& starts, c10::ArrayRef<int32_t> order,
              const Starts& permuted, const at::Tensor& to) {
  for (const int32_t key : order) {
    TORCH_CHECK(starts[key + 1] <= from.size() || starts[key] == starts[key + 1], kJaggedOp,
                "the lengths up to key ", key, " sum to ", starts[key + 1], ", but there are only ",
                from.size(), " values or weights");
  }
  char* data = bytesOf(to);
  const int64_t elementSize = to.element_size();
  const int64_t bytes = permuted.back() * elementSize;
  cpu::parallelOver(std::ssize(order), bytes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end;) {
      const int64_t first = i++;
      while (i < end && order[i] == order[i - 1] + 1) ++i;
      from.copyRange(starts[order[first]], starts[order[i - 1] + 1],
                     data + permuted[first] * elementSize);
    }
  });
  std::fill(data + bytes, data + to.nbytes(), char{0});
}

class JaggedKernel final : public FusedKernel {
 public:
  explicit JaggedKernel(JaggedPlan plan) : plan_(plan) {}

  size_t outputCount() const override { return plan_.outputCount(); }

  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    JaggedCall call = callOf(arguments);
    const c10::Device device = call.order.device();
    const bool onGrid = isPlain(call.order, device) && cuda::hasGrid(device);
    const size_t maxPieces = onGrid ? cuda::Parts::kCapacity : SIZE_MAX;
    const JoinedTensor values(call.values, maxPieces);
    std::optional<JoinedTensor> weights;
    if (plan_.weighted) weights.emplace(call.weights, maxPieces);
    const JoinedTensor lengths(call.lengths, onGrid ? maxPieces : 1);
    check(call, lengths.model(), values.model(), weights ? &weights->model() : nullptr);
    if (!isPlain(call.order, device) || !isPlain(values.model(), device) ||
        (weights && !isPlain(weights->model(), device))) {
      return false;
    }
    if (plan_.sizeIsInputSize) call.size = values.size();
    const JoinedTensor* streams[] = {&values, weights ? &*weights : nullptr};
    if (onGrid) {
      runOnGrid(call, lengths, streams, outputs);
    } else {
      runOnCpu(call, lengths, streams, outputs);
    }
    return true;
  }

  // Integers have no gradient, so the kernels can find where each value comes from.
  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    const JaggedCall call = callOf(arguments);
    const at::Tensor values = join(call.values).flatten();
    TORCH_CHECK(isPlain(call.order, values.device()), kJaggedOp, "unsupported kind of tensor");
    JaggedPlan plain = plan_;
    plain.weighted = false;
    const c10::IValue positions(
        std::vector{at::arange(1, values.numel() + 1, call.order.options().dtype(c10::kLong))});
    const c10::IValue none(std::vector<at::Tensor>{});
    Arguments substituted;
    for (const auto* value : {&arguments[0], &arguments[1], &positions, &none, &arguments[4]}) {
      substituted.add(*value);
    }
    std::vector<c10::IValue> slots(plain.outputCount());
    Outputs outputs(slots.data());
    JaggedKernel(plain).runFast(substituted, outputs);
    const auto pick = [&](const at::Tensor& from) {
      return at::cat({from.new_zeros({1}), from}).index_select(0, slots[1].toTensor());
    };
    std::vector<at::Tensor> results{slots[0].toTensor(), pick(values)};
    if (plan_.weighted) results.push_back(pick(join(call.weights).flatten()));
    if (plan_.offsets) results.push_back(slots.back().toTensor());
    return results;
  }

  Outline outline(const Arguments& arguments) const override {
    const JaggedCall call = callOf(arguments);
    const at::Tensor lengths = join(call.lengths);
    const at::Tensor values = join(call.values);
    std::vector<c10::SymInt> sizes{call.order.sym_numel()};
    if (plan_.layout != JaggedLayout::Segments) {
      sizes.push_back(plan_.keys > 0 ? lengths.sym_numel() / plan_.keys : lengths.sym_size(1));
      if (plan_.flatLengths) sizes = {sizes[0] * sizes[1]};
    }
    const c10::SymInt size = plan_.sizeIsInputSize ? values.sym_numel() : call.size.value_or(0);
    Outline outline{{lengths.new_empty_symint(sizes), values.new_empty_symint({size})}, {1}};
    if (plan_.weighted) {
      outline.results.push_back(join(call.weights).new_empty_symint({size}));
      outline.unsized.push_back(2);
    }
    if (plan_.offsets) outline.results.push_back(scanReference(*plan_.offsets, outline.results[0]));
    if (call.size || plan_.sizeIsInputSize) outline.unsized.clear();
    return outline;
  }

 private:
  using Streams = const JoinedTensor* [2];

  JaggedCall callOf(const Arguments& arguments) const {
    JaggedCall call{arguments[0].toTensor(), TensorSpan(arguments[1]), TensorSpan(arguments[2]),
                    TensorSpan(arguments[3]), arguments[4].toOptional<int64_t>()};
    TORCH_CHECK(
        !call.lengths.empty() && !call.values.empty() && call.weights.empty() != plan_.weighted,
        kJaggedOp, "the arguments do not fit the plan");
    return call;
  }

  // The dtypes are those that FBGEMM takes.
  void check(const JaggedCall& call, const at::Tensor& lengths, const at::Tensor& values,
             const at::Tensor* weights) const {
    TORCH_CHECK(call.order.scalar_type() == c10::kInt, kJaggedOp, "the order must be int32");
    TORCH_CHECK(isIndexType(lengths.scalar_type()), kJaggedOp,
                "the lengths must be int32 or int64");
    TORCH_CHECK(numberOf(values.scalar_type()) != Number::Other, kJaggedOp,
                "cannot move values of dtype ", values.dtype());
    const c10::Device device = call.order.device();
    TORCH_CHECK(lengths.device() == device && values.device() == device &&
                    (weights == nullptr || weights->device() == device),
                kJaggedOp, "the tensors must be on one device");
    if (weights == nullptr) return;
    const c10::ScalarType dtype = weights->scalar_type();
    const bool byRows = plan_.layout != JaggedLayout::Segments;
    TORCH_CHECK(dtype == c10::kFloat || dtype == c10::kDouble || (dtype == c10::kHalf && byRows),
                kJaggedOp, "cannot move weights of dtype ", dtype);
  }

  struct Batch {
    int64_t keys;
    int64_t size;
  };

  Batch batchOf(const JoinedTensor& lengths) const {
    if (plan_.layout == JaggedLayout::Rows) {
      const c10::IntArrayRef sizes = lengths.model().sizes();
      TORCH_CHECK(sizes.size() == 2, kJaggedOp, "the lengths must be 2-D, not ", sizes);
      return {sizes[0], sizes[1]};
    }
    if (plan_.layout != JaggedLayout::Keyed) return {lengths.size(), 1};
    TORCH_CHECK(lengths.size() % plan_.keys == 0, kJaggedOp, lengths.size(),
                " lengths do not divide among ", plan_.keys, " keys");
    return {plan_.keys, lengths.size() / plan_.keys};
  }

  c10::DimVector lengthsShape(const JaggedCall& call, Batch batch) const {
    if (plan_.flatLengths || plan_.layout == JaggedLayout::Segments)
      return {call.order.numel() * batch.size};
    return {call.order.numel(), batch.size};
  }

  static int64_t resultSize(std::optional<int64_t> hint, int64_t total) {
    TORCH_CHECK(total >= 0 && hint.value_or(total) >= total, kJaggedOp, "the lengths sum to ",
                total, ", which does not fit the size hint of ", hint.value_or(0));
    return hint.value_or(total);
  }

  void runOnCpu(const JaggedCall& call, const JoinedTensor& lengths, const Streams& streams,
                Outputs& outputs) const {
    const at::Tensor orderTensor = call.order.contiguous();
    const c10::ArrayRef order(orderTensor.const_data_ptr<int32_t>(),
                              static_cast<size_t>(orderTensor.numel()));
    const Batch batch = batchOf(lengths);
    Starts keyStarts(static_cast<size_t>(batch.keys) + 1);
    for (int64_t key = 1; key <= batch.keys; ++key) keyStarts[key] = key * batch.size;
    Starts valueStarts(keyStarts.size());
    const Integers items = integersOf(lengths.model());
    for (size_t key = 0; key + 1 < keyStarts.size(); ++key) {
      const int64_t sum = sumLengths(advance(items, keyStarts[key]), batch.size);
      TORCH_CHECK(sum >= 0, kJaggedOp, "key ", key, " has a negative or absurd length");
      valueStarts[key + 1] = valueStarts[key] + sum;
    }
    const Starts newKeyStarts = permutedStarts(keyStarts, order);
    const Starts newValueStarts = permutedStarts(valueStarts, order);
    const int64_t size = resultSize(call.size, newValueStarts.back());

    const at::Tensor& permuted =
        outputs.make(0, lengthsShape(call, batch), lengths.model().scalar_type(), c10::kCPU);
    copyKeys(lengths, keyStarts, order, newKeyStarts, permuted);
    for (size_t i = 0; i < 2 && streams[i] != nullptr; ++i) {
      const c10::ScalarType dtype = streams[i]->model().scalar_type();
      copyKeys(*streams[i], valueStarts, order, newValueStarts,
               outputs.make(i + 1, {size}, dtype, c10::kCPU));
    }
    if (plan_.offsets) scanInto(*plan_.offsets, permuted, outputs, outputCount() - 1);
  }

  void runOnGrid(const JaggedCall& call, const JoinedTensor& lengths, const Streams& streams,
                 Outputs& outputs) const {
    const c10::Device device = call.order.device();
    const at::Tensor keys = call.order.flatten();
    const Batch batch = batchOf(lengths);
    const at::Tensor& permuted =
        outputs.make(0, lengthsShape(call, batch), lengths.model().scalar_type(), device);
    const DeviceStarts starts(lengths.size(), device);
    const DeviceStarts newStarts(permuted.numel(), device);
    cuda::PermuteLengths permute{{keys.const_data_ptr<int32_t>(), keys.stride(0), batch.keys},
                                 batch.size,
                                 starts.view(),
                                 newStarts.view(),
                                 integersOf(permuted)};
    describeParts(lengths, permute.lengths);
    cuda::launch(device, cuda::permuteLengthsKernel, permute,
                 permute.input.chunks.count + permute.output.chunks.count);

    const char* why = "with no size hint, permute_jagged reads the size of its result back";
    cuda::GatherValues gather{
        .output = permute.output,
        .step = batch.size,
        .segments = keys.numel(),
        .outputSize = resultSize(call.size, call.size ? 0 : newStarts.readTotal(why)),
        .order = permute.order,
        .input = permute.input,
        .itemsPerLength = 1};
    for (size_t i = 0; i < 2 && streams[i] != nullptr; ++i) {
      const c10::ScalarType dtype = streams[i]->model().scalar_type();
      gather.to[i] = bytesOf(outputs.make(i + 1, {gather.outputSize}, dtype, device));
      describeParts(*streams[i], gather.from[i]);
    }
    const size_t last = outputCount() - 1;
    const auto scan =
        plan_.offsets ? prepareScan(*plan_.offsets, permuted, device, outputs, last) : std::nullopt;
    if (scan) gather.offsets = *scan;
    launchGather(gather, device);
    if (plan_.offsets && !scan) outputs.adopt(last, scanReference(*plan_.offsets, permuted));
  }

  JaggedPlan plan_;
};

}  // namespace

const OpFamily kPermuteJagged(
    {.name = "permute_jagged",
     .parameters =
         "Tensor order, Tensor[] lengths, Tensor[] values, Tensor[] weights, int? size=None",
     .parse = parseKernel<JaggedKernel, JaggedPlan>,
     .maxOutputs = 4});

}  // namespace recfuse
