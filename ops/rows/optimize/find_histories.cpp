// Follows each axis through the ops that carry it, and takes it for a history if they all treat its
// positions alike. Equal positions then give equal results, so padding need be computed only once,
// and no step depends on the history's length.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "ops/rows/optimize/dependence.h"

namespace recfuse::rows {
namespace {

// Shorter ones are fields.
constexpr int64_t kShortestHistory = 8;
constexpr int64_t kMostInterests = 16;

// One axis, in all the values that have it.
struct Trail {
  Axis size;
  // Each is a value, and which of its axes it is.
  std::vector<std::pair<ValueId, int>> places;
  // The values in which it begins, other than as a repeat.
  std::vector<ValueId> origins;
  const char* obstacle = nullptr;
  bool isPadded = false;
  bool isMultiplied = false;
  bool isLookedUp = false;
  bool isOfRequest = false;
  bool hasColumns = false;
  // Something attends or recurs along it, so equal positions give different results.
  bool isScanned = false;

  bool gainsFromSkipping() const {
    return isPadded || isScanned ||
           (isMultiplied && isOfRequest && (!size.isFixed() || size.width >= kShortestHistory));
  }
  bool isWanted() const { return gainsFromSkipping() || (!size.isFixed() && hasColumns); }
  auto rank() const {
    return std::tuple(!isScanned, !isPadded, !isMultiplied, !isLookedUp, places[0]);
  }
};

class HistoryFinder {
 public:
  HistoryFinder(Program& program, const OptimizeSettings& settings)
      : program_(program), settings_(settings) {
    for (const Value& value : program.values) {
      firstSlot_.push_back(static_cast<int>(parents_.size()));
      parents_.resize(parents_.size() + value.axes.size());
    }
    std::iota(parents_.begin(), parents_.end(), 0);
    isCarried_.resize(parents_.size());
  }

  std::string run() {
    for (ValueId id = 0; id < program_.size(); ++id) link(id);
    for (ValueId id = 0; id < program_.size(); ++id) describe(id);
    for (ValueId id = 0; id < program_.size(); ++id) findObstacles(id);
    std::vector<Trail*> wanted;
    for (auto& [slot, trail] : trails_) {
      if (trail.isWanted()) wanted.push_back(&trail);
    }
    std::ranges::sort(wanted, {}, &Trail::rank);
    std::string whyNot;
    std::vector<const Trail*> chosen;
    for (Trail* trail : wanted) {
      if (trail->obstacle == nullptr && meetsHistory(*trail))
        trail->obstacle = "it meets another history";
      if (trail->obstacle == nullptr) {
        mark(*chosen.emplace_back(trail));
      } else if (trail->isMultiplied && trail->gainsFromSkipping() && whyNot.empty()) {
        whyNot = fmt::format("{}positions or fields, padded or not: {}",
                             trail->size.isFixed() ? fmt::format("{} ", trail->size.width) : "",
                             trail->obstacle);
      }
    }
    findChanges(chosen);
    return whyNot;
  }

 private:
  int rootOf(int slot) {
    while (parents_[slot] != slot) slot = parents_[slot] = parents_[parents_[slot]];
    return slot;
  }
  Trail& trailOf(ValueId id, int axis) { return trails_[rootOf(firstSlot_[id] + axis)]; }

  // Calls visit(input, axis, use) for the axes that might be histories.
  template <class Visit>
  void forEachUse(ValueId id, const Visit& visit) const {
    const Value& value = program_[id];
    for (size_t i = 0; i < value.inputs.size(); ++i) {
      const std::vector<AxisUse> uses = usesOf(program_, value, i);
      for (int at = 0; at < std::ssize(uses); ++at) {
        const Axis& axis = program_[value.inputs[i]].axes[at];
        if (!axis.isOne() && !axis.isBatch) visit(value.inputs[i], at, uses[at]);
      }
    }
  }

  void link(ValueId id) {
    forEachUse(id, [&](ValueId input, int at, AxisUse use) {
      // An operand with both queries and keys is read by position, wherever those are.
      const bool isPair =
          program_[id].is<op::Attend>() && use.needsRow && at + 3 >= program_[id].rank();
      if (use.result == kNone || isPair) return;
      parents_[rootOf(firstSlot_[id] + use.result)] = rootOf(firstSlot_[input] + at);
      isCarried_[firstSlot_[id] + use.result] = true;
    });
  }

  bool isViewOfRequest(ValueId id) const {
    while (program_[id].is<op::Slice, op::Reshape, op::Transpose, op::Cast>())
      id = program_[id].inputs[0];
    const auto* input = program_[id].as<op::Input>();
    return input != nullptr && settings_.weight(input->source) == nullptr;
  }

  void describe(ValueId id) {
    const Value& value = program_[id];
    const auto isColumns = [](const Axis& axis) { return !axis.isOne() && !axis.isBatch; };
    for (int at = 0; at < value.rank(); ++at) {
      if (!isColumns(value.axes[at])) continue;
      Trail& trail = trailOf(id, at);
      if (!trail.places.empty() && trail.places.back().first == id)
        trail.obstacle = "it attends to itself";
      trail.size = value.axes[at];
      trail.places.emplace_back(id, at);
      trail.hasColumns |= std::any_of(value.axes.begin() + at + 1, value.axes.end(), isColumns);
      if (at + 1 == value.rank() &&
          (value.readsTable() ||
           value.is<op::Product, op::BatchNorm, op::Scatter, op::Attend, op::Recur, op::Best>())) {
        trail.obstacle = "each has weights of its own";
        continue;
      }
      trail.isPadded |= value.is<op::Pad>();
      trail.isMultiplied |= value.is<op::Product>();
      trail.isLookedUp |= value.is<op::Lookup>();
      if (isCarried_[firstSlot_[id] + at] || value.is<op::Repeat>()) continue;
      trail.origins.push_back(id);
      trail.isOfRequest |= isViewOfRequest(id);
    }
  }

