#include "ops/rows/import/rows_plan.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include <bit>

#include "ops/core/tensors.h"
#include "ops/rows/import/op_table.h"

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

// Calls are made on zeros of a sample's size.
constexpr int64_t kLargestSample = int64_t{1} << 24;

enum class SampleKind : uint8_t { None, Int, Tensor };

void writeSample(PlanWriter& writer, const c10::IValue& sample) {
  writer.choice(sample.isInt()      ? SampleKind::Int
                : sample.isTensor() ? SampleKind::Tensor
                                    : SampleKind::None);
  if (sample.isInt()) writer.integer(sample.toInt());
  if (!sample.isTensor()) return;
  const at::Tensor& tensor = sample.toTensor();
  const c10::DimVector strides = compactStrides(tensor);
  writer.dtype(tensor.scalar_type()).integer(tensor.dim());
  for (int64_t i = 0; i < tensor.dim(); ++i) writer.integer(tensor.size(i)).integer(strides[i]);
}

c10::IValue readSample(PlanReader& reader) {
  const SampleKind kind = reader.choice("kind of sample", SampleKind::Tensor);
  if (kind == SampleKind::None) return {};
  if (kind == SampleKind::Int) return reader.integer("sample", -kLargestSample, kLargestSample);
  const auto dtype = reader.dtype("dtype of a sample");
  reader.require(dtype.has_value(), "dtype of a sample");
  std::vector<int64_t> sizes(reader.count("rank"));
  std::vector<int64_t> strides;
  for (int64_t room = kLargestSample; int64_t& size : sizes) {
    size = reader.integer("size", 0, room);
    room /= std::max<int64_t>(size, 1);
    strides.push_back(reader.integer("stride"));
  }
  return at::Tensor(at::detail::empty_strided_meta(sizes, strides, *dtype));
}

std::string textOf(const std::vector<Operand>& operands, size_t sources) {
  const auto one = [&](const Operand& operand) -> std::string {
    const auto entry = static_cast<size_t>(operand.number);
    switch (operand.kind) {
      case Operand::Kind::None: return "None";
      case Operand::Kind::Bool: return operand.number != 0 ? "True" : "False";
      case Operand::Kind::Int: return std::to_string(operand.number);
      case Operand::Kind::Float: return fmt::to_string(std::bit_cast<double>(operand.number));
      case Operand::Kind::Text: return fmt::format("{:?}", operand.text);
      case Operand::Kind::ModelDevice: return "device";
      case Operand::Kind::List: return "[" + textOf(operand.items, sources) + "]";
      default:
        return entry < sources ? fmt::format("s{}", entry) : fmt::format("c{}", entry - sources);
    }
  };
  return fmt::to_string(fmt::join(c10::fmap(operands, one), ", "));
}

}  // namespace

bool isSmallSample(const c10::IValue& value) {
  if (value.isInt()) return value.toInt() >= -kLargestSample && value.toInt() <= kLargestSample;
  return value.isTensor() && value.toTensor().numel() > 0 &&
         value.toTensor().numel() <= kLargestSample;
}

std::string RowsPlan::toText() const {
  std::string text;
  for (size_t next = 0; const OpCall& call : calls) {
    const std::string last = call.results > 1 ? fmt::format("..c{}", next + call.results - 1) : "";
    text +=
        fmt::format("c{}{} = {}({})\n", next, last, call.op, textOf(call.operands, sources.size()));
    next += call.results;
  }
  return text;
}

void RowsPlan::write(PlanWriter& writer) const {
  writer.count(cache)
      .flag(computesOnce)
      .flag(skipsPadding)
      .flag(exact)
      .flag(approximates)
      .count(sources.size());
  for (const Source& source : sources) {
    writer.choice(source.kind).count(source.index);
    if (source.kind == Source::Kind::Integers) writeIntegers(writer, source.integers);
    writeSample(writer, source.sample);
    if (approximates) writer.choice(source.precision).count(source.layer);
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
                .skipsPadding = reader.flag("skipping of padding"),
                .exact = reader.version() >= 2 && reader.flag("exactness"),
                .approximates = reader.version() >= 3 && reader.flag("approximation")};
  plan.sources.resize(reader.count("source count"));
  for (Source& source : plan.sources) {
    source = {reader.choice("source kind", Source::Kind::ScoredWeight),
              reader.index("source", kMaxPlanItems)};
    if (source.kind == Source::Kind::Integers) source.integers = readIntegers(reader);
    if (reader.version() >= 2) source.sample = readSample(reader);
    if (!plan.approximates) continue;
    source.precision = reader.choice("precision", Precision::Int8);
    source.layer = reader.index("layer", kMaxPlanItems);
  }
  size_t values = plan.sources.size();
  plan.calls.resize(reader.count("call count", 1));
  for (OpCall& call : plan.calls) {
    call = {reader.text("op"), reader.text("overload"), readOperands(reader, values),
            reader.index("result count", kMaxPlanItems), reader.text("feature name")};
    reader.require(findOpRow(call.op) != nullptr, "op");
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
