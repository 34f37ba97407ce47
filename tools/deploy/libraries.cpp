#include "tools/deploy/libraries.h"

#include <caffe2/serialize/inline_container.h>
#include <dlfcn.h>
#include <fmt/ranges.h>

#include <climits>
#include <fstream>
#include <set>

namespace recfuse {
namespace {

namespace fs = std::filesystem;

// All of it counts, since a server compiles the general path too.
std::string codeOf(const fs::path& model) {
  caffe2::serialize::PyTorchStreamReader archive(model.string());
  std::string code;
  for (const std::string& name : archive.getAllRecords()) {
    if (!name.starts_with("code/") || !name.ends_with(".py")) continue;
    const auto [data, size] = archive.getRecord(name);
    code.append(static_cast<const char*>(data.get()), size);
  }
  return code;
}

// The names of its ops and classes from one namespace.
std::set<std::string> namesIn(const std::string& code, std::string_view space) {
  std::set<std::string> names;
  for (const char* kind : {"ops", "classes"}) {
    const std::string prefix = fmt::format("{}.{}.", kind, space);
    for (size_t at = code.find(prefix); at != std::string::npos; at = code.find(prefix, at)) {
      at += prefix.size();
      names.insert(code.substr(at, code.find_first_of("(),]. \n", at) - at));
    }
  }
  return names;
}

fs::path loadedPathOf(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  std::array<char, PATH_MAX> folder{};
  if (handle == nullptr || dlinfo(handle, RTLD_DI_ORIGIN, folder.data()) != 0)
    throw Error(fmt::format("the model needs {}. Pass its path with --load.", library));
  return fs::canonical(folder.data()) / fs::path(library).filename();
}

// One library may define an op that another implements, so this leaves out only those for
// training, which are large, and only if the others know every name.
std::vector<fs::path> fbgemmLibraries(std::set<std::string> names) {
  std::set<fs::path> all;
  for (const fs::path& file :
       fs::directory_iterator(loadedPathOf("fbgemm_gpu_py.so").parent_path())) {
    if (file.filename().string().starts_with("fbgemm_gpu_") && file.extension() == ".so")
      all.insert(file);
  }
  std::vector<fs::path> serving;
  for (const fs::path& library : all) {
    const std::string name = library.filename();
    if (name.find("training") != std::string::npos || name.find("optimizers") != std::string::npos)
      continue;
    serving.push_back(library);
    std::string bytes(names.empty() ? 0 : fs::file_size(library), '\0');
    std::ifstream(library, std::ios::binary).read(bytes.data(), std::ssize(bytes));
    std::erase_if(names, [&](const auto& each) { return bytes.find(each) != std::string::npos; });
  }
  return names.empty() ? serving : std::vector(all.begin(), all.end());
}

std::string listOf(const std::vector<std::string>& items, const char* separators) {
  std::vector<std::string> distinct;
  for (const std::string& item : items) {
    if (item.find_first_of(separators) != std::string::npos)
      throw Error(fmt::format("{}: the loader would split this name in two. Rename it.", item));
    if (std::ranges::count(distinct, item) == 0) distinct.push_back(item);
  }
  return fmt::format("{}", fmt::join(distinct, ":"));
}

}  // namespace

Json environmentFor(const fs::path& model, const std::vector<std::string>& opLibraries) {
  const std::string code = codeOf(model);
  std::vector<fs::path> libraries;
  if (!namesIn(code, "recfuse").empty()) libraries.push_back(loadedPathOf("librecfuse.so"));
  if (const auto names = namesIn(code, "fbgemm"); !names.empty())
    std::ranges::copy(fbgemmLibraries(names), std::back_inserter(libraries));
  for (const std::string& given : opLibraries) {
    if (fs::is_directory(given)) continue;  // FBGEMM's
    libraries.push_back(loadedPathOf(fs::exists(given) ? fs::absolute(given).string() : given));
  }
  // LD_PRELOAD cannot hold a space, so it gets the names alone.
  std::vector<std::string> folders;
  std::vector<std::string> names;
  for (const fs::path& library : libraries) {
    folders.push_back(library.parent_path());
    names.push_back(library.filename());
  }
  folders.push_back(loadedPathOf("libtorch_cpu.so").parent_path());
  return {{"LD_LIBRARY_PATH", listOf(folders, ":;")}, {"LD_PRELOAD", listOf(names, ": ")}};
}

}  // namespace recfuse
