#include <fmt/format.h>
#include <torch/version.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "tools/cli/command.h"

namespace recfuse::cli {
namespace {

int runChosen(int argc, char** argv) {
  CLI::App app("Makes PyTorch recommendation models serve faster, with the same answers.",
               "recfuse");
  app.set_version_flag("--version", "recfuse " RECFUSE_VERSION " for torch " TORCH_VERSION);
  app.require_subcommand(1);
  const std::array commands{addOptimize(app), addExplain(app), addProfile(app),
                            addVerify(app),   addTables(app),  addDeploy(app)};
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  return (*std::ranges::find_if(commands, &Command::wasChosen))->execute();
}

}  // namespace
}  // namespace recfuse::cli

// NOLINTNEXTLINE(bugprone-exception-escape): only if printing the error fails too
int main(int argc, char** argv) {
  // A file size limit should be an error like a full disk, and not end the process.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return recfuse::cli::runChosen(argc, argv);
  } catch (const std::exception& error) {
    recfuse::cli::showProgress("");
    const bool isOurs = dynamic_cast<const recfuse::Error*>(&error) != nullptr;
    fmt::print(stderr, "recfuse: {}\n", isOurs ? error.what() : recfuse::briefMessage(error));
    return recfuse::cli::kBadInput;
  }
}
