#include "ops/rows/binding.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "ops/lowering/op_table.h"

namespace recfuse::rows {
namespace {

// The first to give a size sets it. A size of 1 has programs of its own.
bool agreeOn(int64_t& size, int64_t value, int64_t most = INT32_MAX) {
  if (size == 0 && value > 1 && value <= most) size = value;
  return size == value && value > 0;
}

template <class T>
bool readStarts(const T* bounds, int64_t rows, Jagged::Bounds kind, int64_t items,
                std::vector<int64_t>& starts) {
  starts.assign(rows + 1, 0);
  if (kind != Jagged::Bounds::Lengths && bounds[0] != 0) return false;
  for (int64_t row = 0; row < rows; ++row) {
    const bool endsWithItems = kind == Jagged::Bounds::Starts && row + 1 == rows;
    const int64_t given =
        endsWithItems ? items : bounds[kind == Jagged::Bounds::Lengths ? row : row + 1];
    if (given < 0 || given > items) return false;
    starts[row + 1] = kind == Jagged::Bounds::Lengths ? starts[row] + given : given;
    if (starts[row + 1] < starts[row]) return false;
  }
  return starts[rows] == items;
}

}  // namespace

bool fits(const ExpectedTensor& expected, const at::Tensor& tensor) {
  if (!isPlain(tensor, c10::kCPU) || tensor.scalar_type() != expected.dtype) return false;
  const c10::IntArrayRef sizes = tensor.sizes();
  if (sizes.size() != expected.sizes.size()) return false;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (expected.sizes[i] >= 0 && sizes[i] != expected.sizes[i]) return false;
  }
  return expected.isTable ? tensor.stride(1) == 1 || sizes[1] == 1
                          : layoutOf(tensor) == expected.layout;
}

bool Binding::bindTensor(const ExpectedTensor& expected, const c10::IValue& value) {
  const at::Tensor* tensor = value.isTensor() ? &value.toTensor() : packedRowsOf(value).rows;
  if (tensor == nullptr || !fits(expected, *tensor)) return false;
  const int64_t first = expected.sizes.empty() ? 0 : expected.sizes[0];
  if (first < ExpectedTensor::kAny &&
      !agreeOn(batch, tensor->sizes()[0] - (first == ExpectedTensor::kBatchAndOne ? 1 : 0)))
    return false;
  if (expected.isRead && expected.layout != 0 && !expected.isTable)
    tensor = &copies_.emplace_back(tensor->contiguous());
  sources[expected.source] = {bytesOf(*tensor), tensor};
  return true;
}

bool Binding::bind(const Program& program, const SourceValues& values) {
  batch = 0;
  axes.assign(program.axes.begin(), program.axes.end());
  sources.resize(values.size());
  for (const ExpectedNumber& expected : program.numbers) {
    if (!values[expected.source].isInt()) return false;
    const int64_t number = sources[expected.source].number = values[expected.source].toInt();
    if (!expected.size) continue;
    if (expected.size->isFixed() ? number != expected.size->fixed
        : expected.size->batch   ? !agreeOn(batch, number)
                                 : !agreeOn(axes[expected.size->axis], number, kMaxRowElements))
      return false;
  }
  return std::ranges::all_of(program.tensors, [&](const ExpectedTensor& expected) {
    return (!expected.isRead &&
            values.source(expected.source).kind == Source::Kind::PackedWeight) ||
           bindTensor(expected, values[expected.source]);
  });
}

TableRows Binding::rowsOf(Table table) const {
  const at::Tensor& tensor = *sources[table.source].tensor;
  return {sources[table.source].data, tensor.sizes()[0],
          tensor.strides()[0] * tensor.element_size(), table.type};
}

// The original looks up the ids past the padded size too.
bool Binding::idsAreInTable(const Step& step, const Jagged& jagged) const {
  if (jagged.items == step.table.source) return true;
  const at::Tensor& ids = *sources[jagged.items].tensor;
  const auto rows = static_cast<uint64_t>(rowsOf(step.table).count);
  return withTyped(integersOf(ids), [&](const auto* first) {
    return std::all_of(first, first + ids.numel(),
                       [&](int64_t id) { return static_cast<uint64_t>(id) < rows; });
  });
}

bool Binding::readJaggeds(const Program& program) {
  if (program.jaggeds.empty()) return true;
  for (const Jagged& jagged : program.jaggeds) {
    const int64_t items = sources[jagged.items].tensor->size(0);
    const auto read = [&](const auto* bounds) {
      return readStarts(bounds, jagged.batch ? batch : 1, jagged.kind, items,
                        starts.emplace_back());
    };
    // Below 2^31 items, no cast of their offsets changes them.
    if (items * (jagged.batch ? 1 : std::max<int64_t>(batch, 1)) > INT32_MAX ||
        !withTyped(integersOf(*sources[jagged.bounds].tensor), read))
      return false;
  }
  bool regular = true;
  for (const Stage* stage : {&program.once, &program.batch}) {
    stage->forEachStep([&](const Step& step) {
      if (step.action == Action::Pad)
        regular = regular && idsAreInTable(step, program.jaggeds[step.jagged]);
      if (step.itemWeights >= 0)
        regular =
            regular && sources[step.itemWeights].tensor->numel() == starts[step.jagged].back();
    });
  }
  return regular;
}

void Binding::makeOutputs(const Program& program, Outputs& slots) {
  for (const Output& output : program.outputs) {
    c10::SmallVector<int64_t, 5> sizes;
    for (const Extent& size : output.sizes) sizes.push_back(sizeOf(size));
    const at::Tensor& result = slots.make(outputs.size(), sizes, output.dtype, c10::kCPU);
    if (!output.order.empty()) {
      c10::SmallVector<int64_t, 5> strides(sizes.size());
      int64_t stride = 1;
      for (const int64_t i : output.order) strides[i] = std::exchange(stride, stride * sizes[i]);
      result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    }
    if (!output.direct) {
      staged_.emplace_back(
          result,
          at::empty({result.numel()}, output.storage == Storage::F32 ? c10::kFloat : c10::kLong));
    }
    outputs.push_back(bytesOf(output.direct ? result : staged_.back().second));
  }
}

void Binding::finishOutputs(const Program& program) const {
  auto next = staged_.begin();
  for (const Output& output : program.outputs) {
    if (output.direct) continue;
    int64_t stride = 1;
    int64_t steps = 1;
    for (const Extent& size : output.sizes) {
      stride *= size.fixed;
      steps *= sizeOf({.axis = size.axis});
    }
    const int64_t width = stride;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    for (const Extent& size : output.sizes) {
      stride /= size.fixed;
      const int64_t inner = size.fixed / size.outer;
      sizes.insert(sizes.end(),
                   {size.outer, size.batch ? batch : 1, sizeOf({.axis = size.axis}), inner});
      strides.insert(strides.end(), {stride * inner, steps * width, width, stride});
    }
    next->first.view(sizes).copy_(next->second.as_strided(sizes, strides));
    ++next;
  }
}

}  // namespace recfuse::rows
