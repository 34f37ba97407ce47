#include "ops/lowering/schedule.h"

#include <ranges>

namespace recfuse::rows {
namespace {

// The registers of a tile should fit the second cache, beside the weights that pass through it.
// Where those come from further away, more rows must share each fetch.
constexpr int64_t kTileBytes = int64_t{128} << 10;
constexpr int64_t kWeightBytesForEachRow = int64_t{12} << 10;
constexpr int64_t kFewestRows = 48;
constexpr int64_t kMostRows = 192;
constexpr int64_t kMaxTileRows = 1008;
constexpr int64_t kWholeTiles = 24;  // of a product

enum class Phase : uint8_t { Before, Along, After };

// Hands out ranges of a row, and takes them back.
class Shelf {
 public:
  int64_t take(int64_t bytes) {
    const auto gap = std::ranges::find_if(gaps_, [&](const auto& each) {
      return each.second >= bytes || each.first + each.second == size_;
    });
    if (gap == gaps_.end()) return std::exchange(size_, size_ + bytes);
    const auto [start, length] = *gap;
    gaps_.erase(gap);
    if (length > bytes) gaps_[start + bytes] = length - bytes;
    size_ = std::max(size_, start + bytes);
    return start;
  }
  void giveBack(int64_t start, int64_t bytes) {
    if (const auto next = gaps_.extract(start + bytes)) bytes += next.mapped();
    const auto after = gaps_.lower_bound(start);
    const auto before = after != gaps_.begin() ? std::prev(after) : gaps_.end();
    const bool extends = before != gaps_.end() && before->first + before->second == start;
    (extends ? before->second : gaps_[start]) += bytes;
  }
  int64_t size() const { return size_; }

 private:
  std::map<int64_t, int64_t> gaps_;
  int64_t size_ = 0;
};

class Scheduler {
 public:
  Scheduler(Draft& draft, std::vector<int> order)
      : draft_(draft),
        program_(draft.program),
        order_(std::move(order)),
        phases_(draft.steps.size()) {}

  Program run(bool skipsPadding) {
    findPhases();
    std::ranges::stable_sort(order_, {}, [&](int i) { return slotOf(i); });
    groupLookups();
    for (const int i : order_) {
      DraftStep& step = draft_.steps[i];
      const Location result = draft_.locate(Place{step.result} << 32);
      for (Reference& operand : step.operands) countFromRoot(operand);
      if (step.mask.registerId >= 0) countFromRoot(step.mask);
      Stage& stage = stageOf(step.domain);
      if (step.domain.hasSteps()) addBoundaries(step, stage, skipsPadding);
      step.result = result.root;
      step.resultColumn = result.column;
      (phases_[i] == Phase::Before  ? stage.before
       : phases_[i] == Phase::Along ? stage.along
                                    : stage.after)
          .push_back(static_cast<const Step&>(step));
    }
    allocate();
    program_.registers.assign(draft_.registers.begin(), draft_.registers.end());
    measure();
    return std::move(program_);
  }

 private:
  Stage& stageOf(Domain domain) { return domain.batch ? program_.batch : program_.once; }
  std::pair<bool, Phase> slotOf(int step) const {
    return {draft_.steps[step].domain.batch, phases_[step]};
  }

  // Only those of its own stage: all that is computed once is ready before the batch starts.
  template <class Visit>
  void forEachWriter(const DraftStep& step, const Visit& visit) const {
    for (const std::vector<int>& reads : step.reads) {
      for (const int read : reads) {
        const int writer = draft_.registers[read].writer;
        if (writer >= 0 && draft_.steps[writer].domain.batch == step.domain.batch) visit(writer);
      }
    }
  }

