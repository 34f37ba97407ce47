#include "ops/rows/ir/evaluate.h"

#include <ATen/core/functional.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "ops/rows/ir/tensor_ops.h"

namespace recfuse::rows {
namespace {

// One position after the other. The axis must not be empty.
Tensor reduceInOrder(Operation operation, const Tensor& tensor, int64_t axis) {
  Tensor total = tensor.narrow(axis, 0, 1);
  for (int64_t i = 1; i < tensor.size(axis); ++i)
    total = mapTensors(operation, {total, tensor.narrow(axis, i, 1)});
  return total;
}

class Evaluator {
 public:
  Evaluator(const Program& program, const Binding& binding, SourceValues sources)
      : program_(program), binding_(binding), sources_(sources) {}

  std::vector<Tensor> run() {
    for (const Value& value : program_.values) {
      value_ = &value;
      in_ = c10::fmap(value.inputs, [&](ValueId id) { return results_[id]; });
      sizes_ = c10::fmap(value.axes, [&](const Axis& axis) { return binding_.sizeOf(axis); });
      const Tensor result = std::visit([&](const auto& own) { return make(own); }, value.op);
      TORCH_INTERNAL_ASSERT(result.sizes() == c10::IntArrayRef(sizes_), "%", results_.size(),
                            " has another shape than its type, in\n", toText(program_));
      results_.push_back(result.to(dtypeOf(value.type)));
    }
    return c10::fmap(program_.outputs,
                     [&](const Output& output) { return results_[output.value]; });
  }

 private:
  const Tensor& source(int index) const { return *tensorIn(*sources_[index]).rows; }
  Tensor floats(int index) const { return weightsIn(*sources_[index]).to(c10::kFloat); }
  Tensor floatsOf(const WeightMatrix& matrix) const {
    return matrix.from([&](int index) { return floats(index); });
  }

