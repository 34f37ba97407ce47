#include "runtime/saved_values.h"

#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/storage_context.h>
#include <torch/csrc/jit/serialization/unpickler.h>

#include <fstream>

#include "passes/report.h"
#include "runtime/model_file.h"
#include "runtime/plain_pickle.h"

namespace recfuse {
namespace {

namespace fs = std::filesystem;
using Archive = caffe2::serialize::PyTorchStreamReader;

constexpr const char* kSave = "torch.save([(args...), ...], path)";

// Judges by the first bytes.
void refuseOtherFormats(std::string_view head) {
  constexpr size_t kZipNameAt = 30;
  constexpr size_t kSafetensorsHeaderAt = 8;
  const auto refuse = [](std::string_view format, std::string_view reading) {
    throw Error(fmt::format("is {}, and not a file of requests. Read it with {}, and write {}.",
                            format, reading, kSave));
  };
  if (head.empty()) throw Error(fmt::format("is empty. Write it with {}.", kSave));
  if (head.starts_with("PK")) {
    const size_t nameSize = head.size() > kZipNameAt ? static_cast<uint8_t>(head[26]) : 0;
    if (nameSize > 0 && head.substr(kZipNameAt, nameSize).ends_with(".npy"))
      refuse("a numpy .npz file", "numpy.load and torch.from_numpy");
    return;
  }
  if (head.starts_with("\x93NUMPY")) refuse("a numpy .npy file", "numpy.load and torch.from_numpy");
  if (head.size() > kSafetensorsHeaderAt && head[kSafetensorsHeaderAt] == '{' &&
      head[kSafetensorsHeaderAt - 1] == '\0' && head[kSafetensorsHeaderAt + 1] != '\0')
    refuse("a safetensors file", "safetensors.torch.load_file");
  if (head.starts_with('\x80')) {
    head.find("\x8a\x0a\x6c\xfc\x9c\x46") != std::string_view::npos
        ? refuse("in the old format of torch.save", "torch.load")
        : refuse("a bare pickle", "pickle.load");
  }
  // Past any byte order mark.
  const size_t first =
      head.find_first_not_of(std::string_view(" \t\r\n\xef\xbb\xbf\xff\xfe\0", 10));
  if (first != std::string_view::npos && (head[first] == '{' || head[first] == '['))
    refuse("JSON", "json.load and torch.tensor");
  throw Error(fmt::format("is not a file of requests. Write it with {}.", kSave));
}

c10::IValue unpickle(Archive& archive) {
  if (archive.hasRecord("constants.pkl") || archive.hasRecord("archive_format"))
    throw Error("is a model, and not a file of requests. Check the order of the arguments.");
  const auto [data, size] = archive.getRecord("data.pkl");
  const std::string pickle = plainPickle({static_cast<const char*>(data.get()), size});
  size_t position = 0;
  torch::jit::Unpickler unpickler(
      [&](char* buffer, size_t wanted) {
        const size_t count = pickle.copy(buffer, wanted, position);
        position += count;
        return count;
      },
      nullptr, nullptr,
      [&](const std::string& name) { return std::get<0>(archive.getRecord("data/" + name)); },
      c10::Device(c10::kCPU), /*use_storage_device=*/false,
      torch::jit::Unpickler::defaultTypeParser,
      // So that views of one storage stay so.
      std::make_shared<torch::jit::DeserializationStorageContext>());
  return unpickler.parse_ivalue();
}

}  // namespace

c10::IValue loadSavedValue(const fs::path& path) {
  std::error_code error;
  std::ifstream file;
  if (fs::is_regular_file(path, error)) file.open(path, std::ios::binary);
  if (!file.is_open()) throw Error("no such file, or it cannot be read. Check the path.");
  std::array<char, 320> head{};
  file.read(head.data(), head.size());
  refuseOtherFormats({head.data(), static_cast<size_t>(file.gcount())});
  std::optional<Archive> archive;
  try {
    archive.emplace(path.string());
  } catch (const c10::Error&) {
    throw Error(fmt::format("is not a file of requests, or is damaged. Write it with {}.", kSave));
  }
  try {
    return unpickle(*archive);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& failure) {
    throw Error(fmt::format(
        "cannot be read: {:.200}. Save plain tensors, lists, dicts, tuples, numbers and strings.",
        briefMessage(failure)));
  }
}

}  // namespace recfuse
