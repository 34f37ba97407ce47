#include <fmt/format.h>

#include "tools/inspect/profile.h"
#include "tools/inspect/remark_groups.h"

namespace recfuse {
namespace {

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>recfuse profile</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #8883; vertical-align: top; overflow-wrap: anywhere; }
.bars { width: 68%; }
.row { display: flex; align-items: center; gap: .5rem; font-size: 13px; white-space: nowrap; }
.bar { display: inline-block; height: .8rem; min-width: 1px; border-radius: 2px; flex: none; }
.model0 { background: #d9822b; } .model1 { background: #2b7bd9; }
.note { opacity: .7; font-size: 13px; }
</style></head><body>
)";

constexpr size_t kShownOps = 20;
constexpr size_t kShownPlaces = 3;

std::string escape(const Json& text) {
  std::string escaped;
  for (const char letter : text.get<std::string>()) {
    escaped += std::string_view("<>&\"'").find(letter) == std::string_view::npos
                   ? std::string(1, letter)
                   : fmt::format("&#{};", int{letter});
  }
  return escaped;
}

std::string bar(size_t model, double value, double largest, const std::string& note) {
  // The rest of the width is for the label.
  constexpr double kWidestPercent = 58;
  return fmt::format(
      R"(<div class="row"><span class="bar model{}" style="width:{:.2f}%"></span>{:.1f} µs <span class="note">{}</span></div>)",
      model, largest > 0 ? kWidestPercent * value / largest : 0, value, note);
}

std::string summary(const Json& profile) {
  std::string html =
      fmt::format("<h1>recfuse profile{}</h1><p class=\"note\">Device {}, {} thread(s).</p>",
                  profile.contains("speedup")
                      ? fmt::format(": {:.2f}× the speed", profile["speedup"].get<double>())
                      : "",
                  escape(profile["device"]), profile["threads"].get<int>());
  if (profile.contains("warning"))
    html += fmt::format("<p><b>Warning:</b> {}.</p>", escape(profile["warning"]));
  html +=
      "<table><tr><th>model<th>runs as<th>p50 µs<th>p99 µs<th>nodes in graph<th>nodes "
      "run<th>allocations";
  size_t index = 0;
  for (const Json& model : profile["models"]) {
    html += fmt::format(
        R"(<tr><td><span class="bar model{}" style="width:.8rem"></span> {}<td>{}<td>{:.1f}<td>{:.1f}<td>{}<td>{:g}<td>{:g})",
        index++, escape(model["name"]), escape(wayOf(model)), model["p50_us"].get<double>(),
        model["p99_us"].get<double>(), model["nodes_in_graph"].get<int64_t>(),
        model["nodes_run"].get<double>(), model["allocations"].get<double>());
  }
  return html + "</table>";
}

std::string latencies(const Json& models) {
  std::multimap<int64_t, size_t> byBatch;
  double largest = 0;
  for (size_t i = 0; i < models[0]["requests"].size(); ++i) {
    const Json& batch = models[0]["requests"][i]["batch"];
    byBatch.emplace(batch.is_null() ? -1 : batch.get<int64_t>(), i);
    for (const Json& model : models)
      largest = std::max(largest, model["requests"][i]["p50_us"].get<double>());
  }
  std::string html = "<h2>Median latency by batch size</h2><table>";
  for (const auto& [batch, i] : byBatch) {
    html += fmt::format(R"(<tr><td>{} <span class="note">request {}</span><td class="bars">)",
                        batch < 0 ? "" : fmt::format("batch {}", batch), i);
    for (size_t m = 0; m < models.size(); ++m) {
      const Json& request = models[m]["requests"][i];
      html += bar(m, request["p50_us"], largest,
                  fmt::format("p99 {:.1f} µs, {}", request["p99_us"].get<double>(),
                              escape(wayOf(request))));
    }
  }
  return html + "</table>";
}

std::string opTimes(const Json& models) {
  std::multimap<double, Json, std::greater<>> byTime;
  for (const Json& model : models) {
    for (const Json& op : model["ops"]) byTime.emplace(op["time_us"], op["kind"]);
  }
  std::string html =
      "<h2>Time by op kind</h2><p class=\"note\">Means for a request. Timing each node adds to its "
      "time.</p><table>";
  std::vector<Json> shown;
  for (const auto& [time, kind] : byTime) {
    const bool isOurs = kind.get<std::string>().starts_with("recfuse::");
    if (std::ranges::count(shown, kind) > 0 || (shown.size() >= kShownOps && !isOurs)) continue;
    shown.push_back(kind);
    html += fmt::format(R"(<tr><td><code>{}</code><td class="bars">)", escape(kind));
    for (size_t m = 0; m < models.size(); ++m) {
      for (const Json& op : models[m]["ops"]) {
        if (op["kind"] == kind)
          html += bar(m, op["time_us"], byTime.begin()->first,
                      fmt::format("{:g} run, {}", op["runs"].get<double>(), escape(op["mode"])));
      }
    }
  }
  return html + "</table>";
}

std::string stepTimes(const Json& models) {
  const Json& programs = models.back()["programs"];
  double largest = 0;
  for (const Json& program : programs) {
    for (const Json& step : program["steps"])
      largest = std::max(largest, step["time_us"].get<double>());
  }
  std::string html;
  for (size_t number = 0; const Json& program : programs) {
    html += fmt::format(
        R"(<h2>Steps of row program {}</h2><p class="note">For request {}, on all threads.</p><table>)",
        number++, program["request"].get<size_t>());
    for (const Json& step : program["steps"]) {
      html +=
          fmt::format(R"(<tr><td><code>{}</code><td style="width:40%">{})", escape(step["step"]),
                      bar(models.size() - 1, step["time_us"], largest, ""));
    }
    html += "</table>";
  }
  return html;
}

std::string fusions(const Json& remarks) {
  if (remarks.empty()) return "";
  std::string html = "<h2>Fusions and near matches</h2><table><tr><th>pass<th>what<th>where";
  for (const Json& group : groupRemarks(remarks)) {
    html += fmt::format(
        "<tr><td style=\"white-space:nowrap\">{}<td>{}{}{}<td>", escape(group["pass"]),
        group["applied"].get<bool>() ? "" : "<b>left alone:</b> ", escape(group["message"]),
        group["count"] == 1 ? "" : fmt::format(" (×{})", group["count"].get<int64_t>()));
    for (size_t i = 0; i < std::min(group["places"].size(), kShownPlaces); ++i) {
      html +=
          fmt::format(R"(<div class="note">{}</div><code>{}</code>)",
                      escape(group["places"][i]["location"]), escape(group["places"][i]["source"]));
    }
  }
  return html + "</table>";
}

}  // namespace

std::string renderHtml(const Json& profile) {
  return fmt::format("{}{}\n{}\n{}\n{}\n{}\n</body></html>\n", kHead, summary(profile),
                     latencies(profile["models"]), opTimes(profile["models"]),
                     stepTimes(profile["models"]), fusions(profile["remarks"]));
}

}  // namespace recfuse