  Tensor make(const op::Input& own) const { return source(own.source).reshape(sizes_); }
  static Tensor make(const op::Literal& own) { return own.values; }
  Tensor make(const op::SizeOf& own) const {
    return at::full({}, binding_.sizeOf(own.size), c10::kLong);
  }
  Tensor make(const op::Positions& /*own*/) const { return at::arange(sizes_[0], c10::kLong); }
  Tensor make(const op::Transpose& own) const { return in_[0].permute(wide(own.order)); }
  Tensor make(const op::Reshape& /*own*/) const { return in_[0].reshape(sizes_); }
  Tensor make(const op::Repeat& /*own*/) const { return in_[0].expand(sizes_); }
  Tensor make(const op::Slice& own) const {
    return in_[0]
        .slice(own.axis, binding_.sizeOf(own.start), std::nullopt, own.stride)
        .narrow(own.axis, 0, sizes_[own.axis]);
  }
  Tensor make(const op::Pick& own) const {
    return in_[0].index_select(own.axis, at::tensor(own.positions));
  }
  Tensor make(const op::Concat& own) const {
    std::vector<int64_t> sizes = sizes_;
    sizes[own.axis] = -1;
    return at::cat(c10::fmap(in_, [&](const Tensor& piece) { return piece.expand(sizes); }),
                   own.axis);
  }
  Tensor make(const op::Take& own) const {
    std::vector<int64_t> sizes = sizes_;
    sizes[own.axis] = -1;
    return in_[0].expand(sizes).gather(own.axis, in_[1].expand(sizes_));
  }
  Tensor make(const op::Scatter& own) const { return scatterTensors(in_[0], in_[1], own.value); }
  Tensor make(const op::Check& /*own*/) const {
    require(in_[0].ne(0).all().item<bool>(), kBadPosition);
    return in_[0];
  }
  Tensor make(const op::Attend& own) const { return attendTensors(own, in_, lookUp_); }
  Tensor make(const op::Recur& own) const { return recurTensors(own, in_, floatsOf(own.matrix)); }
  Tensor make(const op::Best& own) const {
    return bestOfTensors(own, in_, own.items ? source(own.items->source) : Tensor(), sizes_.back(),
                         lookUp_);
  }
  Tensor make(const op::Unpack& /*own*/) const { return unpackTensor(in_[0], value_->type); }
  Tensor make(const op::Cast& /*own*/) const { return castTensor(in_[0], value_->type); }
  Tensor make(const op::Map& own) const { return mapTensors(own.operation, in_); }
  Tensor make(const op::Reduce& own) const {
    const std::vector<int64_t> axes = wide(own.axes);
    if (own.part) return in_[0].slice(axes[0], own.part->start, own.part->end).sum(axes, true);
    if (own.operation == Operation::Add || in_[0].numel() == 0) return in_[0].sum(axes, true);
    if (own.operation == Operation::Max) return in_[0].amax(axes, true);
    if (own.operation == Operation::Min) return in_[0].amin(axes, true);
    return reduceInOrder(own.operation, in_[0], axes[0]);
  }
  Tensor make(const op::Contract& own) const { return in_[0].mul(in_[1]).sum(own.axis, true); }
  Tensor make(const op::Softmax& own) const {
    if (own.kind == op::Softmax::Kind::Log) return in_[0].log_softmax(own.axis);
    return own.kind == op::Softmax::Kind::Plain ? in_[0].softmax(own.axis)
                                                : safeSoftmax(in_[0], own.axis);
  }
  Tensor make(const op::LayerNorm& own) const {
    const Tensor all = in_[0].to(c10::kDouble);
    const Tensor centred = all.sub(all.mean(wide(own.axes), true));
    return centred.div(centred.square().mean(wide(own.axes), true).add(own.epsilon).sqrt());
  }
  Tensor make(const op::BatchNorm& own) const { return normalize(in_[0], own.statistics); }
  Tensor make(const op::Product& own) const {
    const size_t end = value_->operands().size() - (own.hasFactors ? 1 : 0);
    Tensor columns = in_[0];
    if (own.hasFactors) {
      const Tensor further = columns.narrow(-1, 0, in_[end].size(-1)).mul(in_[end]);
      std::vector<int64_t> sizes = further.sizes().vec();
      sizes.back() = -1;
      columns = at::cat({columns.expand(sizes), further}, -1);
    }
    Tensor result = columns.matmul(floatsOf(own.matrix));
    if (!own.matrix.then.empty()) result.add_(result.mul(0));
    for (size_t i = 1; i < end; ++i) result = result.add(in_[i]);
    if (own.normalization) result = normalize(result, *own.normalization);
    if (own.relu) result = result.relu();
    return own.neededIf ? result.masked_fill(maskOfRows().eq(0).eq(*own.neededIf), 0) : result;
  }
  Tensor make(const op::Lookup& own) const {
    return lookUp(own.table, in_[0].flatten()).view(sizes_);
  }
  Tensor make(const op::MapIds& own) const {
    const Tensor& table = source(own.source);
    if (own.kind != IdMap::At)
      return at::searchsorted(table, in_[0].contiguous(), false, own.kind == IdMap::FirstGreater);
    return rowsAt(table, in_[0].flatten()).view(sizes_);
  }
  Tensor make(const op::Pad& own) const {
    Tensor result = at::full(sizes_, own.filler, c10::kFloat);
    for (int64_t row = 0; row < sizes_[0]; ++row) {
      const Tensor ids = idsOf(own.table, own.jagged, row).slice(0, 0, sizes_[1]);
      result[row].narrow(0, 0, ids.numel()).copy_(lookUp(own.table, ids));
    }
    return result;
  }
  Tensor make(const op::Pool& own) const {
    const Operation operation = own.pooling != Pooling::Max ? Operation::AddInOrder
                                : own.keepsNan              ? Operation::Max
                                                            : Operation::FirstMax;
    Tensor result = at::full(sizes_, own.ifEmpty, c10::kFloat);
    for (int64_t row = 0; row < sizes_[0]; ++row) {
      const Tensor ids = idsOf(own.table, own.jagged, row);
      Tensor rows = lookUp(own.table, ids);
      if (own.weights != kNone)
        rows = rows.mul(source(own.weights)
                            .narrow(0, binding_.starts[own.jagged][row], ids.numel())
                            .unsqueeze(1));
      rows = rows.index_select(0, ids.ne(own.paddingId).nonzero().flatten());
      if (rows.size(0) == 0) continue;
      result[row].copy_(reduceInOrder(operation, rows, 0)[0].div(
          own.pooling == Pooling::Mean ? rows.size(0) : 1));
    }
    return result;
  }

