#include <fmt/format.h>

#include "tools/cli/command.h"
#include "tools/inspect/profile.h"
#include "tools/inspect/remark_groups.h"

namespace recfuse::cli {
namespace {

std::string describeChanges(const Json& changes) {
  std::string text = fmt::format(
      "on {} rows, the largest change is {:.2g} and the mean {:.2g}, with a tolerance of {:.2g}",
      changes["rows"].get<int64_t>(), changes["largest"].get<double>(),
      changes["mean"].get<double>(), changes["tolerance"].get<double>());
  if (!changes["items_kept"].is_null())
    text += fmt::format("; {:.2f}% of the items stayed", 100 * changes["items_kept"].get<double>());
  return changes["enough_rows"] == true ? text : text + ". These are too few rows to judge by";
}

}  // namespace

void printNodeCounts(const Json& report) {
  constexpr size_t kCommonestKinds = 10;
  const bool guarded = !report["guard"].empty();
  const auto printRow = [&](std::string_view kind, const auto& before, const auto& after,
                            const auto& fastPath) {
    fmt::print("{:<58}{:>8}{:>8}{}\n", kind, before, after,
               guarded ? fmt::format("{:>11}", fastPath) : "");
  };
  const auto count = [&](const char* when, const std::string& kind) {
    return report[when].value(kind, int64_t{0});
  };
  std::vector<std::string> kinds;
  for (const char* when : {"before", "after"}) {
    for (const auto& entry : report[when].items()) {
      if (std::ranges::count(kinds, entry.key()) == 0) kinds.push_back(entry.key());
    }
  }
  std::ranges::stable_sort(kinds, std::greater(),
                           [&](const std::string& kind) { return count("before", kind); });

  printRow("nodes", "before", "after", "fast path");
  std::array<int64_t, 2> others{};
  for (size_t i = 0; i < kinds.size(); ++i) {
    const std::string& kind = kinds[i];
    if (i < kCommonestKinds || count("fast_path", kind) > 0 ||
        !(kind.starts_with("aten::") || kind.starts_with("prim::"))) {
      printRow("  " + kind, count("before", kind), count("after", kind), count("fast_path", kind));
    } else {
      others = {others[0] + count("before", kind), others[1] + count("after", kind)};
    }
  }
  if (others[0] + others[1] > 0) printRow("  others", others[0], others[1], 0);
  printRow("  total", total(report["before"]), total(report["after"]), total(report["fast_path"]));
}

void printRemarks(const Json& report, size_t places) {
  for (const Json& group : groupRemarks(report["remarks"])) {
    fmt::print("{} {}: {}{}\n", group["applied"].get<bool>() ? "+" : "-",
               group["pass"].get<std::string>(), group["message"].get<std::string>(),
               group["count"] == 1 ? "" : fmt::format(" (x{})", group["count"].get<int64_t>()));
    const Json& all = group["places"];
    for (size_t i = 0; i < std::min(all.size(), places); ++i) {
      fmt::print("    {}\n      {}\n", all[i]["location"].get<std::string>(),
                 all[i]["source"].get<std::string>());
    }
    if (places > 0 && all.size() > places)
      fmt::print("    and {} more places (see --json)\n", all.size() - places);
  }
}

void printLayers(const Json& report) {
  if (!report.contains("layers") || report["layers"].empty()) return;
  fmt::print("\n{:<44}{:>14}  precision\n", "layer", "size");
  for (const Json& layer : report["layers"]) {
    const auto reason = layer["reason"].get<std::string>();
    fmt::print("  {:<42}{:>14}  {}{}\n", layer["name"].get<std::string>(),
               layer["inputs"].dump() + " x " + layer["outputs"].dump(),
               layer["precision"].get<std::string>(), reason.empty() ? "" : ": " + reason);
  }
  fmt::print("{}\n", report["changes"]["rows"] == 0
                         ? "ACCURACY NOT CHECKED: there are no samples that run"
                         : describeChanges(report["changes"]));
}

void printSpeedups(const Json& profile) {
  constexpr size_t kShownRequests = 8;
  const Json& before = profile["models"][0];
  const Json& after = profile["models"][1];
  fmt::print("speed-up: {:.2f}x{}, in the geometric mean\n", profile["speedup"].get<double>(),
             before["form"] == "rewritten" ? "" : " over the fastest stock way");
  for (size_t i = 0; i < std::min(profile["speedups"].size(), kShownRequests); ++i) {
    const Json& request = before["requests"][i];
    const auto speedup = profile["speedups"][i].get<double>();
    fmt::print("  {:<12}{:>7.2f}x  {:.1f} us, from {:.1f} ({}){}\n",
               request["batch"].is_null() ? fmt::format("request {}", i)
                                          : "batch " + request["batch"].dump(),
               speedup, after["requests"][i]["p50_us"].get<double>(),
               request["p50_us"].get<double>(), wayOf(request),
               speedup < 1 / kLeastGain ? ": slower" : "");
  }
  if (after["predictor"].is_string() && after["predictor"] != "interpreter: as asked")
    fmt::print("Predictor's engine: {}\n", after["predictor"].get<std::string>());
}

void printVerdict(const Json& verdict) {
  constexpr size_t kShownDifferences = 10;
  if (verdict.contains("skipped")) {
    fmt::print("NOT VERIFIED: {}\n", verdict["skipped"].get<std::string>());
    return;
  }
  const auto requests = verdict["requests"].get<int64_t>();
  const Json& differences = verdict["differences"];
  if (!differences.empty()) {
    fmt::print("MISMATCH: {} differences in {} requests\n", differences.size(), requests);
    for (size_t i = 0; i < std::min(differences.size(), kShownDifferences); ++i)
      fmt::print("  {}\n", differences[i].get<std::string>());
    return;
  }
  if (verdict.contains("changes")) {
    fmt::print("verified on {} requests: {}\n", requests, describeChanges(verdict["changes"]));
    return;
  }
  const auto rounding = verdict["largest_rounding"].get<double>();
  const auto raised = verdict["raised_in_both"].get<int64_t>();
  fmt::print("verified on {} requests: {}{}\n", requests,
             rounding == 0 ? "identical answers"
                           : fmt::format("the same answers, to within {:.2g}", rounding),
             raised == 0 ? "" : fmt::format("; {} of them raise in both", raised));
}

}  // namespace recfuse::cli
