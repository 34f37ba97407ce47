#include "tools/deploy/triton_folder.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <charconv>
#include <fstream>
#include <random>

#include "runtime/fast_path.h"
#include "tools/deploy/triton_pack.h"

namespace recfuse {
namespace {

namespace fs = std::filesystem;

std::string textIfThere(const fs::path& path) {
  if (!fs::exists(path)) return "";
  std::ifstream file(path, std::ios::binary);
  if (!file || !fs::is_regular_file(path)) throw Error("it cannot be read");
  return {std::istreambuf_iterator<char>(file), {}};
}

void makeFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw Error(fmt::format("{}: cannot be made: {}.", folder.string(), error.message()));
}

}  // namespace

int64_t nextVersionIn(const fs::path& folder) {
  int64_t highest = 0;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    int32_t version = 0;
    const char* end = std::to_address(name.end());
    if (std::from_chars(name.data(), end, version).ptr == end)
      highest = std::max<int64_t>(highest, version);
  }
  return highest + 1;
}

Deployed writeTritonFolder(const fs::path& folder, int64_t version, const ModelFile& model,
                           const std::vector<Request>& samples, const TritonSettings& settings) {
  const fs::path configFile = folder / "config.pbtxt";
  const auto inConfig = [&](const auto& step) {
    try {
      return step();
    } catch (const Error& cause) {
      throw Error(fmt::format("{}: {}. Nothing was changed.", configFile.string(), cause.what()));
    }
  };
  const std::string before = inConfig([&] { return textIfThere(configFile); });
  TritonConfig config = inConfig([&] { return TritonConfig(before, settings); });
  const TritonModel fitted = fitForTriton(model.module, samples, config.device(), config.packs());
  if (config.batches()) requireBatchable(fitted, model.module);
  Deployed deployed{fitted.adaptations};
  if (inConfig([&] { return config.setPorts(fitted); }))
    deployed.notes.emplace_back(
        "config.pbtxt now has the inputs and outputs of this version, which differ from the last");
  const Tensors warming = warmUpKindOf(model.module) != WarmUpKind::None
                              ? warmUpRequest(fitted, config.batches())
                              : Tensors();
  if (warming.empty())
    deployed.notes.emplace_back(
        "Triton will not warm this model up: it has state, or refuses blank inputs");
  std::map<fs::path, std::string> files;
  for (const auto& [name, bytes] : config.setWarmUp(fitted, warming))
    files[folder / "warmup" / name] = bytes;
  if (config.packs()) {
    for (const auto& [name, text] : PackLayout(fitted.packed).clientFiles())
      files[folder / name] = text;
  }

  // Triton passes over a folder whose name is no number.
  const fs::path target = folder / std::to_string(version);
  const fs::path draft = folder / fmt::format(".recfuse-{:08x}.part", std::random_device()());
  makeFolder(draft);
  const auto removeDraft = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
  });
  saveModel({fitted.module, model.extraFiles}, draft / "model.pt",
            [](const fs::path& written) { loadModel(written); });
  for (const auto& [path, bytes] : files) {
    makeFolder(path.parent_path());
    saveText(bytes, path);
  }
  if (config.text() != before) saveText(config.text(), configFile);
  fs::exists(target) ? fs::rename(draft / "model.pt", target / "model.pt")
                     : fs::rename(draft, target);
  return deployed;
}

}  // namespace recfuse
