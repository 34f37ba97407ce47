// Before:  each position of a history is computed, and each query meets each key
// After:   only a window of each history is, and a query stops at its own position
// When:    it is proven that nothing else reaches a result.
//
// A gate is a value that tells padding from the rest, such as the ids or a comparison with a
// length. The pass pins gates to their value in the padding, and follows intervals from there. If
// all that reads across the history then sees either equal elements or a weight of 0, the positions
// where the gates are so need not be computed. So no spelling of a mask is known here.
#include <cfloat>
#include <cmath>

#include "ops/rows/optimize/dependence.h"
#include "ops/rows/optimize/magnitudes.h"

namespace recfuse::rows {
namespace {

using enum Change::Kind;

// The loosest under which the most is proven is taken. The first needs no check of the request.
constexpr std::array<double, 6> kLimits{INFINITY, 1 << 20, 1 << 12, 1 << 8, 1 << 5, 1 << 3};
constexpr size_t kMostPinsInPairs = 8;

struct Pin {
  ValueId gate;
  double closed;
  // The positions where it is open.
  Change open;
};

struct Window {
  std::vector<Change> changes;
  // Attentions that hide what is outside, with their ceilings, and softmaxes with their limits.
  std::map<ValueId, float> hiding;
  // Attentions whose queries see nothing there, with what they give.
  std::map<ValueId, float> blind;
};

class WindowFinder {
 public:
  WindowFinder(const Program& program, int history, const Dependence& dependence)
      : program_(program), history_(history), dependence_(dependence) {
    std::vector<bool> feedsLookup(program.size());
    for (ValueId id = program.size() - 1; id >= 0; --id) {
      const Value& value = program[id];
      const bool readsHistory =
          std::ranges::any_of(value.inputs, [&](ValueId each) { return has(each); });
      if (!has(id) && !readsHistory) continue;
      involved_.insert(involved_.begin(), id);
      for (const ValueId input : value.inputs)
        feedsLookup[input] =
            feedsLookup[input] || (has(id) && (feedsLookup[id] || value.mayRaise()));
      for (const Axis& axis : value.axes) {
        if (axis.isBatch) batches_.insert(axis.variable);
      }
      attentions_ += value.is<op::Attend>() && has(value.inputs[op::Attend::Keys]) ? 1 : 0;
      isCostly_ |= value.is<op::Product, op::Attend, op::Recur>();
      if (!readsHistory && !value.is<op::Repeat>()) addOrigin(id, feedsLookup[id]);
      if (const auto* map = value.as<op::Map>()) addComparison(id, map->operation);
    }
    for (const ValueId gate : gates_) {
      for (const int64_t closed : closedValues_)
        pins_.push_back({gate, static_cast<double>(closed), {Unlike, gate, closed}});
    }
  }

  bool isWorthTrying() const { return isCostly_ && batches_.size() == 1; }
  int batch() const { return *batches_.begin(); }
  int mostGain() const { return 1 + attentions_; }
  int gainOf(const std::optional<Window>& window) const {
    const auto attends = [&](const auto& each) {
      return program_[each.first].template is<op::Attend>();
    };
    return window ? 1 + static_cast<int>(std::ranges::count_if(window->hiding, attends)) : 0;
  }
  // The last op that was in the way.
  ValueId obstacle = kNone;

  // `causal` has the attentions that hide later keys.
  std::optional<Window> find(Magnitudes& magnitudes, const std::map<ValueId, float>& causal) {
    magnitudes_ = &magnitudes;
    causal_ = &causal;
    std::optional<Window> best;
    const auto consider = [&](const std::vector<Pin>& pins) {
      if (gainOf(best) == mostGain()) return;
      if (auto window = withPins(pins); gainOf(window) > gainOf(best)) best = std::move(window);
    };
    consider({});
    for (const Pin& pin : pins_) consider({pin});
    for (size_t i = 0; pins_.size() <= kMostPinsInPairs && i < pins_.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        if (pins_[i].gate != pins_[j].gate) consider({pins_[i], pins_[j]});
      }
    }
    return best;
  }