  void findPhases() {
    for (const int i : order_) {
      forEachWriter(draft_.steps[i], [&](int writer) {
        if (phases_[writer] != Phase::Before) phases_[i] = Phase::After;
      });
      if (draft_.steps[i].domain.hasSteps()) phases_[i] = Phase::Along;
    }
    for (const int i : std::views::reverse(order_)) {
      forEachWriter(draft_.steps[i],
                    [&](int writer) { phases_[writer] = std::min(phases_[writer], phases_[i]); });
    }
  }

  void groupLookups() {
    DraftStep* first = nullptr;
    for (size_t at = 0; at < order_.size(); ++at) {
      DraftStep& step = draft_.steps[order_[at]];
      const bool joins = first != nullptr && first->domain == step.domain &&
                         slotOf(order_[at - 1]) == slotOf(order_[at]);
      first = step.action != Action::Lookup || step.table.type != TableType::F32 ? nullptr
              : joins                                                            ? first
                                                                                 : &step;
      if (first != nullptr) ++first->lookupsAlongside;
    }
  }

  void countFromRoot(Reference& reference) const {
    const Location origin = draft_.locate(Place{reference.registerId} << 32);
    reference.registerId = origin.root;
    for (int32_t& offset : reference.offsets) offset += static_cast<int32_t>(origin.column);
  }

  // Whether the operand is there before the runs are found.
  bool isReady(const DraftStep& step, size_t operand) const {
    return std::ranges::all_of(step.reads[operand], [&](int read) {
      const int writer = draft_.registers[read].writer;
      return writer < 0 || slotOf(writer) < std::pair(step.domain.batch, Phase::Along);
    });
  }

  // A comparison of the position with a number changes at one step alone.
  std::optional<Boundary> thresholdOf(const DraftStep& step, size_t position) const {
    const bool orders = step.operation == Operation::Less || step.operation == Operation::AtMost;
    if (step.action != Action::MapIntegers || !orders || step.groups * step.width != 1)
      return std::nullopt;
    const Register& other = draft_.registers[step.operands[1 - position].registerId];
    if (other.domain.hasSteps() || !isReady(step, 1 - position)) return std::nullopt;
    return Boundary{.kind = Boundary::Kind::Threshold,
                    .axis = step.domain.axis,
                    .values = step.operands[1 - position],
                    .shift = (step.operation == Operation::AtMost) == (position == 0) ? 1 : 0};
  }

  void addBoundaries(const DraftStep& step, Stage& stage, bool skipsPadding) const {
    const int axis = step.domain.axis;
    const auto add = [&](Boundary boundary) {
      const auto isSame = [&](const Boundary& known) {
        return known.axis == axis && known.kind == boundary.kind &&
               known.jagged == boundary.jagged &&
               known.values.registerId == boundary.values.registerId &&
               known.shift == boundary.shift && known.values.offsets == boundary.values.offsets &&
               known.values.stepStride == boundary.values.stepStride;
      };
      if (std::ranges::none_of(stage.boundaries, isSame))
        stage.boundaries.push_back(std::move(boundary));
    };
    if (!skipsPadding) return add({.axis = axis});
    if (step.action == Action::Pad) add({Boundary::Kind::Lengths, axis, step.jagged});
    for (size_t i = 0; i < step.operands.size(); ++i) {
      Reference operand = step.operands[i];
      if (draft_.registers[operand.registerId].home == Register::Home::Position)
        add(thresholdOf(step, i).value_or(Boundary{.axis = axis}));
      if (operand.stepStride == 0) continue;
      int32_t last = 0;
      for (size_t run = 0; run < operand.offsets.size(); ++run)
        last = std::max(last,
                        operand.offsets[run] + (step.lengths.empty() ? 0 : step.lengths[run] - 1));
      operand.offsets = {std::ranges::min(operand.offsets), last};
      add(isReady(step, i) ? Boundary{Boundary::Kind::Elements, axis, -1, operand}
                           : Boundary{.axis = axis});
    }
  }

