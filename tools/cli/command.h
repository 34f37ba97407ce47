// What the subcommands share. Each has a file of its own.
#pragma once

#include <CLI/App.hpp>

#include "passes/optimize.h"
#include "runtime/model_file.h"
#include "tools/cli/lowered_model.h"
#include "tools/inspect/json.h"

namespace recfuse::cli {

inline constexpr int kMismatch = 1;
inline constexpr int kBadInput = 2;
// A smaller speed-up is within the noise of a short measurement.
inline constexpr double kLeastGain = 1.05;

class Command {
 public:
  explicit Command(CLI::App& app);
  virtual ~Command() = default;

  bool wasChosen() const { return app_.parsed(); }
  // Returns the exit status.
  int execute();

 protected:
  virtual int run() = 0;

  void addInputs();
  void addDevice();
  void addRewriteOptions();

  // Raises Error if `output` is the file of requests, a library, or one of `others`.
  void refuseToReplaceInputs(const std::filesystem::path& output,
                             std::vector<std::string> others) const;
  // The path itself, or for a torch.export archive, its lowering.
  std::filesystem::path torchScriptFile(const std::string& path);
  ModelFile load(const std::string& path, c10::Device device = c10::kCPU);
  // Those of --inputs, or else the example in an exported model.
  std::vector<Request> requestsFor(const torch::jit::Module& module) const;
  // Raises Error if there are none.
  std::vector<Request> someRequestsFor(const torch::jit::Module& module) const;
  c10::Device device() const;
  OptimizeOptions rewriteOptions(const torch::jit::Module& module) const;
  // As JSON if that was asked for, and else through `print`.
  void show(const Json& result, const std::function<void(const Json&)>& print) const;

  CLI::App& app() const { return app_; }
  const std::vector<std::string>& libraries() const { return libraries_; }

 private:
  CLI::App& app_;
  std::vector<std::string> libraries_;
  std::string inputs_;
  std::string device_ = "cpu";
  std::string precision_ = "float32";
  std::map<std::string, LoweredModel> lowered_;
  OptimizeOptions rewrite_;
  bool json_ = false;
};

std::unique_ptr<Command> addOptimize(CLI::App& app);
std::unique_ptr<Command> addExplain(CLI::App& app);
std::unique_ptr<Command> addProfile(CLI::App& app);
std::unique_ptr<Command> addVerify(CLI::App& app);
std::unique_ptr<Command> addTables(CLI::App& app);
std::unique_ptr<Command> addDeploy(CLI::App& app);

// Replaces the last line on a terminal, and is silent elsewhere. Empty text clears it.
void showProgress(std::string_view text);

void printNodeCounts(const Json& report);
// Up to `places` source lines for each remark.
void printRemarks(const Json& report, size_t places);
// If a precision was asked for.
void printLayers(const Json& report);
void printSpeedups(const Json& profile);
void printVerdict(const Json& verdict);

}  // namespace recfuse::cli
