#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <torch/csrc/jit/serialization/export.h>
#include <unistd.h>

#include <random>

#include "runtime/model_file.h"

namespace recfuse {
namespace {

namespace fs = std::filesystem;

// A file that takes the place of another only when it is complete.
class PendingFile {
 public:
  explicit PendingFile(const fs::path& path) : shown_(path) {
    std::error_code error;
    // Through a link, so that the link stays one.
    target_ = fs::weakly_canonical(fs::absolute(path), error);
    if (error) fail(error.value());
    const fs::file_status old = fs::status(target_, error);
    if (fs::exists(old) && !fs::is_regular_file(old))
      throw Error(fmt::format("{}: is not a regular file. Name another output.", path.string()));
    draft_ = target_.parent_path() / fmt::format(".recfuse-{:08x}.part", std::random_device()());
    descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0) fail(errno);
    if (fs::exists(old)) fs::permissions(draft_, old.permissions(), error);
  }
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile() {
    close(descriptor_);
    unlink(draft_.c_str());
  }

  // Keeps a failure for later, since torch's writer ends the process on one.
  void append(std::string_view bytes) {
    while (!bytes.empty() && error_ == 0) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) error_ = errno;
      if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
    }
  }

  void finish(const std::function<void(const fs::path&)>& check) {
    if (error_ != 0) fail(error_);
    if (fsync(descriptor_) != 0) fail(errno);
    if (check) check(draft_);
    if (rename(draft_.c_str(), target_.c_str()) != 0) fail(errno);
  }

 private:
  [[noreturn]] void fail(int code) const {
    throw Error(fmt::format(
        "{}: cannot be written: {}. Nothing was changed; check the folder and its free space.",
        shown_.string(), std::generic_category().message(code)));
  }

  fs::path shown_;
  fs::path target_;
  fs::path draft_;
  int descriptor_ = -1;
  int error_ = 0;
};

}  // namespace

void saveModel(const ModelFile& model, const fs::path& path,
               const std::function<void(const fs::path&)>& check) {
  PendingFile file(path);
  const auto writer = [&](const void* data, size_t size) {
    file.append({static_cast<const char*>(data), size});
    return size;
  };
  torch::jit::ExportModule(model.module, writer, model.extraFiles);
  file.finish(check);
}

void saveText(std::string_view text, const fs::path& path) {
  PendingFile file(path);
  file.append(text);
  file.finish({});
}

}  // namespace recfuse