  // For each register in the arena, the first and the last step that needs its memory.
  std::map<int, std::pair<size_t, size_t>> lifetimes() const {
    std::map<std::pair<bool, Phase>, std::pair<size_t, size_t>> slots;
    for (size_t at = 0; at < order_.size(); ++at)
      slots.try_emplace(slotOf(order_[at]), at, at).first->second.second = at;
    std::map<int, std::pair<size_t, size_t>> lives;
    for (size_t at = 0, until = 0; at < order_.size(); ++at) {
      const Step& step = draft_.steps[order_[at]];
      until = std::max<size_t>(until, at + std::max<int64_t>(step.lookupsAlongside - 1, 0));
      const auto touch = [&](int id) {
        if (id < 0 || draft_.registers[id].home != Register::Home::Arena) return;
        // The steps along an axis run again for the tile's later rows.
        const bool loops =
            phases_[order_[at]] == Phase::Along && !draft_.registers[id].domain.hasSteps();
        const auto span = loops ? slots[slotOf(order_[at])] : std::pair(at, until);
        lives.try_emplace(id, span).first->second.second = span.second;
      };
      touch(step.result);
      touch(step.mask.registerId);
      for (const Reference& operand : step.operands) touch(operand.registerId);
    }
    return lives;
  }

  void allocate() {
    std::vector<std::tuple<size_t, bool, int>> events;  // when, whether it ends, and which
    for (const auto& [id, life] : lifetimes()) {
      events.emplace_back(life.first, false, id);
      events.emplace_back(life.second, true, id);
    }
    std::ranges::sort(events);
    std::map<Domain, Shelf> shelves;
    for (const auto& [when, ends, id] : events) {
      Register& own = draft_.registers[id];
      // Rows that lie a multiple of a page apart would all fight over the same lines of the cache.
      if (!ends && own.width % 512 == 0) own.width += 16;
      const int64_t unit = own.domain == Domain{} ? 64 : 4;
      const int64_t bytes = (own.width * sizeOf(own.storage) + unit - 1) / unit * unit;
      if (ends) {
        shelves[own.domain].giveBack(own.index, bytes);
      } else {
        own.index = shelves[own.domain].take(bytes);
      }
    }
    for (const bool batch : {false, true}) {
      Stage& stage = stageOf({batch});
      stage.rowBytes = shelves[{batch}].size();
      for (int axis = 0; axis < std::ssize(program_.axes); ++axis)
        stage.stepBytes.push_back(shelves[{batch, axis}].size());
    }
  }

  void measure() {
    int64_t weightBytes = 0;
    program_.batch.forEachStep([&](const Step& step) {
      const bool multiplies =
          step.action == Action::Multiply || step.action == Action::MultiplyWithin;
      const int64_t cost = multiplies ? 1 : step.table.source >= 0 ? 32 : 4;
      (step.domain.hasSteps() ? program_.stepWork : program_.rowWork) +=
          step.groups * std::max<int64_t>(step.width * step.depth, 16) * cost;
      if (step.action == Action::Multiply && !step.domain.hasSteps())
        weightBytes += step.width * step.depth * 4;
    });
    int64_t rowBytes = program_.batch.rowBytes + 1;
    for (const Register& own : program_.registers) {
      if (own.home == Register::Home::Output) rowBytes += own.width * sizeOf(own.storage);
    }
    int64_t rows = kTileBytes / rowBytes;
    if (weightBytes > 0 && rowBytes < kTileBytes)
      rows = std::max(
          rows, std::clamp<int64_t>(weightBytes / kWeightBytesForEachRow, kFewestRows, kMostRows));
    program_.tileRows =
        std::clamp<int64_t>(rows - (rows > kWholeTiles ? rows % kWholeTiles : 0), 1, kMaxTileRows);
  }

  Draft& draft_;
  Program& program_;
  std::vector<int> order_;
  std::vector<Phase> phases_;
};

}  // namespace

Program schedule(Draft& draft, const std::vector<int>& order, bool skipsPadding) {
  return Scheduler(draft, order).run(skipsPadding);
}

}  // namespace recfuse::rows
