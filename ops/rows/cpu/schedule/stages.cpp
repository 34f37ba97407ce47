// Orders the steps, gives the registers their memory, and chooses the size of a tile.
#include <c10/util/overloaded.h>

#include <map>
#include <numeric>
#include <ranges>

#include "ops/rows/cpu/kernels/sequence_jobs.h"
#include "ops/rows/cpu/schedule/draft.h"

namespace recfuse::rows {
namespace {

// The registers of a tile should fit the second cache, beside the weights that pass through it.
// Where those come from further away, more rows must share each fetch.
constexpr int64_t kTileBytes = int64_t{128} << 10;
constexpr int64_t kWeightBytesForEachRow = int64_t{12} << 10;
constexpr int64_t kFewestRows = 48;
constexpr int64_t kMostRows = 192;
constexpr int64_t kMaxTileRows = 1008;
// A recurrence has only one row of each history to multiply at a time, so it needs more of them.
constexpr int64_t kFewestRuns = 96;
constexpr int64_t kRecurringRuns = 512;
// However many items there are.
constexpr int64_t kMostTileBytes = int64_t{32} << 20;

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

void chooseTile(Stage& stage, int64_t outputBytes) {
  int64_t weightBytes = 0;
  int64_t fewestGroups = kMostRows;
  stage.fewestRuns = kFewestRuns;
  stage.wholeRows = kWholeTiles;
  stage.forEachStep([&](const Step& step) {
    const int64_t cost = std::visit(
        c10::overloaded([](const step::Multiply& own) { return own.depth; },
                        [](const step::MultiplyWithin& own) { return own.depth; },
                        [&](const step::Best& own) {
                          const int64_t each = own.op.items ? own.depth * own.interests : 4;
                          return own.op.itemCount * each / step.width;
                        },
                        []<class Kind>(const Kind& own) -> int64_t {
                          if constexpr (requires { own.depth; }) return 4 * own.depth;
                          return requires { own.table; } ? 32 : 4;
                        }),
        step.action);
    (step.domain.hasHistory() ? stage.positionWork : stage.rowWork) +=
        step.groups * std::max<int64_t>(step.width * cost, 64);
    if (step.as<step::Recur>() != nullptr) stage.fewestRuns = kRecurringRuns;
    if (const auto* best = step.as<step::Best>(); best != nullptr && best->op.items) {
      stage.wholeRows = kPanelQueries;
      weightBytes += best->op.itemCount * best->depth * 4;
      fewestGroups = std::min(fewestGroups, step.groups);
    }
    const auto* product = step.as<step::Multiply>();
    if (product == nullptr || step.domain.hasHistory()) return;
    weightBytes += step.width * product->depth * 4;
    fewestGroups = std::min(fewestGroups, step.groups);
  });
  int64_t rows = kTileBytes / (stage.rowBytes + outputBytes + 1);
  if (weightBytes > 0) {
    const int64_t sharing =
        std::clamp(weightBytes / kWeightBytesForEachRow, kFewestRows, kMostRows);
    // More registers than weights would cost more to move than they save.
    const int64_t fitting = std::clamp(weightBytes, kFewestRows * kTileBytes / 4, kMostTileBytes) /
                            (stage.rowBytes + 1);
    rows = std::max(rows, std::min((sharing + fewestGroups - 1) / fewestGroups, fitting));
  }
  stage.tileRows = std::clamp<int64_t>(rows - (rows > stage.wholeRows ? rows % stage.wholeRows : 0),
                                       1, kMaxTileRows);
}

class StageMaker {
 public:
  StageMaker(Draft& draft, size_t histories)
      : draft_(draft),
        schedule_(draft.schedule),
        histories_(histories),
        order_(draft.steps.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    stageOf({});
  }

  void run() {
    findSlots();
    std::ranges::stable_sort(order_, {}, [&](int i) { return std::pair(slots_[i], turns_[i]); });
    groupLookups();
    for (DraftStep& step : draft_.steps) {
      for (Reference& operand : step.operands) countFromRoot(operand);
      const auto [root, column] = draft_.locate(step.result);
      step.result = root;
      step.resultColumn += column;
    }
    for (auto& [rows, boundary] : draft_.boundaries) {
      if (boundary.values.registerId != kNone) countFromRoot(boundary.values);
    }
    const std::map<Domain, Shelf> shelves = allocate();
    dropUnusedRegisters();
    for (const auto& [rows, boundary] : draft_.boundaries)
      stageOf(rows).boundaries.push_back(boundary);
    for (const int i : order_) {
      Stage& stage = stageOf(draft_.steps[i].domain);
      const Phase phase = slots_[i].second;
      (phase == Phase::Before  ? stage.before
       : phase == Phase::Along ? stage.along
                               : stage.after)
          .push_back(std::move(static_cast<Step&>(draft_.steps[i])));
    }

    for (Stage& stage : schedule_.stages) measure(stage, shelves);
  }

 private:
  // The batch of its stage, and its phase there.
  using Slot = std::pair<int, Phase>;
  // Ids come first, and then their lookups, which can so run as one.
  enum class Turn : uint8_t { Ids, Lookups, Others };

  Stage& stageOf(Domain domain) {
    const auto found = std::ranges::find(schedule_.stages, domain.batch, &Stage::batch);
    return found != schedule_.stages.end() ? *found : schedule_.stages.emplace_back(domain.batch);
  }

