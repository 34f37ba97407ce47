// The algebra of regroupings: a column plan whose sources and results still have names, so that two
// can be merged or composed. Whether that is allowed in a given graph is not asked here.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "ops/regroup/column_plan.h"

namespace recfuse {

template <class Name>
struct OpenSource {
  Name tensor{};
  ColumnSource spec;
  Name repeat{};  // for a broadcast
};

template <class Name>
struct OpenPlan {
  using Source = OpenSource<Name>;

  std::vector<Source> sources;
  std::vector<ColumnOutput> outputs;
  // A name for each output.
  std::vector<Name> results;
  std::optional<c10::ScalarType> cast;
  bool fbgemmRules = false;

  bool makes(Name tensor) const { return std::ranges::count(results, tensor) > 0; }
  bool reads(Name tensor) const { return indices_.contains(tensor); }

  // The index of the source, which is added unless it is there already. Empty if the two disagree
  // about its width.
  std::optional<size_t> addSource(const Source& source) {
    const auto [first, last] = indices_.equal_range(source.tensor);
    for (auto at = first; at != last; ++at) {
      ColumnSource& known = sources[at->second].spec;
      const ColumnSource& spec = source.spec;
      if (known.cast != spec.cast || known.broadcast != spec.broadcast ||
          sources[at->second].repeat != source.repeat)
        continue;
      if ((known.exactWidth && known.width < spec.width) ||
          (spec.exactWidth && spec.width < known.width))
        return std::nullopt;
      known.width = std::max(known.width, spec.width);
      known.exactWidth |= spec.exactWidth;
      return at->second;
    }
    indices_.emplace(source.tensor, sources.size());
    sources.push_back(source);
    return sources.size() - 1;
  }

  // The outputs of both, from the sources of both.
  std::optional<OpenPlan> mergedWith(const OpenPlan& other) const {
    OpenPlan merged = *this;
    std::vector<ColumnOutput> added = other.outputs;
    if (!merged.addSourcesOf(other.sources, added)) return std::nullopt;
    merged.outputs.insert(merged.outputs.end(), added.begin(), added.end());
    merged.results.insert(merged.results.end(), other.results.begin(), other.results.end());
    return merged;
  }

  // The same outputs, read from the sources of `inner` instead of its results. A source keeps one
  // cast, so a second one must find a first for which `isExact(source)` holds.
  template <class IsExact>
  std::optional<OpenPlan> composedWith(const OpenPlan& inner, const IsExact& isExact) const {
    OpenPlan composed;
    composed.results = results;
    std::vector<ColumnSlicer> slicers;
    for (const Source& source : sources) {
      const auto columns = inner.makes(source.tensor) ? composed.addInner(inner, source, isExact)
                                                      : composed.addWhole(source);
      if (!columns) return std::nullopt;
      slicers.emplace_back(*columns);
    }
    for (const ColumnOutput& output : outputs) {
      ColumnOutput& to = composed.outputs.emplace_back();
      for (const ColumnRun& run : output)
        slicers[run.source].appendWindow(to, run.column, run.width);
    }
    return composed;
  }

  // Removes an output, and appends its pieces.
  void splitOutput(size_t index, const std::vector<int64_t>& widths,
                   const std::vector<Name>& pieces) {
    const ColumnSlicer slicer(outputs[index]);
    outputs.erase(outputs.begin() + static_cast<int64_t>(index));
    results.erase(results.begin() + static_cast<int64_t>(index));
    int64_t column = 0;
    for (const int64_t width : widths) {
      slicer.appendWindow(outputs.emplace_back(), column, width);
      column += width;
    }
    results.insert(results.end(), pieces.begin(), pieces.end());
  }

  // If each output is a plain copy of a source of its own: those sources.
  std::optional<std::vector<Name>> copiedSources() const {
    if (cast || fbgemmRules || sources.size() != outputs.size()) return std::nullopt;
    std::vector<Name> copied;
    for (const ColumnOutput& output : outputs) {
      if (output.size() != 1) return std::nullopt;
      const auto& [tensor, spec, repeat] = sources[output[0].source];
      if (spec.cast || spec.broadcast != Broadcast::None || spec.width != output[0].width ||
          std::ranges::count(copied, tensor) > 0)
        return std::nullopt;
      copied.push_back(tensor);
    }
    return copied;
  }

 private:
  // Also points the runs of `users` at the new places.
  bool addSourcesOf(const std::vector<Source>& others, std::vector<ColumnOutput>& users) {
    std::vector<size_t> places;
    for (const Source& source : others) {
      const auto place = addSource(source);
      if (!place) return false;
      places.push_back(*place);
    }
    for (ColumnOutput& output : users) {
      for (ColumnRun& run : output) run.source = places[run.source];
    }
    return true;
  }

  std::optional<ColumnOutput> addWhole(const Source& source) {
    const auto index = addSource(source);
    return index ? std::optional(ColumnOutput{{*index, 0, source.spec.width}}) : std::nullopt;
  }

  // The columns of the inner result that `read` stands for. All of the inner sources are added,
  // even unused ones, since their rows were checked.
  template <class IsExact>
  std::optional<ColumnOutput> addInner(const OpenPlan& inner, const Source& read,
                                       const IsExact& isExact) {
    std::vector<ColumnOutput> columns{inner.outputs[static_cast<size_t>(
        std::ranges::find(inner.results, read.tensor) - inner.results.begin())]};
    const int64_t width = widthOf(columns[0]);
    const bool fits = read.spec.exactWidth ? width == read.spec.width : width >= read.spec.width;
    if (!fits || read.spec.broadcast != Broadcast::None) return std::nullopt;
    std::vector<Source> added = inner.sources;
    for (Source& source : added) {
      if (read.spec.cast && source.spec.cast && !isExact(source)) return std::nullopt;
      if (read.spec.cast) source.spec.cast = read.spec.cast;
    }
    return addSourcesOf(added, columns) ? std::optional(columns[0]) : std::nullopt;
  }

  std::unordered_multimap<Name, size_t> indices_;
};

}  // namespace recfuse
