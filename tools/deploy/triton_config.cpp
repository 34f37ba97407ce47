#include "tools/deploy/triton_config.h"

#include <c10/util/hash.h>
#include <fmt/ranges.h>

#include "tools/deploy/triton_pack.h"

namespace recfuse {
namespace {

// With no name, the model has that of its folder.
constexpr const char* kNewConfig = R"(backend: "pytorch"
max_batch_size: 0
instance_group [ { kind: KIND_CPU } ]
)";
constexpr const char* kWarmUpName = "recfuse";

std::string dataTypeOf(const Port& port) {
  static const std::map<c10::ScalarType, const char*> kNames{
      {c10::kBool, "BOOL"},   {c10::kByte, "UINT8"}, {c10::kChar, "INT8"},
      {c10::kShort, "INT16"}, {c10::kInt, "INT32"},  {c10::kLong, "INT64"},
      {c10::kHalf, "FP16"},   {c10::kFloat, "FP32"}, {c10::kDouble, "FP64"}};
  const auto found = kNames.find(port.seen[0].scalar_type());
  if (found == kNames.end()) {
    throw Error(fmt::format("Triton's PyTorch backend has no type for {}, which is {}. Cast it.",
                            port.name, c10::toString(port.seen[0].scalar_type())));
  }
  return std::string("TYPE_") + found->second;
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

// With batching, the batch is left out, and what is left must have a dimension.
std::string entryOf(const Port& port, bool batches) {
  std::vector<int64_t> dims = dimsOf(port);
  if (batches) dims.erase(dims.begin());
  return fmt::format(
      "{{ name: {} data_type: {} dims: [ {} }}", quotedForProto(port.name), dataTypeOf(port),
      dims.empty() ? "1 ] reshape: { shape: [ ] }" : fmt::format("{} ]", fmt::join(dims, ", ")));
}

// The backend reads an output's position from after the first "__". Its name is the user's choice.
size_t positionOf(const TextField& output, size_t otherwise) {
  const std::string name = output.valueOf("name");
  const size_t mark = name.find("__");
  return mark == std::string::npos ? otherwise : std::strtoul(name.c_str() + mark + 2, nullptr, 10);
}

}  // namespace

TritonConfig::TritonConfig(const std::string& text, const TritonSettings& settings)
    : proto_(text.empty() ? kNewConfig : text), isNew_(text.empty()) {
  const auto isPack = [](const TextField& input) { return input.valueOf("name") == kHeadPack; };
  packs_ = settings.packs.value_or(std::ranges::any_of(root().all("input"), isPack));
  if (const auto device = settings.device) {
    if (!device->is_cpu() && !device->is_cuda())
      throw Error(fmt::format("Triton has no device '{}'. Use cpu or cuda", device->str()));
    setInGroup("kind", device->is_cpu() ? "kind: KIND_CPU" : "kind: KIND_GPU");
    setInGroup("gpus", device->is_cuda() && device->has_index()
                           ? fmt::format("gpus: [ {} ]", int{device->index()})
                           : "");
  }
  if (settings.instances) setInGroup("count", fmt::format("count: {}", *settings.instances));
  // torch's optimizer would stall the first requests on each path.
  if (isNew_) setParameter("DISABLE_OPTIMIZED_EXECUTION", "true");
  if (settings.threads) setParameter("INTRA_OP_THREAD_COUNT", std::to_string(*settings.threads));
  if (settings.sharesWeights)
    setParameter("ENABLE_WEIGHT_SHARING", *settings.sharesWeights ? "true" : "false");
  if (settings.maxBatch) {
    proto_.set(root(), "max_batch_size", fmt::format("max_batch_size: {}", *settings.maxBatch));
    if (!batches() || root().all("dynamic_batching").empty())
      proto_.set(root(), "dynamic_batching", batches() ? "dynamic_batching { }" : "");
  }
}

c10::Device TritonConfig::device() const {
  const std::vector<TextField> groups = root().all("instance_group");
  if (groups.size() != 1 || groups[0].valueOf("kind") != "KIND_GPU") return c10::kCPU;
  const std::vector<TextField> gpus = groups[0].all("gpus");
  return gpus.size() == 1 ? c10::Device("cuda:" + gpus[0].value) : c10::kCUDA;
}

bool TritonConfig::batches() const {
  return std::strtol(root().valueOf("max_batch_size").c_str(), nullptr, 0) > 0;
}

void TritonConfig::setInGroup(std::string_view name, const std::string& statement) {
  if (root().all("instance_group").empty()) proto_.append(root(), "instance_group [ { } ]");
  const std::vector<TextField> groups = root().all("instance_group");
  if (groups.size() > 1)
    throw Error(
        fmt::format("it has {} instance groups, so set their {} there", groups.size(), name));
  proto_.set(groups[0], name, statement);
}

void TritonConfig::setParameter(std::string_view key, const std::string& value) {
  const std::string entry =
      fmt::format(R"({{ key: "{}" value: {{ string_value: "{}" }} }})", key, value);
  for (const TextField& parameter : root().all("parameters")) {
    if (parameter.valueOf("key") == key) return proto_.replaceValue(parameter, entry);
  }
  proto_.append(root(), "parameters " + entry);
}

bool TritonConfig::fits(const TextField& entry, const Port& port) const {
  const std::vector<TextField> reshapes = entry.all("reshape");
  const std::vector<TextField> dims =
      reshapes.empty() ? entry.all("dims") : reshapes[0].all("shape");
  const auto hasDims = [&](const at::Tensor& seen) {
    const std::vector<int64_t> sizes =
        seen.dim() > 0 ? seen.sizes().slice(batches() ? 1 : 0).vec() : std::vector<int64_t>{1};
    return std::ranges::equal(dims, sizes, [](const TextField& dim, int64_t size) {
      return dim.value == "-1" || dim.value == std::to_string(size);
    });
  };
  return entry.valueOf("data_type") == dataTypeOf(port) && std::ranges::all_of(port.seen, hasDims);
}

void TritonConfig::replacePorts(std::string_view kind, const std::vector<Port>& ports) {
  const std::vector<TextField> old = root().all(kind);
  const auto textOf = [&](const Port& port) {
    const auto isIt = [&](const TextField& entry) {
      return entry.valueOf("name") == port.name && fits(entry, port);
    };
    const auto kept = std::ranges::find_if(old, isIt);
    return "  " + (kept != old.end() ? proto_.textOf(*kept) : entryOf(port, batches()));
  };
  proto_.set(root(), kind,
             fmt::format("{} [\n{}\n]", kind, fmt::join(c10::fmap(ports, textOf), ",\n")));
}

bool TritonConfig::setPorts(const TritonModel& model) {
  const std::vector<TextField> inputs = root().all("input");
  const auto isListed = [&](const Port& port) {
    return std::ranges::any_of(inputs, [&](const TextField& entry) {
      return entry.valueOf("name") == port.name && fits(entry, port);
    });
  };
  const bool inputsFit =
      inputs.size() == model.inputs.size() && std::ranges::all_of(model.inputs, isListed);
  // The user may have renamed outputs, or left some out.
  const std::vector<TextField> outputs = root().all("output");
  bool outputsFit = !outputs.empty();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const size_t position = positionOf(outputs[i], i);
    outputsFit =
        outputsFit && position < model.outputs.size() && fits(outputs[i], model.outputs[position]);
  }
  if (inputsFit && outputsFit) return false;
  if (!root().all("version_policy").empty() && !inputs.empty())
    throw Error(
        "its inputs or outputs are not those of the new version, and its version_policy may serve "
        "the old ones too. Deploy under another name");
  if (!inputsFit) replacePorts("input", model.inputs);
  if (!outputsFit) replacePorts("output", model.outputs);
  return !inputs.empty();
}

