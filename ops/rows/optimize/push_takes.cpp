// Before:  y = take(f(attend(q(x), k(x), v(x))), last)
// After:   y = f(attend(q(take(x, last)), k(x), v(x)))
// When:    nothing reads the other positions, and each op treats them one by one. A short slice of
//          an axis that is attended to or recurred along counts as a take.
#include <ATen/ops/tensor.h>

#include <map>

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

constexpr int64_t kMostTaken = 16;

// The sizes along which something attends or recurs.
std::set<Axis> scannedSizes(const Program& program) {
  std::set<Axis> sizes;
  for (const Value& value : program.values) {
    if (value.is<op::Attend>()) sizes.insert(value.axes[value.rank() - 3]);
    if (value.is<op::Recur>()) sizes.insert(value.axes[value.rank() - 2]);
  }
  return sizes;
}

// Turns slices of a few positions of such a size into takes. Equal positions become one value.
class TakeFinder {
 public:
  explicit TakeFinder(const Program& program) : sizes_(scannedSizes(program)) {}

  ValueId rewrite(Program& to, Value value) {
    const auto* slice = value.as<op::Slice>();
    const auto* pick = value.as<op::Pick>();
    if (slice == nullptr && pick == nullptr) return to.add(std::move(value));
    const int axis = slice != nullptr ? slice->axis : pick->axis;
    const Axis whole = to[value.inputs[0]].axes[axis];
    const Axis part = value.axes[axis];
    if (!sizes_.contains(whole) || !part.isFixed() || part.width > kMostTaken ||
        (whole.isFixed() && part.width * 2 > whole.width))
      return to.add(std::move(value));
    std::vector<int64_t> steps = pick != nullptr ? pick->positions : std::vector<int64_t>();
    while (std::ssize(steps) < part.width) steps.push_back(std::ssize(steps) * slice->stride);
    const ValueId positions = positionsOf(to, slice != nullptr ? slice->start : Axis{0}, steps);
    return to.take(value.inputs[0], axis, to.arranged(positions, {axis}, value.rank()));
  }

 private:
  ValueId positionsOf(Program& to, Axis start, const std::vector<int64_t>& steps) {
    const auto [known, added] = positions_.try_emplace({start, steps});
    if (!added) return known->second;
    const ValueId literal = to.add(
        {op::Literal{at::tensor(steps).add(start.width)}, {}, Number::I64, {{std::ssize(steps)}}});
    if (start.isFixed()) return known->second = literal;
    const ValueId first = to.reshape(to.add({op::SizeOf{start}, {}, Number::I64}), {Axis{}});
    return known->second = to.map(Operation::Add, {first, literal});
  }

  std::set<Axis> sizes_;
  std::map<std::pair<Axis, std::vector<int64_t>>, ValueId> positions_;
};

// Which positions of a value anything reads.
struct Reading {
  enum class Kind : uint8_t { None, Taken, All };
  Kind kind = Kind::None;
  int axis = kNone;
  // Without its views, and which of its axes counts the positions.
  ValueId positions = kNone;
  int counted = kNone;

  bool operator==(const Reading&) const = default;
  void add(const Reading& other) {
    *this = kind == Kind::None || *this == other ? other : Reading{Kind::All};
  }
};

class TakePusher {
 public:
  explicit TakePusher(const Program& program) : program_(program), readings_(program.size()) {}

  Program run() {
    for (const Output& output : program_.outputs) readings_[output.value] = {Reading::Kind::All};
    for (ValueId id = program_.size() - 1; id >= 0; --id) {
      if (!canShrink(id, readings_[id])) readings_[id] = {Reading::Kind::All};
      for (size_t i = 0; i < program_[id].inputs.size(); ++i)
        readings_[program_[id].inputs[i]].add(readingOf(id, i, readings_[id]));
    }
    // All stay where they are, and pruning drops those that were shrunk.
    to_ = program_;
    for (ValueId id = 0; id < program_.size(); ++id) {
      if (!program_[id].is<op::Take>() || readings_[id].kind != Reading::Kind::All) continue;
      const ValueId fewer = taken(program_[id].inputs[0], readingOf(id, 0, readings_[id]), id);
      to_.values[id] = {op::Repeat{}, {fewer}, program_[id].type, program_[id].axes};
    }
    return std::move(to_);
  }

