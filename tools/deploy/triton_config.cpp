#include <fmt/ranges.h>

#include <map>

#include "tools/deploy/triton.h"

namespace recfuse {
namespace {

std::string quoted(const std::string& text) {
  std::string escaped;
  for (const unsigned char letter : text) {
    const bool isPlain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
    escaped +=
        isPlain ? std::string(1, static_cast<char>(letter)) : fmt::format("\\{:03o}", letter);
  }
  return '"' + escaped + '"';
}

const char* dataTypeOf(const Port& port) {
  static const std::map<c10::ScalarType, const char*> kNames{
      {c10::kBool, "BOOL"},   {c10::kByte, "UINT8"}, {c10::kChar, "INT8"},
      {c10::kShort, "INT16"}, {c10::kInt, "INT32"},  {c10::kLong, "INT64"},
      {c10::kHalf, "FP16"},   {c10::kFloat, "FP32"}, {c10::kDouble, "FP64"}};
  const auto found = kNames.find(port.seen[0].scalar_type());
  if (found == kNames.end()) {
    throw Error(fmt::format("Triton's PyTorch backend has no type for {}, which is {}. Cast it.",
                            port.name, c10::toString(port.seen[0].scalar_type())));
  }
  return found->second;
}

// Triton refuses any other size than a fixed one, so only a width that all samples share is fixed.
std::vector<int64_t> dimsOf(const Port& port) {
  std::vector<int64_t> dims = port.seen[0].sizes().vec();
  if (dims.empty()) return {1};
  for (size_t i = 0; i < dims.size(); ++i) {
    const auto differs = [&](const at::Tensor& each) { return each.sizes()[i] != dims[i]; };
    if (i == 0 || dims[i] == 0 || port.seen.size() < 2 || std::ranges::any_of(port.seen, differs))
      dims[i] = -1;
  }
  return dims;
}

std::string section(std::string_view kind, const std::vector<Port>& ports) {
  const auto describe = [](const Port& port) {
    return fmt::format("  {{ name: {} data_type: TYPE_{} dims: [ {} ] }}", quoted(port.name),
                       dataTypeOf(port), fmt::join(dimsOf(port), ", "));
  };
  return fmt::format("{} [\n{}\n]\n", kind, fmt::join(c10::fmap(ports, describe), ",\n"));
}

}  // namespace

std::string tritonConfig(const TritonModel& model, c10::Device device) {
  // With no name, the model has that of its folder. Triton's batching would join jagged inputs
  // wrongly.
  return fmt::format(
      "backend: \"pytorch\"\nmax_batch_size: 0\n{}{}instance_group [ {{ kind: {} }} ]\n",
      section("input", model.inputs), section("output", model.outputs),
      device.is_cpu() ? "KIND_CPU" : "KIND_GPU");
}

}  // namespace recfuse
