#include "tools/inspect/profile.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include "tools/cli/command.h"

namespace recfuse::cli {
namespace {

void printRow(std::string_view label, const Json& models,
              const std::function<std::string(const Json&)>& cell) {
  std::string line = fmt::format("{:<40.39}", label);
  for (const Json& model : models) line += fmt::format("{:>38.36}", cell(model));
  fmt::print("{}\n", line.erase(line.find_last_not_of(' ') + 1));
}

void printOps(const Json& models) {
  constexpr size_t kSlowestOps = 8;
  std::vector<Json> kinds;
  for (const Json& model : models) {
    size_t rank = 0;
    for (const Json& op : model["ops"]) {
      const bool shown =
          rank++ < kSlowestOps || op["kind"].get<std::string>().starts_with("recfuse::");
      if (shown && std::ranges::count(kinds, op["kind"]) == 0) kinds.push_back(op["kind"]);
    }
  }
  fmt::print("\n");
  printRow("time by op kind", models,
           [](const Json&) { return fmt::format("{:>9}{:>8}  {:<11}", "us", "nodes", "runs as"); });
  for (const Json& kind : kinds) {
    printRow("  " + kind.get<std::string>(), models, [&](const Json& model) {
      const auto op =
          std::ranges::find(model["ops"], kind, [](const Json& each) { return each["kind"]; });
      if (op == model["ops"].end()) return std::string();
      return fmt::format("{:>9.1f}{:>8.0f}  {:<11}", (*op)["time_us"].get<double>(),
                         (*op)["runs"].get<double>(), (*op)["mode"].get<std::string>());
    });
  }
}

// In their order, without those that take too little to matter.
void printSteps(const Json& programs) {
  constexpr double kLeastShare = 0.01;
  double all = 0;
  for (const Json& program : programs) {
    for (const Json& step : program["steps"]) all += step["time_us"].get<double>();
  }
  for (size_t number = 0; const Json& program : programs) {
    fmt::print("\nsteps of row program {} for request {}, us\n", number++,
               program["request"].get<size_t>());
    const auto printStep = [&](double time, std::string_view text) {
      fmt::print("{:>10.1f} {:>3.0f}%  {:.100}\n", time, 100 * time / all, text);
    };
    double others = 0;
    size_t hidden = 0;
    for (const Json& step : program["steps"]) {
      const double time = step["time_us"];
      const bool isShown = time >= kLeastShare * all;
      if (isShown) printStep(time, step["step"].get<std::string>());
      others += isShown ? 0 : time;
      hidden += isShown ? 0 : 1;
    }
    if (hidden > 0) printStep(others, fmt::format("{} other steps (see --json or --html)", hidden));
  }
}

void printProfile(const Json& profile) {
  const Json& models = profile["models"];
  const auto latency = [](const Json& times) {
    return fmt::format("{:.1f} / {:.1f}", times["p50_us"].get<double>(),
                       times["p99_us"].get<double>());
  };
  printRow("", models, [&](const Json& model) {
    const char* role = models.size() == 1 ? "" : &model == &models[0] ? "before: " : "after: ";
    return role + std::filesystem::path(model["name"].get<std::string>()).filename().string();
  });
  printRow("runs as", models, wayOf);
  for (const auto& [label, key] : {std::pair{"nodes in the graph", "nodes_in_graph"},
                                   {"nodes run per request", "nodes_run"},
                                   {"allocations per request", "allocations"}}) {
    printRow(label, models,
             [key](const Json& model) { return fmt::format("{:g}", model[key].get<double>()); });
  }
  printRow("p50 / p99 latency, us", models, latency);
  constexpr size_t kShownRequests = 8;
  for (size_t i = 0; i < std::min(models[0]["requests"].size(), kShownRequests); ++i) {
    const Json& batch = models[0]["requests"][i]["batch"];
    printRow(fmt::format("  request {}{}", i, batch.is_null() ? "" : ", batch " + batch.dump()),
             models, [&](const Json& model) { return latency(model["requests"][i]); });
    const auto otherWay = [&](const Json& model) {
      return wayOf(model["requests"][i]) == wayOf(model) ? "" : wayOf(model["requests"][i]);
    };
    if (!otherWay(models.front()).empty() || !otherWay(models.back()).empty())
      printRow("    fastest as", models, otherWay);
  }
  printOps(models);
  printSteps(models.back()["programs"]);
  fmt::print("\n");
  if (profile.contains("warning"))
    fmt::print("warning: {}.\n", profile["warning"].get<std::string>());
  for (const auto& [reason, count] : models.back()["fallbacks"].items())
    fmt::print("left to torch by a row program, {} times: {}\n", count.get<int64_t>(), reason);
  if (profile.contains("speedup")) printSpeedups(profile);
  if (profile.contains("verify")) printVerdict(profile["verify"]);
}

class ProfileCommand final : public Command {
 public:
  explicit ProfileCommand(CLI::App& app) : Command(app) {
    app.add_option("models", paths_, "Before and after; one model is compared with its own rewrite")
        ->required()
        ->expected(1, 2);
    app.add_option("--html", html_, "Also write a page of charts")->type_name("FILE");
    app.add_option("--engine", engine_, "static, interpreter, or auto for the faster one")
        ->capture_default_str();
    app.add_option("--seconds", seconds_, "How long to time")
        ->capture_default_str()
        ->check(CLI::Range(0.0, 86400.0));
    app.add_option("--threads", threads_, "Threads within one request")
        ->capture_default_str()
        ->check(CLI::Range(1, 1024));
    addInputs();
    addDevice();
  }

 private:
  int run() override {
    if (!html_.empty()) refuseToReplaceInputs(html_, paths_);
    at::set_num_threads(threads_);
    std::vector<NamedModule> models;
    std::vector<Request> requests;
    for (const std::string& path : paths_)
      requests = someRequestsFor(models.emplace_back(NamedModule{path, load(path).module}).module);
    const Json result =
        profile(models, requests, {device(), parseEngine(engine_), seconds_, showProgress});
    if (!html_.empty()) saveText(renderHtml(result), html_);
    show(result, printProfile);
    return result.contains("verify") && result["verify"]["ok"] == false ? kMismatch : 0;
  }

  std::vector<std::string> paths_;
  std::string html_;
  std::string engine_ = "auto";
  double seconds_ = ProfileOptions().seconds;
  int threads_ = 1;
};

}  // namespace

std::unique_ptr<Command> addProfile(CLI::App& app) {
  return std::make_unique<ProfileCommand>(
      *app.add_subcommand("profile", "Time a model before and after, side by side"));
}

}  // namespace recfuse::cli
