// Before:  y = product(concat(clicks, item * clicks), w)
// After:   y = product(clicks, w, with the factors item)
// When:    the clicks have a history, and the item has none. For each row of the batch, a kernel
//          adds the item times some of the weights to the others, and multiplies half as much.
#include "ops/rows/optimize/columns.h"
#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

// For the factors, and for the outputs.
constexpr int64_t kFewestColumns = 8;
// The factors spare at least one column in so many.
constexpr int64_t kOneIn = 4;
// A wider layer is left to be rounded, though with AVX2 alone that is no faster.
constexpr int64_t kWidestBesidePrecision = 64;

bool hasHistory(const Value& value) {
  return std::ranges::any_of(value.axes, [](const Axis& axis) { return axis.history != kNone; });
}

// With no axis in the row but its columns.
bool hasRowForEachRun(const Value& value) {
  return value.hasBatch() && hasHistory(value) &&
         std::all_of(value.axes.begin(), value.axes.end() - 1,
                     [](const Axis& axis) { return axis.isOne() || !axis.isInRow(); });
}

class FactorFolder : ColumnFinder {
 public:
  using ColumnFinder::ColumnFinder;

  void fold(ValueId id) {
    Value value = to_[id];
    auto& product = std::get<op::Product>(value.op);
    std::vector<Column> columns = columnsOf(value.inputs[0]);
    for (const WeightMatrix::Term& term : product.matrix.terms)
      columns[term.row].terms.push_back(term);
    for (int64_t row = 0; product.matrix.terms.empty() && row < std::ssize(columns); ++row)
      columns[row].terms = {{row, row, 1}};

    std::map<std::pair<ValueId, int64_t>, size_t> places;
    for (size_t i = 0; i < columns.size(); ++i) places[{columns[i].piece, columns[i].index}] = i;
    std::vector<bool> isPaired(columns.size());
    std::vector<Column> plain;
    std::vector<Column> scaled;
    std::vector<Column> factors;
    for (size_t i = 0; i < columns.size(); ++i) {
      const std::optional<size_t> side = sideOfFactor(columns[i].piece);
      if (!side || isPaired[i]) continue;
      const Column& other = operandOf(columns[i], 1 - *side);
      const auto found = places.find({other.piece, other.index});
      if (found == places.end() || isPaired[found->second]) continue;
      isPaired[i] = isPaired[found->second] = true;
      plain.push_back(columns[found->second]);
      scaled.push_back(columns[i]);
      factors.push_back(operandOf(columns[i], *side));
    }
    if (std::ssize(factors) < kFewestColumns || factors.size() * kOneIn < columns.size()) return;
    for (size_t i = 0; i < columns.size(); ++i) {
      if (!isPaired[i]) plain.push_back(columns[i]);
    }
    const ValueId joinedFactors = joined(factors);
    if (!to_[joinedFactors].hasBatch()) return;
    product.hasFactors = true;
    value.inputs[0] = joined(plain);
    value.inputs.insert(value.inputs.end() - (product.neededIf ? 1 : 0), joinedFactors);
    plain.insert(plain.end(), scaled.begin(), scaled.end());
    product.matrix.terms = termsOf(plain);
    to_.values[id] = std::move(value);
  }

 private:
  // Of a multiplication, the operand that is the same in all positions.
  std::optional<size_t> sideOfFactor(ValueId piece) const {
    const Value& value = to_[piece];
    const auto* map = value.as<op::Map>();
    if (map == nullptr || map->operation != Operation::Mul || !hasHistory(value))
      return std::nullopt;
    for (const size_t i : {0, 1}) {
      if (!hasHistory(to_[value.inputs[i]])) return i;
    }
    return std::nullopt;
  }
};

}  // namespace

void foldFactors(Program& program, const OptimizeSettings& settings) {
  FactorFolder folder(program);
  for (ValueId id = 0, end = program.size(); id < end; ++id) {
    const Value& value = program[id];
    if (value.is<op::Product>() && hasRowForEachRun(value) &&
        value.inputs.size() < op::Product::kMostInputs &&
        value.axes.back().width >= kFewestColumns &&
        (!settings.approximates || value.axes.back().width <= kWidestBesidePrecision) &&
        program[value.inputs[0]].axes.back().width <= op::Product::kDeepestWithFactors)
      folder.fold(id);
  }
}

}  // namespace recfuse::rows
