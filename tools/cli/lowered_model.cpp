#include "tools/cli/lowered_model.h"

#include <spawn.h>
#include <sys/wait.h>

#include "tools/cli/command.h"

namespace recfuse::cli {

LoweredModel::LoweredModel(const std::string& path, const std::vector<std::string>& opLibraries) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment
  const char* given = std::getenv("RECFUSE_PYTHON");
  // Else a torch.py in the current folder would be imported.
  setenv("PYTHONSAFEPATH", "1", 1);
  // NOLINTEND(concurrency-mt-unsafe)
  std::vector<std::string> words{given != nullptr ? given : RECFUSE_PYTHON,
                                 "-m",
                                 "recfuse._lowering",
                                 path,
                                 model_.path(),
                                 example_.path()};
  words.insert(words.end(), opLibraries.begin(), opLibraries.end());
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  int status = -1;
  if (posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) == 0)
    waitpid(child, &status, 0);
  if (status == 0) return;
  if (WIFEXITED(status) && WEXITSTATUS(status) == kBadInput)
    throw Error(fmt::format("{}: {}", path, model_.text()));
  throw Error(
      fmt::format("{}: is a torch.export archive, and {} failed to lower it. Set RECFUSE_PYTHON to "
                  "a Python that has recfuse.",
                  path, words[0]));
}

std::optional<std::filesystem::path> LoweredModel::example() const {
  return file_size(example_.path()) > 0 ? std::optional(example_.path()) : std::nullopt;
}

}  // namespace recfuse::cli