 private:
  // Of the positions outside the window.
  struct Outside {
    Interval elements;
    // Those that are one run are equal, so its first stands for all.
    bool isEven = false;
    bool isNan = false;
  };

  bool has(ValueId id) const {
    return std::ranges::count(program_[id].axes, history_, &Axis::history) > 0;
  }

  void addOrigin(ValueId id, bool feedsLookup) {
    const Value& value = program_[id];
    if (value.is<op::Pad>()) return void(changing_.emplace(id, Change{Length, id}));
    if (!value.hasBatch() || dependence_.followsHistory[id]) return;
    // Such as timestamps, which differ in the padding too.
    if (value.type != Number::I64 || feedsLookup) changing_.emplace(id, Change{Elements, id});
    const auto isColumns = [](const Axis& axis) { return axis.isInRow() && !axis.isOne(); };
    if (std::ranges::none_of(value.axes, isColumns)) gates_.push_back(id);
  }

  void addComparison(ValueId id, Operation operation) {
    const Value& value = program_[id];
    for (size_t i = 0; value.inputs.size() == 2 && i < 2; ++i) {
      ValueId shown = value.inputs[i];
      while (program_[shown].is<op::Reshape, op::Transpose, op::Repeat>())
        shown = program_[shown].inputs[0];
      const auto* literal = program_[shown].as<op::Literal>();
      const bool matches = operation == Operation::Equal || operation == Operation::Unequal;
      if (matches && literal != nullptr && literal->values.numel() == 1 &&
          value.type == Number::I64)
        closedValues_.insert(
            std::clamp<int64_t>(literal->values.item<int64_t>(), INT32_MIN, INT32_MAX));
      if (!program_[shown].is<op::Positions>() || !has(shown)) continue;
      const Change threshold = dependence_.thresholdOf(value, i);
      for (int closed = 0; threshold.kind == Threshold && closed < 2; ++closed) {
        pins_.push_back(
            {id,
             static_cast<double>(closed),
             {(closed == 0) == (i == 0) ? Before : From, threshold.value, threshold.shift}});
      }
    }
  }

  Interval outsideOf(ValueId id) {
    return has(id) ? outside_.at(id).elements : magnitudes_->of(id);
  }
  bool isEven(ValueId id) const { return !has(id) || outside_.at(id).isEven; }

  // As when the result of attention is added to its input.
  bool keepsNan(const Value& value) const {
    const auto isNan = [&](ValueId id) { return has(id) && outside_.at(id).isNan; };
    const auto* map = value.as<op::Map>();
    const bool passesOn = map != nullptr
                              ? map->operation == Operation::Add || map->operation == Operation::Mul
                              : value.is<op::Reshape, op::Transpose, op::Product>();
    return passesOn && std::ranges::any_of(value.inputs, isNan);
  }

  void need(const Change& change) {
    if (std::ranges::count(window_.changes, change) == 0) window_.changes.push_back(change);
  }
  // Positions that a step finds along the history are likely to be its real ones. If not, the row
  // is computed in full.
  void needLate(Change::Kind kind, ValueId positions) {
    need(dependence_.followsHistory[positions] ? Change{Changing} : Change{kind, positions});
  }

  bool attends(ValueId id, bool isGated, Outside& own) {
    const Value& value = program_[id];
    const auto outside = [&](ValueId each) { return outsideOf(each); };
    if (const auto result =
            isGated && has(id) ? magnitudes_->ofBlindQueries(id, outside) : std::nullopt) {
      window_.blind[id] = *result;
      own = {Interval::at(*result), true, std::isnan(*result)};
    }
    if (!has(value.inputs[op::Attend::Keys])) return true;
    if (const auto ceiling =
            isGated ? magnitudes_->hides(id, Magnitudes::Keys::Any, outside) : std::nullopt) {
      window_.hiding[id] = *ceiling;
      return true;
    }
    need({Start});
    return causal_->contains(id);
  }