  void findObstacles(ValueId id) {
    std::vector<Trail*> met;
    forEachUse(id, [&](ValueId input, int at, AxisUse use) {
      Trail& trail = trailOf(input, at);
      if (use.kind == AxisUse::Kind::Rearranges || use.needsRow) {
        trail.obstacle = "an op picks, joins or flattens them";
      } else {
        trail.isScanned |= program_[id].is<op::Attend, op::Recur>();
      }
      if (trail.isWanted() && std::ranges::count(met, &trail) == 0) met.push_back(&trail);
    });
    if (program_[id].is<op::Contract>()) keepSmallMatrices(id);
    // Matrices of one position each would be slow to multiply.
    const auto isLong = [](const Trail* trail) {
      return trail->gainsFromSkipping() || trail->isLookedUp;
    };
    if (!program_[id].is<op::Contract>() || std::ranges::count_if(met, isLong) < 2) return;
    for (Trail* trail : met) trail->obstacle = "it attends to another history";
  }

  // A few interests are better multiplied together than skipped.
  void keepSmallMatrices(ValueId id) {
    const Value& value = program_[id];
    std::array<std::vector<int>, 2> own;
    for (int at = 0; at < value.rank(); ++at) {
      for (const size_t i : {0, 1}) {
        if (!value.axes[at].isOne() && !value.axes[at].isBatch &&
            program_[value.inputs[1 - i]].axes[at].isOne())
          own.at(i).push_back(at);
      }
    }
    if (own[0].empty() || own[1].empty()) return;
    bool hasFew = false;
    for (const std::vector<int>& axes : own) {
      for (const int at : axes) {
        Trail& trail = trailOf(id, at);
        if (trail.size.sizeFor(program_.signature.example) > kMostInterests || trail.isPadded ||
            trail.isLookedUp || !trail.isWanted())
          continue;
        trail.obstacle = "they are the few rows of a matrix";
        hasFew = true;
      }
    }
    // Nor should another of its axes take their place, if that skips nothing.
    forEachUse(id, [&](ValueId input, int at, AxisUse /*use*/) {
      Trail& trail = trailOf(input, at);
      if (hasFew && !trail.gainsFromSkipping()) trail.obstacle = "it is an axis of a matrix";
    });
  }

  // A step has the rows of one history at most, even if it sums over it.
  bool meetsHistory(const Trail& trail) {
    const auto hasOther = [&](ValueId id) {
      return std::ranges::any_of(program_[id].axes,
                                 [](const Axis& axis) { return axis.history != kNone; });
    };
    std::vector<bool> has(program_.size());
    for (const auto& place : trail.places) has[place.first] = true;
    for (ValueId id = 0; id < program_.size(); ++id) {
      const std::vector<ValueId>& inputs = program_[id].inputs;
      if ((has[id] ||
           std::ranges::any_of(inputs, [&](ValueId input) -> bool { return has[input]; })) &&
          (hasOther(id) || std::ranges::any_of(inputs, hasOther)))
        return true;
    }
    return false;
  }

  void mark(const Trail& trail) {
    Axis size = trail.size;
    size.history = static_cast<int>(program_.histories.size());
    for (const auto& [id, at] : trail.places) program_.values[id].axes[at] = size;
    program_.histories.push_back({size});
  }

  // For positions, and the views that show them.
  void addThresholds(ValueId positions, const Dependence& dependence,
                     std::vector<Change>& changes) const {
    const auto isOutput = [&](const Output& output) { return output.value == positions; };
    if (std::ranges::any_of(program_.outputs, isOutput)) changes.emplace_back();
    for (ValueId id = positions + 1; id < program_.size(); ++id) {
      const Value& reader = program_[id];
      for (size_t i = 0; i < reader.inputs.size(); ++i) {
        if (reader.inputs[i] != positions) continue;
        reader.is<op::Reshape, op::Transpose, op::Repeat>()
            ? addThresholds(id, dependence, changes)
            : changes.push_back(dependence.thresholdOf(reader, i));
      }
    }
  }

  void findChanges(const std::vector<const Trail*>& chosen) {
    const Dependence dependence(program_, settings_);
    for (size_t history = 0; history < chosen.size(); ++history) {
      std::vector<Change> all;
      for (const ValueId id : chosen[history]->origins) {
        if (program_[id].is<op::Positions>()) {
          addThresholds(id, dependence, all);
        } else if (program_[id].is<op::Pad>()) {
          all.push_back({Change::Kind::Length, id});
        } else {
          all.push_back(dependence.followsRequest[id] && !dependence.followsHistory[id]
                            ? Change{Change::Kind::Elements, id}
                            : Change{});
        }
      }
      if (!settings_.skipsPadding || chosen[history]->isScanned ||
          std::ranges::count(all, Change{}) > 0)
        all = {Change{}};
      std::vector<Change>& changes = program_.histories[history].changes;
      for (const Change& change : all) {
        if (std::ranges::count(changes, change) == 0) changes.push_back(change);
      }
    }
  }

  Program& program_;
  const OptimizeSettings& settings_;
  // Each axis of each value has a slot. Those of one trail have one root.
  std::vector<int> firstSlot_;
  std::vector<int> parents_;
  std::vector<bool> isCarried_;
  std::map<int, Trail> trails_;
};

}  // namespace

std::string findHistories(Program& program, const OptimizeSettings& settings) {
  return HistoryFinder(program, settings).run();
}

}  // namespace recfuse::rows
