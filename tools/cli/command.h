// What the subcommands share. Each has a file of its own.
#pragma once

#include <CLI/App.hpp>

#include "passes/optimize.h"
#include "runtime/model_file.h"
#include "tools/inspect/json.h"

namespace recfuse::cli {

inline constexpr int kMismatch = 1;
inline constexpr int kBadInput = 2;

class Command {
 public:
  explicit Command(CLI::App& app);
  virtual ~Command() = default;

  bool wasChosen() const { return app_.parsed(); }
  // Returns the exit status.
  int execute();

 protected:
  virtual int run() = 0;

  void addInputs(bool required);
  void addDevice();
  void addRewriteOptions();

  ModelFile load(const std::string& path, c10::Device device = c10::kCPU) const;
  std::vector<Request> requestsFor(const torch::jit::Module& module) const;
  c10::Device device() const;
  OptimizeOptions rewriteOptions(const torch::jit::Module& module) const;
  // As JSON if that was asked for, and else through `print`.
  void show(const Json& result, const std::function<void(const Json&)>& print) const;

  CLI::App& app() const { return app_; }

 private:
  CLI::App& app_;
  std::vector<std::string> libraries_;
  std::string inputs_;
  std::string device_ = "cpu";
  OptimizeOptions rewrite_;
  bool json_ = false;
};

std::unique_ptr<Command> addOptimize(CLI::App& app);
std::unique_ptr<Command> addExplain(CLI::App& app);
std::unique_ptr<Command> addProfile(CLI::App& app);
std::unique_ptr<Command> addVerify(CLI::App& app);

// Replaces the last line on a terminal, and is silent elsewhere. Empty text clears it.
void showProgress(std::string_view text);

void printNodeCounts(const Json& report);
// Up to `places` source lines for each remark.
void printRemarks(const Json& report, size_t places);
void printVerdict(const Json& verdict);

}  // namespace recfuse::cli
