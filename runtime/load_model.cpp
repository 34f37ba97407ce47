#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <algorithm>
#include <fstream>
#include <regex>
#include <sstream>

#include "passes/ir/graph.h"
#include "runtime/model_file.h"
#include "runtime/op_libraries.h"

namespace recfuse {
namespace {

namespace fs = std::filesystem;
using Archive = caffe2::serialize::PyTorchStreamReader;

[[noreturn]] void refuse(const fs::path& path, std::string_view reason) {
  throw Error(fmt::format("{}: {}", path.string(), reason));
}

// Null for an archive of torch.export up to torch 2.7, whose records are in no folder.
std::unique_ptr<Archive> openArchive(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) refuse(path, "no such file. Check the path.");
  if (fs::is_directory(path, error)) refuse(path, "is a folder. Name the model file.");
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse(path, "cannot be read. Check its permissions.");
  std::string magic(2, '\0');
  file.read(magic.data(), std::ssize(magic));
  if (magic != "PK") refuse(path, "is not a TorchScript file. Save the model with torch.jit.save.");
  try {
    return std::make_unique<Archive>(path.string());
  } catch (const c10::Error& failure) {
    if (failure.msg().find("not in a subdirectory: serialized_") != std::string::npos)
      return nullptr;
    if (failure.msg().find("maximum supported version") != std::string::npos) {
      refuse(path, "was saved by a newer torch than " TORCH_VERSION
                   ". Build recfuse against that torch.");
    }
    refuse(path, "is truncated or damaged. Copy or export it again.");
  }
}

bool isExported(const std::unique_ptr<Archive>& archive) {
  return archive == nullptr || archive->hasRecord("archive_format");
}

bool recordHolds(Archive& archive, const std::string& name, std::string_view text) {
  const auto [data, size] = archive.getRecord(name);
  return std::string_view(static_cast<const char*>(data.get()), size).find(text) !=
         std::string_view::npos;
}

std::string explainFailure(const std::exception& failure) {
  const std::string text = failure.what();
  static const std::regex kMissing(
      R"((?:Unknown builtin op: |Unknown type name '__torch__\.torch\.classes\.)(\w+)(::|\.)(\w+))");
  std::smatch found;
  if (!std::regex_search(text, found, kMissing))
    return fmt::format("cannot be loaded: {}. Export it again with this torch.",
                       briefMessage(failure));
  const std::string space = found[1];
  const std::string needs = fmt::format("needs {}{}{}", space, found[2].str(), found[3].str());
  if (space == "recfuse")
    return needs + ", and so was written by a newer recfuse. Upgrade recfuse.";
  if (space == "aten" || space == "prim")
    return needs + ", and so was saved by a newer torch than " TORCH_VERSION
                   ". Build recfuse against that torch.";
  const char* cure =
      space == "fbgemm" ? "Install fbgemm-gpu beside torch, or pass its folder with --load."
      : space == "fb"
          ? "Pass its library with --load; librecfuse_fb.so has the range and offset ops."
          : "Pass its library with --load.";
  return fmt::format("{}, which no loaded library defines. {}", needs, cure);
}

// Making a node's operation parses its plan.
void checkPlans(const jit::Module& module) {
  for (const jit::Method& method : module.get_methods()) {
    for (const Node* node : allNodes(method.graph()->block())) {
      if (nameOf(node).starts_with("recfuse::")) node->getOperation();
    }
  }
}

}  // namespace

std::string briefMessage(const std::exception& error) {
  const auto* torchError = dynamic_cast<const c10::Error*>(&error);
  std::string text = torchError != nullptr ? torchError->msg() : error.what();
  text.erase(text.find_last_not_of(" .\n") + 1);
  text.erase(0, text.find_first_not_of('\n'));
  // The interpreter puts the cause after its traceback.
  const size_t traceEnd = text.rfind("<--- HERE");
  const size_t cause = text.find("traceback of TorchScript") != std::string::npos ||
                               text.starts_with("The following operation failed")
                           ? text.find("Error: ", traceEnd == std::string::npos ? 0 : traceEnd)
                           : std::string::npos;
  if (cause != std::string::npos) text.erase(0, text.rfind('\n', cause) + 1);
  constexpr size_t kLongest = 400;
  return text.substr(0, std::min(text.find('\n'), kLongest));
}

bool isExportedProgram(const fs::path& path) { return isExported(openArchive(path)); }

jit::Module movedTo(const jit::Module& module, c10::Device device) {
  if (device.is_cpu()) return module;
  requireDevice(device);
  std::stringstream bytes;
  module.save(bytes);
  return jit::load(bytes, device);
}

ModelFile loadModel(const fs::path& path, c10::Device device) {
  requireDevice(device);
  const auto archive = openArchive(path);
  if (isExported(archive)) {
    refuse(
        path,
        "is a torch.export archive, which only Python reads. Rewrite it with the recfuse command "
        "or package, and load the result.");
  }
  if (!archive->hasRecord("constants.pkl")) {
    refuse(path,
           "is a torch.save file, such as a state_dict, and has no TorchScript code. Save "
           "torch.jit.script(model) instead.");
  }
  ModelFile model;
  try {
    bool usesFbgemm = false;
    for (const std::string& name : archive->getAllRecords()) {
      if (name.starts_with("extra/")) model.extraFiles[name.substr(name.find('/') + 1)];
      if (name.starts_with("code/") && name.ends_with(".py"))
        usesFbgemm = usesFbgemm || recordHolds(*archive, name, "fbgemm");
    }
    if (usesFbgemm) loadInstalledFbgemm();
    // The device of a storage, as a pickled string with its length.
    const std::string_view cudaTag("\x06\0\0\0cuda:", 9);
    model.savedOnCuda = recordHolds(*archive, "data.pkl", cudaTag) ||
                        recordHolds(*archive, "constants.pkl", cudaTag);
    model.module = jit::load(path.string(), device, model.extraFiles);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& failure) {
    refuse(path, explainFailure(failure));
  }
  try {
    checkPlans(model.module);
  } catch (const c10::Error& failure) {
    refuse(path, failure.msg());
  }
  if (!model.module.find_method("forward"))
    refuse(path, "has no forward method. Export a module that has one.");
  return model;
}

}  // namespace recfuse