  // All that is computed once is ready before a batch starts, so only writers of one stage count.
  void findSlots() {
    for (const DraftStep& step : draft_.steps) {
      Slot slot{step.domain.batch, Phase::Before};
      for (const int writer : step.writers) {
        if (slots_[writer].first == slot.first && slots_[writer].second != Phase::Before)
          slot.second = Phase::After;
      }
      slots_.emplace_back(slot.first, step.domain.hasHistory() ? Phase::Along : slot.second);
    }
    for (const int i : std::views::reverse(order_)) {
      for (const int writer : draft_.steps[i].writers)
        slots_[writer] = std::min(slots_[writer], slots_[i]);
    }
    for (const int i : order_) {
      const DraftStep& step = draft_.steps[i];
      Turn turn = step.as<step::Lookup>() != nullptr                  ? Turn::Lookups
                  : draft_.registers[step.result].type != Number::F32 ? Turn::Ids
                                                                      : Turn::Others;
      for (const int writer : step.writers) {
        if (slots_[writer] == slots_[i] && turns_[writer] != Turn::Ids) turn = Turn::Others;
      }
      turns_.push_back(turn);
    }
  }

  void groupLookups() {
    step::Lookup* first = nullptr;
    for (size_t at = 0; at < order_.size(); ++at) {
      DraftStep& step = draft_.steps[order_[at]];
      auto* lookup = std::get_if<step::Lookup>(&step.action);
      const bool joins = first != nullptr && draft_.steps[order_[at - 1]].domain == step.domain &&
                         slots_[order_[at - 1]] == slots_[order_[at]];
      first = lookup == nullptr || lookup->table.type != Number::F32 ? nullptr
              : joins                                                ? first
                                                                     : lookup;
      if (first != nullptr) ++first->alongside;
    }
  }

  void countFromRoot(Reference& reference) const {
    const auto [root, column] = draft_.locate(reference.registerId);
    reference.registerId = root;
    for (int32_t& offset : reference.offsets) offset += static_cast<int32_t>(column);
  }

  // For each register in the arena, the first and the last step that needs its memory.
  std::map<int, std::pair<size_t, size_t>> lifetimes() const {
    std::map<Slot, std::pair<size_t, size_t>> spans;
    for (size_t at = 0; at < order_.size(); ++at)
      spans.try_emplace(slots_[order_[at]], at, at).first->second.second = at;
    std::map<int, std::pair<size_t, size_t>> lives;
    for (size_t at = 0, until = 0; at < order_.size(); ++at) {
      const Step& step = draft_.steps[order_[at]];
      const auto* lookup = step.as<step::Lookup>();
      until = std::max<size_t>(
          until, at + (lookup != nullptr ? std::max<int64_t>(lookup->alongside - 1, 0) : 0));
      const auto touch = [&](int id) {
        if (draft_.registers[id].home != Register::Home::Arena) return;
        // The steps along a history run again for the tile's later rows.
        const bool loops =
            slots_[order_[at]].second == Phase::Along && !draft_.registers[id].domain.hasHistory();
        const auto span = loops ? spans[slots_[order_[at]]] : std::pair(at, until);
        size_t& last = lives.try_emplace(id, span).first->second.second;
        last = std::max(last, span.second);
      };
      touch(step.result);
      for (const Reference& operand : step.operands) touch(operand.registerId);
    }
    for (const auto& [rows, boundary] : draft_.boundaries) {
      if (const auto life = lives.find(boundary.values.registerId); life != lives.end())
        life->second.second = order_.size();
    }
    return lives;
  }

  std::map<Domain, Shelf> allocate() {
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
      const int64_t unit = own.domain == Domain{} ? 64 : 8;
      const int64_t bytes = (own.width * sizeOf(own.type) + unit - 1) / unit * unit;
      if (ends) {
        shelves[own.domain].giveBack(own.index, bytes);
      } else {
        own.index = shelves[own.domain].take(bytes);
      }
    }
    return shelves;
  }

  // The rest are numbered in the order of their first use.
  void dropUnusedRegisters() {
    std::vector<int> numbers(draft_.registers.size(), kNone);
    const auto keep = [&](int& id) {
      if (numbers[id] == kNone) {
        numbers[id] = static_cast<int>(schedule_.registers.size());
        schedule_.registers.push_back(draft_.registers[id]);
      }
      id = numbers[id];
    };
    for (const int i : order_) {
      for (Reference& operand : draft_.steps[i].operands) keep(operand.registerId);
      keep(draft_.steps[i].result);
    }
    for (auto& [rows, boundary] : draft_.boundaries) {
      if (boundary.values.registerId != kNone) keep(boundary.values.registerId);
    }
  }

  void measure(Stage& stage, const std::map<Domain, Shelf>& shelves) const {
    const auto bytesOf = [&](int history) {
      const auto found = shelves.find({stage.batch, history});
      return found != shelves.end() ? found->second.size() : 0;
    };
    stage.rowBytes = bytesOf(kNone);
    for (int history = 0; history < static_cast<int>(histories_); ++history)
      stage.runBytes.push_back(bytesOf(history));
    int64_t outputBytes = 0;
    for (const Register& own : schedule_.registers) {
      if (own.home == Register::Home::Output && own.domain.batch == stage.batch)
        outputBytes += own.width * sizeOf(own.type);
    }
    chooseTile(stage, outputBytes);
  }

  Draft& draft_;
  Schedule& schedule_;
  size_t histories_;
  std::vector<int> order_;
  std::vector<Slot> slots_;
  std::vector<Turn> turns_;
};

}  // namespace

Schedule makeStages(Draft draft, size_t histories) {
  StageMaker(draft, histories).run();
  return std::move(draft.schedule);
}

}  // namespace recfuse::rows