  // False if it needs a position outside the window.
  bool follow(ValueId id, bool isGated, Outside& own) {
    const Value& value = program_[id];
    const auto outside = [&](ValueId each) { return outsideOf(each); };
    own.isEven = std::ranges::all_of(value.inputs, [&](ValueId each) { return isEven(each); });
    const bool isPositionWise =
        !value.is<op::Take, op::Attend, op::Recur, op::Softmax, op::LayerNorm>();
    if (has(id))
      own.elements = isPositionWise ? magnitudes_->given(id, outside) : magnitudes_->of(id);
    if (value.is<op::Attend, op::Recur>()) own.isEven = false;
    const auto sums = [&](size_t input) {
      const std::vector<AxisUse> uses = usesOf(program_, value, input);
      const Axes& axes = program_[value.inputs[input]].axes;
      const auto at = std::ranges::find(axes, history_, &Axis::history);
      return at != axes.end() && uses[at - axes.begin()].kind == AxisUse::Kind::Sums;
    };
    // What has no batch is computed for all positions.
    if (!value.hasBatch()) return true;
    if (value.is<op::Attend>()) return attends(id, isGated, own);
    if (const auto* recur = value.as<op::Recur>()) {
      recur->reversed ? needLate(Before, value.inputs[op::Recur::Lengths]) : need({Start});
    } else if (value.is<op::Take>()) {
      needLate(Named, value.inputs[1]);
    } else if (value.is<op::Contract>() && (sums(0) || sums(1))) {
      return own.isEven || magnitudes_->given(id, outside).isZero();
    } else if (const auto* softmax = value.as<op::Softmax>(); softmax != nullptr && sums(0)) {
      const Interval scores = outsideOf(value.inputs[0]);
      if (softmax->kind == op::Softmax::Kind::Log || scores.mayBeNan || scores.most > kHiddenScore)
        return own.isEven;
      own = {Interval::at(0), true};
      // Rounded down, since beside a mask of -1e30 the gap itself would round away.
      window_.hiding[id] = std::nextafter(
          static_cast<float>(std::min<double>(-scores.most - op::kUnderflow, FLT_MAX)), 0.0F);
    } else if (const auto* map = value.as<op::Map>();
               map != nullptr && map->operation == Operation::Where) {
      const Interval test = outsideOf(value.inputs[0]);
      if (test.isZero() || !test.holdsZero())
        own.isEven = isEven(value.inputs[test.isZero() ? 2 : 1]);
    } else if (value.mayRaise() || sums(0)) {
      return own.isEven;
    }
    return true;
  }

  std::optional<Window> withPins(const std::vector<Pin>& pins) {
    window_ = {};
    outside_.clear();
    for (const ValueId id : involved_) {
      const Value& value = program_[id];
      const auto pin = std::ranges::find(pins, id, &Pin::gate);
      const auto changing = changing_.find(id);
      Outside own;
      if (pin != pins.end()) {
        own.elements = Interval::at(pin->closed);
        need(pin->open);
      } else if (value.is<op::Repeat>() ||
                 std::ranges::any_of(value.inputs, [&](ValueId each) { return has(each); })) {
        if (!follow(id, !pins.empty(), own)) return obstacle = id, std::nullopt;
      } else {
        own = {magnitudes_->of(id), changing != changing_.end()};
        if (own.isEven) need(changing->second);
      }
      own.isNan |= keepsNan(value);
      own.isEven |= own.isNan || own.elements.isPoint();
      outside_[id] = own;
    }
    const auto isUneven = [&](const Output& output) {
      return program_[output.value].hasBatch() && !isEven(output.value);
    };
    if (std::ranges::any_of(program_.outputs, isUneven)) return obstacle = kNone, std::nullopt;
    return window_;
  }

  const Program& program_;
  int history_;
  const Dependence& dependence_;
  // The values that have the history, or read one that has.
  std::vector<ValueId> involved_;
  std::set<int> batches_;
  int attentions_ = 0;
  bool isCostly_ = false;
  // For the values in which it begins, and whose equal positions can be found.
  std::map<ValueId, Change> changing_;
  std::vector<ValueId> gates_;
  std::set<int64_t> closedValues_{0, 1};
  std::vector<Pin> pins_;