std::map<std::string, std::string> TritonConfig::setWarmUp(const TritonModel& model,
                                                           const Tensors& request) {
  const std::vector<TextField> all = root().all("model_warmup");
  const auto ours = std::ranges::find(all, kWarmUpName,
                                      [](const TextField& each) { return each.valueOf("name"); });
  if (ours == all.end() && !isNew_) return {};
  std::map<std::string, std::string> files;
  std::string entry = fmt::format("{{\n  name: \"{}\" batch_size: 1 count: 3\n", kWarmUpName);
  for (size_t i = 0; i < request.size(); ++i) {
    const at::Tensor data = request[i].contiguous();
    const std::string bytes(static_cast<const char*>(data.const_data_ptr()), data.nbytes());
    std::string source = "zero_data: true";
    if (bytes.find_first_not_of('\0') != std::string::npos) {
      // By its contents, so that a running server never reads another version's.
      const std::string name = c10::sha1(bytes).str().substr(0, 12);
      files[name] = bytes;
      source = fmt::format("input_data_file: \"{}\"", name);
    }
    std::vector<int64_t> dims = data.sizes().slice(batches() ? 1 : 0).vec();
    if (dims.empty()) dims = {1};
    entry += fmt::format("  inputs {{ key: {} value: {{ data_type: {} dims: [ {} ] {} }} }}\n",
                         quotedForProto(model.inputs[i].name), dataTypeOf(model.inputs[i]),
                         fmt::join(dims, ", "), source);
  }
  if (ours != all.end() && !request.empty()) {
    proto_.replaceValue(*ours, entry + "}");
    return files;
  }
  std::vector<std::string> statements;
  for (auto each = all.begin(); each != all.end(); ++each) {
    if (each != ours) statements.push_back("model_warmup " + proto_.textOf(*each));
  }
  if (!request.empty()) statements.push_back("model_warmup " + entry + "}");
  proto_.set(root(), "model_warmup", fmt::format("{}", fmt::join(statements, "\n")));
  return files;
}

}  // namespace recfuse
