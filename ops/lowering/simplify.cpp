#include <functional>
#include <ranges>

#include "ops/lowering/schedule.h"

namespace recfuse::rows {
namespace {

// Which rows of a register anything needs.
struct Demand {
  enum class Kind : uint8_t { None, Masked, All };
  Kind kind = Kind::None;
  Place mask = 0;
  bool neededIf = true;

  bool operator==(const Demand&) const = default;
  void add(const Demand& other) {
    *this = kind == Kind::None || *this == other ? other : Demand{Kind::All};
  }
};

class Simplifier {
 public:
  explicit Simplifier(Draft& draft)
      : draft_(draft), demands_(draft.registers.size()), readers_(draft.registers.size()) {}

  void findDemands() {
    for (const DraftStep& step : std::views::reverse(draft_.steps)) {
      // A lookup raises for a bad id, whether or not its rows are needed.
      const int root = draft_.locate(Place{step.result} << 32).root;
      if (step.table.source >= 0 || draft_.registers[root].home == Register::Home::Output) {
        demands_[step.result] = {Demand::Kind::All};
        ++readers_[step.result];
      }
      for (size_t i = 0; isLive(step) && i < step.reads.size(); ++i) {
        for (const int read : step.reads[i]) {
          const bool sameRows =
              draft_.registers[read].domain == draft_.registers[step.result].domain;
          demands_[read].add(sameRows ? demandOn(step, i) : Demand{Demand::Kind::All});
          ++readers_[read];
        }
      }
    }
  }

  void foldIntoProducts() {
    for (DraftStep& step : draft_.steps) {
      if (!isLive(step) || step.action != Action::Map || step.reads[0].size() != 1) continue;
      const int read = step.reads[0][0];
      const int writer = draft_.registers[read].writer;
      if (writer < 0 || readers_[read] != 1 || !takesIn(draft_.steps[writer], step)) continue;
      draft_.steps[writer].result = std::exchange(step.result, read);
      draft_.registers[draft_.steps[writer].result].writer = writer;
      demands_[read] = {};
    }
  }

  void maskProducts() {
    for (DraftStep& step : draft_.steps) {
      const Demand& demand = demands_[step.result];
      if (step.action != Action::Multiply || demand.kind != Demand::Kind::Masked) continue;
      draft_.read(step, {demand.mask}, 1);
      step.mask = step.operands.back();
      step.operands.pop_back();
      step.neededIf = demand.neededIf;
    }
  }

  // A model may make its mask after the products that it hides.
  std::vector<int> order() const {
    std::vector<int> order;
    std::vector<bool> placed(draft_.steps.size());
    const std::function<void(int)> place = [&](int index) {
      if (index < 0 || placed[index]) return;
      placed[index] = true;
      for (const std::vector<int>& reads : draft_.steps[index].reads) {
        for (const int read : reads) place(draft_.registers[read].writer);
      }
      order.push_back(index);
    };
    // Ids come first, and then their lookups, which can so run as one.
    for (const Action last : {Action::Convert, Action::Lookup, Action::Map}) {
      for (int i = 0; i < std::ssize(draft_.steps); ++i) {
        if (isLive(draft_.steps[i]) &&
            (last == Action::Map || isEarly(draft_.steps[i], last, placed)))
          place(i);
      }
    }
    return order;
  }

 private:
  bool isLive(const Step& step) const { return demands_[step.result].kind != Demand::Kind::None; }

  bool isEarly(const DraftStep& step, Action kind, const std::vector<bool>& placed) const {
    const auto isThere = [&](int read) {
      return draft_.registers[read].writer < 0 || placed[draft_.registers[read].writer];
    };
    return (step.action == kind ||
            (kind == Action::Convert && step.action == Action::MapIntegers)) &&
           std::ranges::all_of(step.reads, [&](const std::vector<int>& reads) {
             return std::ranges::all_of(reads, isThere);
           });
  }

  Demand demandOn(const DraftStep& step, size_t operand) const {
    if (step.action != Action::Map || step.operation != Operation::Where || operand == 0)
      return demands_[step.result];
    const Reference& test = step.operands[0];
    const bool hidesWholeRows =
        test.splat && std::ranges::count(test.offsets, test.offsets[0]) == step.groups;
    if (!hidesWholeRows) return demands_[step.result];
    return {Demand::Kind::Masked, (Place{test.registerId} << 32) + test.offsets[0], operand == 1};
  }

  bool takesIn(DraftStep& product, const DraftStep& next) const {
    const Reference& in = next.operands[0];
    if (product.action != Action::Multiply || product.relu || next.domain != product.domain ||
        next.groups * next.width != product.groups * product.width || (in.splat && next.width > 1))
      return false;
    for (int64_t group = 0; group < next.groups; ++group) {
      if (in.offsets[group] != group * next.width) return false;
    }
    if (next.operation == Operation::Relu) return product.relu = true;
    if (next.operation != Operation::MulAdd || product.normalization >= 0) return false;
    // Only batch norm reads packs as registers.
    const Register& scale = draft_.registers[next.operands[1].registerId];
    if (scale.home != Register::Home::Pack || scale.width != product.width ||
        next.width != scale.width || (next.operands[1].splat && next.width > 1) ||
        std::ranges::count(next.operands[1].offsets, 0) != next.groups)
      return false;
    product.normalization = static_cast<int>(scale.index);
    return true;
  }

  Draft& draft_;
  std::vector<Demand> demands_;
  std::vector<int> readers_;
};

}  // namespace

std::vector<int> simplify(Draft& draft, bool skipsMaskedRows) {
  Simplifier simplifier(draft);
  simplifier.findDemands();
  simplifier.foldIntoProducts();
  if (skipsMaskedRows) simplifier.maskProducts();
  return simplifier.order();
}

}  // namespace recfuse::rows