  Magnitudes* magnitudes_ = nullptr;
  const std::map<ValueId, float>* causal_ = nullptr;
  std::map<ValueId, Outside> outside_;
  Window window_;
};

// All that is proven under one limit.
struct Proofs {
  double limit = INFINITY;
  int gain = 0;
  std::map<ValueId, float> causal;
  std::map<int, Window> windows;
  std::set<ValueId> limited;
  std::set<int> reliedOn;
};

void apply(const Proofs& proofs, const std::map<int, WindowFinder>& finders, Program& program) {
  const auto attention = [&](ValueId id, float ceiling) -> op::Attend& {
    auto& attend = std::get<op::Attend>(program.values[id].op);
    attend.ceiling = std::max(attend.ceiling, ceiling);
    return attend;
  };
  for (const auto& [id, ceiling] : proofs.causal) attention(id, ceiling).hidesLater = true;
  for (const auto& [index, window] : proofs.windows) {
    program.histories[index].changes = window.changes;
    program.histories[index].windowedBatch = finders.at(index).batch();
    for (const auto& [id, result] : window.blind) attention(id, -INFINITY).ifOutside = result;
    for (const auto& [id, bound] : window.hiding) {
      if (program[id].is<op::Softmax>()) {
        program.values[id].limit = bound;
      } else {
        attention(id, bound).hidesOutside = true;
      }
    }
  }
  for (const ValueId id : proofs.limited) {
    program.values[id].limit = static_cast<float>(proofs.limit);
    if (program[id].is<op::Attend>()) attention(id, -INFINITY).needsFirst = true;
  }
}

const char* whyNoWindow(const Program& program, ValueId obstacle) {
  if (obstacle == kNone) return "a result has all positions";
  if (program[obstacle].is<op::Attend>())
    return "no mask is proven to hide them from attention, for weights of this size";
  return program[obstacle].mayRaise() ? "its ids depend on the position"
                                      : "a sum or a softmax reads them all";
}

}  // namespace

std::string skipHidden(Program& program, const OptimizeSettings& settings,
                       std::set<int>& reliedOn) {
  const Dependence dependence(program, settings);
  std::map<int, WindowFinder> finders;
  int mostGain = 0;
  for (int i = 0; i < std::ssize(program.histories); ++i) {
    if (program.histories[i].changes != std::vector{Change{}}) continue;
    const WindowFinder finder(program, i, dependence);
    if (!finder.isWorthTrying()) continue;
    finders.emplace(i, finder);
    mostGain += finder.mostGain();
  }
  std::vector<ValueId> triangles;
  for (ValueId id = 0; id < program.size(); ++id) {
    const auto* attend = program[id].as<op::Attend>();
    const auto isTriangle = [](const ExpressionNode& node) { return node.ifLater.has_value(); };
    if (attend != nullptr && std::ranges::any_of(attend->weights, isTriangle))
      triangles.push_back(id);
  }
  mostGain += static_cast<int>(triangles.size());

  WeightSizes weights(settings);
  Proofs best;
  for (const double limit : kLimits) {
    if (best.gain == mostGain) break;
    Magnitudes magnitudes(program, weights, limit);
    Proofs proofs{limit};
    for (const ValueId id : triangles) {
      const auto any = [&](ValueId each) { return magnitudes.of(each); };
      if (const auto ceiling = magnitudes.hides(id, Magnitudes::Keys::Later, any))
        proofs.causal[id] = *ceiling;
    }
    proofs.gain = static_cast<int>(proofs.causal.size());
    for (auto& [index, finder] : finders) {
      const std::optional<Window> window = finder.find(magnitudes, proofs.causal);
      proofs.gain += finder.gainOf(window);
      if (window) proofs.windows[index] = *window;
    }
    proofs.limited = magnitudes.limited;
    proofs.reliedOn = magnitudes.reliedOn;
    if (proofs.gain > best.gain) best = std::move(proofs);
  }
  apply(best, finders, program);
  reliedOn.merge(best.reliedOn);
  for (const auto& [index, finder] : finders) {
    if (!best.windows.contains(index)) return whyNoWindow(program, finder.obstacle);
  }
  return "";
}

}  // namespace recfuse::rows
