#include "ops/rows/rows_plan.h"

#include <ATen/ops/tensor.h>

#include "ops/core/tensors.h"
#include "ops/lowering/op_table.h"

namespace recfuse::rows {
namespace {

void writeIntegers(PlanWriter& writer, const at::Tensor& tensor) {
  const at::Tensor wide = tensor.to(c10::kLong).contiguous();
  writer.dtype(tensor.scalar_type()).integer(tensor.dim());
  for (const int64_t size : tensor.sizes()) writer.integer(size);
  writer.integer(wide.numel());
  for (const int64_t value : c10::IntArrayRef(wide.const_data_ptr<int64_t>(), wide.numel()))
    writer.integer(value);
}

at::Tensor readIntegers(PlanReader& reader) {
  const c10::ScalarType dtype = reader.dtype("dtype of integers").value_or(c10::kBool);
  reader.require(isIndexType(dtype), "dtype of integers");
  std::vector<int64_t> sizes(reader.count("rank"));
  for (int64_t& size : sizes) size = reader.integer("size", 1);
  std::vector<int64_t> values(reader.count("integer count"));
  for (int64_t& value : values) value = reader.integer("integer", INT64_MIN, INT64_MAX);
  return at::tensor(values).view(sizes).to(dtype);
}

}  // namespace

void RowsPlan::write(PlanWriter& writer) const {
  writer.count(cache).flag(computesOnce).flag(skipsPadding).count(sources.size());
  for (const Source& source : sources) {
    writer.choice(source.kind).count(source.index);
    if (source.kind == Source::Kind::Integers) writeIntegers(writer, source.integers);
  }
  writer.count(calls.size());
  for (const OpCall& call : calls) {
    writeOperands(writer.text(call.op).text(call.overload), call.operands);
    writer.count(call.results).text(call.feature);
  }
  writer.count(outputs.size());
  for (const size_t output : outputs) writer.count(output);
}

RowsPlan RowsPlan::read(PlanReader& reader) {
  RowsPlan plan{.cache = reader.index("cache", kMaxPlanItems),
                .computesOnce = reader.flag("sharing of repeats"),
                .skipsPadding = reader.flag("skipping of padding")};
  plan.sources.resize(reader.count("source count"));
  for (Source& source : plan.sources) {
    source = {reader.choice("source kind", Source::Kind::Integers),
              reader.index("source", kMaxPlanItems)};
    if (source.kind == Source::Kind::Integers) source.integers = readIntegers(reader);
  }
  size_t values = plan.sources.size();
  plan.calls.resize(reader.count("call count", 1));
  for (OpCall& call : plan.calls) {
    call = {reader.text("op"), reader.text("overload"), readOperands(reader, values),
            reader.index("result count", kMaxPlanItems), reader.text("feature name")};
    reader.require(findLowering(call.op) != nullptr, "op");
    values += call.results;
  }
  plan.outputs.resize(reader.count("output count", 1));
  for (size_t& output : plan.outputs) {
    output = reader.index("output", values);
    reader.require(output >= plan.sources.size(), "output");
  }
  return plan;
}

}  // namespace recfuse::rows
