#include "ops/regroup/column_plan.h"

#include <algorithm>
#include <unordered_map>

namespace recfuse {

size_t ColumnPlan::inputCount() const {
  size_t count = 0;
  for (const ColumnSource& source : sources) count += source.parts;
  return count;
}

size_t ColumnPlan::repeatCount() const {
  return static_cast<size_t>(std::ranges::count_if(
      sources, [](const ColumnSource& source) { return source.broadcast != Broadcast::None; }));
}

void ColumnPlan::write(PlanWriter& writer) const {
  writer.dtype(cast).flag(fbgemmRules).count(sources.size());
  for (const ColumnSource& source : sources) {
    writer.integer(source.width).flag(source.exactWidth).count(source.parts);
    writer.choice(source.broadcast).dtype(source.cast);
  }
  writer.count(outputs.size());
  for (const ColumnOutput& output : outputs) {
    writer.count(output.size());
    for (const ColumnRun& run : output) {
      writer.count(run.source).integer(run.column).integer(run.width);
    }
  }
}

ColumnPlan ColumnPlan::read(PlanReader& reader) {
  ColumnPlan plan;
  plan.cast = reader.dtype("output dtype");
  plan.fbgemmRules = reader.flag("rules");
  plan.sources.resize(reader.count("source count", 1));
  for (ColumnSource& source : plan.sources) {
    source.width = reader.integer("source width");
    source.exactWidth = reader.flag("width rule");
    source.parts = static_cast<size_t>(reader.integer("source parts", 1, kMaxPlanItems));
    source.broadcast = reader.choice("broadcast", Broadcast::Expand);
    source.cast = reader.dtype("source dtype");
    reader.require(source.parts == 1 || source.broadcast == Broadcast::None, "broadcast of parts");
  }
  plan.outputs.resize(reader.count("output count", 1));
  for (ColumnOutput& output : plan.outputs) {
    output.resize(reader.count("run count"));
    for (ColumnRun& run : output) {
      run.source = reader.index("run source", plan.sources.size());
      const int64_t sourceWidth = plan.sources[run.source].width;
      run.column = reader.integer("run column", 0, sourceWidth);
      run.width = reader.integer("run width", 1, sourceWidth - run.column);
    }
    reader.require(widthOf(output) <= kMaxPlanValue, "output width");
  }
  return plan;
}

int64_t widthOf(const ColumnOutput& output) {
  int64_t width = 0;
  for (const ColumnRun& run : output) width += run.width;
  return width;
}

void appendRun(ColumnOutput& output, ColumnRun run) {
  if (run.width == 0) return;
  if (!output.empty() && output.back().source == run.source &&
      output.back().column + output.back().width == run.column) {
    output.back().width += run.width;
  } else {
    output.push_back(run);
  }
}

ColumnSlicer::ColumnSlicer(ColumnOutput output) : runs_(std::move(output)) {
  int64_t end = 0;
  for (const ColumnRun& run : runs_) ends_.push_back(end += run.width);
}

void ColumnSlicer::appendWindow(ColumnOutput& to, int64_t column, int64_t width) const {
  auto i = static_cast<size_t>(std::ranges::upper_bound(ends_, column) - ends_.begin());
  for (const int64_t end = column + width; column < end; ++i) {
    const ColumnRun& run = runs_.at(i);
    const int64_t taken = std::min(end, ends_[i]) - column;
    appendRun(to, {run.source, run.column + run.width - (ends_[i] - column), taken});
    column += taken;
  }
}

ColumnPlan splitParts(const ColumnPlan& plan, const std::vector<int64_t>& inputWidths) {
  ColumnPlan split{.cast = plan.cast, .fbgemmRules = plan.fbgemmRules};
  std::vector<ColumnSlicer> slicers;
  for (const ColumnSource& source : plan.sources) {
    ColumnOutput parts;
    for (size_t i = 0; i < source.parts; ++i) {
      const int64_t width = inputWidths.at(split.sources.size());
      appendRun(parts, {split.sources.size(), 0, width});
      split.sources.push_back({width, true, 1, source.broadcast, source.cast});
    }
    slicers.emplace_back(std::move(parts));
  }
  for (const ColumnOutput& output : plan.outputs) {
    ColumnOutput& to = split.outputs.emplace_back();
    for (const ColumnRun& run : output) slicers[run.source].appendWindow(to, run.column, run.width);
  }
  return split;
}

ColumnPlan reorderSources(const ColumnPlan& plan, const std::vector<size_t>& order) {
  ColumnPlan reordered = plan;
  std::vector<size_t> places(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    reordered.sources[i] = plan.sources[order[i]];
    places[order[i]] = i;
  }
  for (ColumnOutput& output : reordered.outputs) {
    for (ColumnRun& run : output) run.source = places[run.source];
  }
  return reordered;
}

ColumnPlan planForKeys(const std::vector<std::vector<std::string>>& keys,
                       const std::vector<std::vector<int64_t>>& widths,
                       const std::vector<std::vector<std::string>>& groups) {
  TORCH_CHECK(!keys.empty() && keys.size() == widths.size(), "recfuse::regroup: got keys for ",
              keys.size(), " inputs and widths for ", widths.size());
  ColumnPlan plan;
  std::unordered_map<std::string_view, ColumnRun> runs;
  for (size_t source = 0; source < keys.size(); ++source) {
    TORCH_CHECK(keys[source].size() == widths[source].size(), "recfuse::regroup: input ", source,
                " has ", keys[source].size(), " keys and ", widths[source].size(), " widths");
    int64_t column = 0;
    for (size_t i = 0; i < keys[source].size(); ++i) {
      const int64_t width = widths[source][i];
      TORCH_CHECK(width >= 0 && width <= kMaxPlanValue - column, "recfuse::regroup: key '",
                  keys[source][i], "' has a width of ", width);
      runs.emplace(keys[source][i], ColumnRun{source, column, width});
      column += width;
    }
    plan.sources.push_back({.width = column});
  }
  for (const std::vector<std::string>& group : groups) {
    ColumnOutput& output = plan.outputs.emplace_back();
    for (const std::string& key : group) {
      const auto found = runs.find(key);
      TORCH_CHECK(found != runs.end(), "recfuse::regroup: no input has the key '", key, "'");
      appendRun(output, found->second);
    }
    TORCH_CHECK(widthOf(output) <= kMaxPlanValue, "recfuse::regroup: a group is too wide");
  }
  return plan;
}

}  // namespace recfuse
