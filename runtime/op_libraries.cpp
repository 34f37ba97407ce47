#include "runtime/op_libraries.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <set>

#include "runtime/model_file.h"

namespace recfuse {
namespace {

namespace fs = std::filesystem;

fs::path torchLibraryFolder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&torch::jit::getAllOperators), &info);
  return fs::weakly_canonical(info.dli_fname).parent_path();
}

}  // namespace

void loadOpLibrary(const fs::path& path) {
  if (fs::is_directory(path)) {
    std::set<fs::path> libraries;
    for (const fs::path& file : fs::directory_iterator(path)) {
      if (file.filename().string().starts_with("fbgemm_gpu_") && file.extension() == ".so")
        libraries.insert(file);
    }
    if (libraries.empty())
      throw Error(
          fmt::format("{}: is a folder with no FBGEMM libraries. Name a .so file.", path.string()));
    for (const fs::path& library : libraries) loadOpLibrary(library);
    return;
  }
  // dlopen would search the system's folders for a bare name, and not the current one.
  const fs::path name = fs::exists(path) ? fs::absolute(path) : path;
  if (dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr) {
    throw Error(fmt::format(
        "{}: cannot load this library: {}. Check the path, and that it was built for this torch.",
        path.string(), dlerror()));  // NOLINT(concurrency-mt-unsafe)
  }
}

void loadInstalledFbgemm() {
  const fs::path package = torchLibraryFolder().parent_path().parent_path() / "fbgemm_gpu";
  const auto probe = c10::Symbol::fromQualString("fbgemm::permute_2D_sparse_data");
  if (!torch::jit::getAllOperatorsFor(probe).empty() || !fs::is_directory(package)) return;
  // FBGEMM's libraries name this one, but have no path to it.
  loadOpLibrary(torchLibraryFolder() / "libtorch.so");
  loadOpLibrary(package);
}

bool isAvailable(c10::Device device) {
  if (device.is_cpu()) return true;
  if (!device.is_cuda())
    throw Error(fmt::format("device '{}' is not supported. Use cpu or cuda.", device.str()));
  loadOpLibrary(torchLibraryFolder() / "libtorch.so");
  const auto& hooks = at::detail::getCUDAHooks();
  return hooks.hasCUDA() && device.index() < hooks.deviceCount();
}

void requireDevice(c10::Device device) {
  if (!isAvailable(device)) {
    throw Error(fmt::format(
        "device '{}' is not available: this torch or this machine has no such GPU. Use cpu.",
        device.str()));
  }
}

}  // namespace recfuse
