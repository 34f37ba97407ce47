// The steps that walk along an axis: where their operands lie, and which positions they need.
#include <cstring>

#include "ops/rows/cpu/sequences/attention.h"
#include "ops/rows/cpu/sequences/scoring.h"
#include "ops/rows/cpu/stage_runner.h"

namespace recfuse::rows {

bool StageRunner::needsAll(int64_t row) const {
  return unproven_.contains(first_ + row) || (once_ != nullptr && !once_->unproven_.empty());
}

Obstacle StageRunner::demandAll(int64_t row) {
  TORCH_INTERNAL_ASSERT(unproven_.insert(first_ + row).second, "a whole row lacks a position");
  return kNeedsAll;
}

Track StageRunner::trackOf(const Reference& reference, int64_t row) const {
  const Register& own = schedule_.registers[reference.registerId];
  const int64_t size = sizeOf(own.type);
  if (!own.domain.hasHistory()) {
    return {addressOf(own) + (own.domain.hasBatch() ? row * strideOf(own) : 0),
            reference.positionStride * size,
            0,
            INT64_MAX,
            reference.offsets.data(),
            size};
  }
  const bool isOwn =
      own.domain.hasBatch() || own.home == Register::Home::Position || once_ == nullptr;
  const Runs& runs = (isOwn ? space_ : once_->space_).runs[own.domain.history];
  const int64_t start = runs.first[isOwn ? row : 0];
  const int64_t count = runs.first[(isOwn ? row : 0) + 1] - start;
  return {addressOf(own) + start * strideOf(own),
          strideOf(own),
          count > 1 ? 1 - runs.position[start + 1] : 0,
          std::max<int64_t>(count - 1, 0),
          reference.offsets.data(),
          size};
}

c10::ArrayRef<Track> StageRunner::tracksOf(const Step& step, int64_t row, int64_t end) const {
  space_.tracks.clear();
  for (; row < end; ++row) {
    for (const Reference& operand : step.operands) space_.tracks.push_back(trackOf(operand, row));
  }
  return space_.tracks;
}

Window StageRunner::windowOf(const Axis& axis, int64_t row) const {
  return axis.history != kNone ? space_.runs[axis.history].windows[row]
                               : Window{0, binding_.sizeOf(axis)};
}

// Even if nothing reads these for their own sake, the proofs take them for small.
void StageRunner::fillOutside(const Step& step, const Track& result, const Axis& axis,
                              const Window& window, float filler) const {
  const auto fill = [&](int64_t start, int64_t end) {
    for (int64_t position = start; position < end; ++position) {
      for (int64_t group = 0; group < step.groups; ++group)
        std::fill_n(result.at(position, group), step.width, filler);
    }
  };
  const int64_t length = binding_.sizeOf(axis);
  // Positions outside these share a row with the first or the last.
  const int64_t first = -result.shift;
  const int64_t end = axis.history != kNone ? std::min(first + result.last + 1, length) : length;
  fill(first, window.size() > 0 ? window.start : end);
  if (window.size() > 0) fill(window.end, end);
}

Obstacle StageRunner::walk(const step::Take& own, const Step& step) {
  const int64_t length = binding_.sizeOf(own.length);
  Obstacle obstacle = nullptr;
  for (int64_t row = 0; row < rows_; ++row) {
    const auto tracks = tracksOf(step, row, row + 1);
    const Window window = windowOf(own.length, row);
    for (int64_t i = 0; i < own.count && !(obstacle != nullptr && needsAll(row)); ++i) {
      const int64_t position = *tracks[1].at<int64_t>(0, i);
      if (position < 0 || position >= length) return kBadPosition;
      if (!window.holds({position, position + 1})) obstacle = demandAll(row);
      for (int64_t group = 0; group < step.groups; ++group) {
        std::memcpy(tracks[2].at<char>(i, group), tracks[0].at<char>(position, group),
                    step.width * tracks[0].elementSize);
      }
    }
  }
  return obstacle;
}

Obstacle StageRunner::walk(const step::Scatter& own, const Step& step) {
  for (int64_t row = 0; row < rows_; ++row) {
    const auto tracks = tracksOf(step, row, row + 1);
    for (int64_t group = 0; group < step.groups; ++group) {
      float* to = tracks[2].at(0, group);
      std::copy_n(tracks[0].at(0, group), step.width, to);
      for (const int64_t position : std::span(tracks[1].at<int64_t>(0, group), own.count)) {
        if (position < 0 || position >= step.width) return kBadPosition;
        to[position] = own.value;
      }
    }
  }
  return nullptr;
}

Obstacle StageRunner::walk(const step::Attend& own, const Step& step) {
  Obstacle all = nullptr;
  for (int64_t row = 0; row < rows_; ++row) {
    const AttentionJob job{step,
                           binding_,
                           tracksOf(step, row, row + 1),
                           windowOf(own.queries, row),
                           windowOf(own.keys, row),
                           !needsAll(row)};
    fillOutside(step, job.tracks.back(), own.queries, job.queries,
                binding_.sizeOf(own.keys) > 0 ? own.op.ifOutside : 0);
    const bool lacksFirst =
        own.op.needsFirst && job.queries.size() < binding_.sizeOf(own.queries) &&
        (job.queries.size() == 0 || (own.op.hidesLater && job.queries.start > 0));
    const Obstacle obstacle = lacksFirst ? kNeedsAll : attend(job);
    if (obstacle != nullptr && obstacle != kNeedsAll) return obstacle;
    if (obstacle != nullptr) all = demandAll(row);
  }
  return all;
}

Obstacle StageRunner::walk(const step::Recur& own, const Step& step) {
  const int64_t length = binding_.sizeOf(own.length);
  const int64_t direction = own.reversed ? -1 : 1;
  Obstacle obstacle = nullptr;
  space_.recurring.clear();
  for (int64_t row = 0; row < rows_; ++row) {
    const auto tracks = tracksOf(step, row, row + 1);
    const Track& gates = tracks[op::Recur::Gates];
    const Window window = windowOf(own.length, row);
    const auto needed = [&](int64_t group) {
      const int64_t end = std::min(*tracks[op::Recur::Lengths].at<int64_t>(0, group), length);
      return window.size() == 0 ? window
             : own.reversed     ? Window{window.start, end}
                                : Window{0, std::min(window.end, end)};
    };
    fillOutside(step, tracks.back(), own.length, step.groups == 1 ? needed(0) : Window{});
    for (int64_t group = 0; group < step.groups; ++group) {
      const Window positions = needed(group);
      if (!window.holds(positions)) {
        obstacle = demandAll(row);
        break;
      }
      const int64_t first = own.reversed ? positions.end - 1 : 0;
      if (positions.size() == 0) continue;
      space_.recurring.push_back({gates.at<char>(first, group), gates.stride * direction,
                                  tracks.back().at<char>(first, group),
                                  tracks.back().stride * direction,
                                  tracks[op::Recur::Start].at(0, group), positions.size()});
    }
  }
  if (obstacle != nullptr) return obstacle;
  recur(own, reinterpret_cast<const float*>(execution_.packs[own.pack]),
        trackOf(step.operands[op::Recur::Bias], 0).at(0), space_.recurring,
        allRows(step) == 1 && !execution_.sumsAlike);
  return nullptr;
}

Obstacle StageRunner::walk(const step::Best& /*own*/, const Step& step) {
  return chooseBest(
      {step, binding_, tracksOf(step, 0, rows_), allRows(step), execution_.itemCodes});
}

int64_t StageRunner::allRows(const Step& step) const {
  return step.groups * (step.domain.hasBatch() ? binding_.variables[step.domain.batch] : 1);
}

}  // namespace recfuse::rows