 private:
  bool hasBatch(ValueId id) const { return program_[id].hasBatch(); }

  bool keepsAxis(ValueId id, int axis) const {
    const Value& value = program_[id];
    if (value.inputs.empty() || value.axes[axis].isOne() || value.readsTable() ||
        value.is<op::Check, op::Take, op::MapIds>())
      return false;
    for (size_t i = 0; i < value.inputs.size(); ++i) {
      if (axisBehind(program_, program_[id], i, axis) == kNone) return false;
    }
    return true;
  }

  // What has no batch is cheaper to compute for all positions than for those of each row.
  bool canShrink(ValueId id, const Reading& reading) const {
    if (reading.kind != Reading::Kind::Taken) return false;
    const Axis count =
        reading.counted != kNone ? program_[reading.positions].axes[reading.counted] : Axis{};
    return count.isFixed() && count.width <= kMostTaken && keepsAxis(id, reading.axis) &&
           (hasBatch(id) || !hasBatch(reading.positions));
  }

  Reading readingOf(ValueId id, size_t input, Reading own) const {
    const Value& value = program_[id];
    if (const auto* take = value.as<op::Take>(); take != nullptr && input == 0) {
      own = {Reading::Kind::Taken, take->axis, value.inputs[1], take->axis};
      while (program_[own.positions].is<op::Reshape, op::Transpose>()) {
        const bool isOne =
            own.counted == kNone || program_[own.positions].axes[own.counted].isOne();
        const int behind =
            isOne ? kNone : axisBehind(program_, program_[own.positions], 0, own.counted);
        if (!isOne && behind == kNone) break;
        own.positions = program_[own.positions].inputs[0];
        own.counted = behind;
      }
      return own;
    }
    if (own.kind != Reading::Kind::Taken) return {Reading::Kind::All};
    own.axis = axisBehind(program_, program_[id], input, own.axis);
    return program_[value.inputs[input]].axes[own.axis].isOne() ? Reading{Reading::Kind::All} : own;
  }

  // With the rank of `like`.
  ValueId positionsFor(const Reading& reading, const Value& like) {
    const auto batch =
        static_cast<int>(std::ranges::find_if(like.axes, &Axis::isBatch) - like.axes.begin());
    std::vector<int> places;
    for (const Axis& axis : program_[reading.positions].axes)
      places.push_back(axis.isBatch ? batch : axis.isOne() ? kNone : reading.axis);
    return to_.arranged(reading.positions, places, like.rank());
  }

  // For an input of `reader`, which has its rank unless it has a batch.
  ValueId taken(ValueId id, const Reading& reading, ValueId reader) {
    if (reading.kind != Reading::Kind::Taken) return id;
    const auto key = std::tuple(id, reading.axis, reading.positions);
    if (const auto known = taken_.find(key); known != taken_.end()) return known->second;
    const Value& value = program_[id];
    if (readings_[id] != reading) {
      const bool isShared = hasBatch(id) || !hasBatch(reading.positions);
      const ValueId own =
          to_.take(id, reading.axis, positionsFor(reading, isShared ? value : program_[reader]));
      return isShared ? taken_[key] = own : own;
    }
    Value shrunk = value;
    for (size_t i = 0; i < value.inputs.size(); ++i)
      shrunk.inputs[i] = taken(value.inputs[i], readingOf(id, i, reading), id);
    shrunk.axes[reading.axis] =
        reading.counted != kNone ? program_[reading.positions].axes[reading.counted] : Axis{};
    return taken_[key] = to_.add(std::move(shrunk));
  }

  const Program& program_;
  std::vector<Reading> readings_;
  Program to_;
  std::map<std::tuple<ValueId, int, ValueId>, ValueId> taken_;
};

}  // namespace

Program pushTakes(const Program& program, int64_t& takenProducts) {
  TakeFinder finder(program);
  const Program withTakes = rebuilt(program, [&](Program& to, Value value, ValueId /*id*/) {
    return finder.rewrite(to, std::move(value));
  });
  Program pushed = TakePusher(withTakes).run();
  takenProducts =
      std::count_if(pushed.values.begin() + withTakes.size(), pushed.values.end(),
                    [](const Value& value) { return value.is<op::Product, op::Attend>(); });
  return pushed;
}

}  // namespace recfuse::rows
