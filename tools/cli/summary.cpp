#include "tools/cli/summary.h"

#include <ATen/Parallel.h>
#include <fmt/ranges.h>
#include <sys/wait.h>

#include <set>

#include "runtime/requests.h"
#include "tools/cli/command.h"

namespace recfuse::cli {
namespace {

using torch::jit::Module;

std::vector<Request> oneOfEachBatch(const Module& module, const std::vector<Request>& samples,
                                    c10::Device device) {
  constexpr size_t kMostBatches = 8;
  const Predictor predictor(module, {Engine::Interpreter, device, /*rewrite=*/false});
  std::map<std::optional<int64_t>, Request> byBatch;
  for (const Request& sample : samples) {
    try {
      byBatch.try_emplace(batchOf(predictor(fitRequest(sample, predictor.module(), device))),
                          sample);
    } catch (const std::exception&) {
      continue;  // it raises in the original too
    }
  }
  // Spread evenly, from the smallest batch to the largest.
  std::vector<Request> chosen;
  const size_t steps = std::min(byBatch.size(), kMostBatches) - 1;
  for (size_t i = 0; !byBatch.empty() && i <= steps; ++i) {
    const size_t rank = steps == 0 ? 0 : i * (byBatch.size() - 1) / steps;
    chosen.push_back(std::next(byBatch.begin(), static_cast<ptrdiff_t>(rank))->second);
  }
  return chosen;
}

Json measureHere(const Module& original, const Module& rewritten,
                 const std::vector<Request>& samples, const ProfileOptions& options) {
  try {
    at::set_num_threads(1);
    const std::vector<Request> requests = oneOfEachBatch(rewritten, samples, options.device);
    if (requests.empty()) return {{"skipped", "every request raises"}};
    return profile({{"the original", original}, {"the rewrite", rewritten}}, requests, options);
  } catch (const std::exception& error) {
    return {{"skipped", briefMessage(error)}};
  }
}

void printSlowestOps(const Json& ops) {
  constexpr size_t kShownOps = 4;
  double all = 0;
  for (const Json& op : ops) all += op["time_us"].get<double>();
  std::vector<std::string> shares;
  for (const Json& op : ops) {
    const double percent = 100 * op["time_us"].get<double>() / all;
    if (shares.size() < kShownOps && percent >= 1)
      shares.push_back(fmt::format("{} {:.0f}%", op["kind"].get<std::string>(), percent));
  }
  if (!shares.empty()) fmt::print("most of the time now: {}\n", fmt::join(shares, ", "));
}

void printGainOverFloat32(const Json& profile) {
  std::vector<std::string> gains;
  for (const Json& gain : profile.value("speedups", Json::array())) {
    const Json& batch = profile["models"][0]["requests"][gains.size()]["batch"];
    gains.push_back(fmt::format("{:.2f}x{}", gain.get<double>(),
                                batch.is_null() ? "" : " at batch " + batch.dump()));
  }
  if (!gains.empty()) fmt::print("gain over float32: {}\n", fmt::join(gains, ", "));
}

}  // namespace

Json measureGain(const Module& original, const Module& rewritten,
                 const std::vector<Request>& samples, const ProfileOptions& options) {
  // CUDA does not survive a fork.
  if (!options.device.is_cpu()) return measureHere(original, rewritten, samples, options);
  // In a child, since torch's own optimizers can take minutes on a large model, or crash.
  constexpr unsigned kGraceSeconds = 30;
  const MemoryFile answer;
  const pid_t child = fork();
  if (child == 0) {
    alarm(kGraceSeconds + static_cast<unsigned>(options.seconds));
    std::ofstream(answer.path()) << dump(measureHere(original, rewritten, samples, options));
    _exit(0);
  }
  int status = -1;
  if (child > 0) waitpid(child, &status, 0);
  if (status == 0) return Json::parse(answer.text());
  return {{"skipped", WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM
                          ? "it takes too long here. Run recfuse profile"
                          : "the measurement failed. Run recfuse profile"}};
}

void printSummary(const Json& result) {
  static const std::set<std::string> kBookkeeping{
      "recfuse::current_weights", "recfuse::forget_weights", "recfuse::request_matches"};
  std::vector<std::string> fused;
  for (const auto& op : result["fast_path"].items()) {
    if (op.key().starts_with("recfuse::") && !kBookkeeping.contains(op.key()))
      fused.push_back(fmt::format("{} {}", op.value().get<int64_t>(), op.key()));
  }
  fused.empty() ? fmt::print("\nnothing was fused\n")
                : fmt::print("\nfused into: {}\n", fmt::join(fused, ", "));
  if (result.contains("kernel") && result["kernel"].get<std::string>().empty())
    fmt::print(
        "this processor has no fast kernel for that precision, and so multiplies in float32\n");
  if (!result.contains("profile")) return;
  const Json& profile = result["profile"];
  if (profile.contains("skipped")) {
    fmt::print("not timed: {}\n", profile["skipped"].get<std::string>());
    return;
  }
  printSpeedups(profile);
  if (result.contains("over_float32")) printGainOverFloat32(result["over_float32"]);
  printSlowestOps(profile["models"][1]["ops"]);
  if (std::ranges::max(profile["speedups"].get<std::vector<double>>()) < kLeastGain)
    fmt::print("nothing was gained: the model is as fast without this rewrite\n");
}

}  // namespace recfuse::cli
