// Reading and writing TorchScript files, with errors that name the file, the cause and the cure.
// Part of librecfuse_rewrite.so. All of these raise recfuse::Error.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <functional>

#include "passes/report.h"

namespace recfuse {

struct ModelFile {
  torch::jit::Module module;
  torch::jit::ExtraFilesMap extraFiles;
  bool savedOnCuda = false;
};

// Loads onto `device`, wherever the model was saved, and checks the plans of a rewritten one. If
// the model needs FBGEMM, loads the fbgemm_gpu package that is installed beside torch.
RECFUSE_API ModelFile loadModel(const std::filesystem::path& path, c10::Device device = c10::kCPU);

// Whether the file is of torch.export, which loadModel refuses.
RECFUSE_API bool isExportedProgram(const std::filesystem::path& path);

// Whether this torch and this machine have the device.
RECFUSE_API bool isAvailable(c10::Device device);

// A module on the CPU, or its copy on another device. Module::to() moves only parameters and
// buffers.
RECFUSE_API torch::jit::Module movedTo(const torch::jit::Module& module, c10::Device device);

// Writes beside `path`, calls `check` on that file, and only then renames it. Whatever fails, and
// whenever the process ends, `path` is either as it was or complete.
RECFUSE_API void saveModel(const ModelFile& model, const std::filesystem::path& path,
                           const std::function<void(const std::filesystem::path&)>& check = {});

// The same for any file.
RECFUSE_API void saveText(std::string_view text, const std::filesystem::path& path);

// Loads a shared library of ops, or each library in an fbgemm_gpu folder.
RECFUSE_API void loadOpLibrary(const std::filesystem::path& path);

// The gist of an error from torch, without its stack traces.
RECFUSE_API std::string briefMessage(const std::exception& error);

}  // namespace recfuse