  static std::vector<int64_t> wide(const std::vector<int>& axes) {
    return {axes.begin(), axes.end()};
  }

  Tensor normalize(const Tensor& tensor, const Statistics& own) const {
    Tensor result = tensor.sub(source(own.mean)).div(floats(own.variance).add(own.epsilon).sqrt());
    if (own.weight != kNone) result.mul_(source(own.weight));
    return own.bias != kNone ? result.add_(source(own.bias)) : result;
  }

  // With the rank of the value that it masks.
  Tensor maskOfRows() const {
    const Axes& axes = program_[value_->inputs.back()].axes;
    const Tensor mask = in_.back();
    std::vector<int64_t> sizes(sizes_.size(), 1);
    std::vector<int64_t> strides(sizes_.size(), 0);
    for (int64_t i = 0; i < std::ssize(axes); ++i) {
      if (axes[i].isOne()) continue;
      const auto at = std::ranges::find(value_->axes, axes[i]) - value_->axes.begin();
      sizes[at] = mask.size(i);
      strides[at] = mask.stride(i);
    }
    return mask.as_strided(sizes, strides);
  }

  Tensor idsOf(const Table& table, int jagged, int64_t row) const {
    const int items = program_.signature.jaggeds[jagged].items;
    const std::vector<int64_t>& starts = binding_.starts[jagged];
    return items == table.source ? at::arange(starts[row], starts[row + 1], c10::kLong)
                                 : source(items).slice(0, starts[row], starts[row + 1]);
  }

  static Tensor rowsAt(const Tensor& all, const Tensor& ids) {
    require(ids.ge(0).logical_and(ids.lt(all.size(0))).all().item<bool>(), kBadId);
    return all.index_select(0, ids);
  }

  Tensor lookUp(const Table& table, const Tensor& ids) const {
    const Tensor rows = rowsAt(source(table.source), ids);
    const bool isFbgemms = table.fbgemmWidth > 0;
    if (!isQuantized(table.type) && !isFbgemms) return rows.to(c10::kFloat);
    const auto floatsIn = [&](int64_t start, int64_t bytes, Number type) {
      Tensor own = rows.new_empty({rows.size(0), bytes / sizeOf(type)}, dtypeOf(type));
      if (own.numel() > 0) own.view(c10::kByte).copy_(rows.narrow(1, start, bytes));
      return own.to(c10::kFloat);
    };
    const int64_t bits = bitsOf(table.type);
    const int64_t bytes = isFbgemms ? table.fbgemmWidth * bits / 8 : rows.size(1) - bits;
    if (!isQuantized(table.type)) return floatsIn(0, bytes, table.type);
    const Tensor levels = rows.narrow(1, isFbgemms ? 4 : 0, bytes)
                              .unsqueeze(2)
                              .bitwise_right_shift(at::arange(0, 8, bits, c10::kLong))
                              .bitwise_and((1 << bits) - 1)
                              .flatten(1);
    const Tensor ends = isFbgemms ? floatsIn(0, 4, Number::F16)
                                  : floatsIn(bytes, bits, bits == 8 ? Number::F32 : Number::F16);
    return ends.slice(1, 1).addcmul(levels.to(c10::kFloat), ends.slice(1, 0, 1));
  }

  const Program& program_;
  const Binding& binding_;
  SourceValues sources_;
  LookUp lookUp_ = [this](const Table& table, const Tensor& ids) { return lookUp(table, ids); };
  std::vector<Tensor> results_;
  // Of the value at hand.
  const Value* value_ = nullptr;
  std::vector<Tensor> in_;
  std::vector<int64_t> sizes_;
};

}  // namespace

std::vector<Tensor> evaluate(const Program& program, const Binding& binding, SourceValues values) {
  return Evaluator(program, binding, values).run();
}

}  // namespace recfuse::rows
