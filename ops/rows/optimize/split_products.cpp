// Before:  y = product(concat(user, item), w)
// After:   y = product(item, w[items' rows]) + product(user, w[user's rows])
// When:    some columns repeat along axes that others have. A mask may multiply the concat.
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>

#include "ops/rows/optimize/columns.h"
#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

// Fewer repeated columns than this are not worth a product of their own.
constexpr size_t kFewestShared = 8;
// Under a mask, which their product must then be multiplied by.
constexpr size_t kFewestMasked = 32;

// Which of the axes before the last a value has. It is never less than a part of it.
using Pattern = uint64_t;

bool isInteger(Number type) {
  return type == Number::U8 || type == Number::I32 || type == Number::I64;
}

bool contains(Pattern whole, Pattern part) { return (part & ~whole) == 0; }

// Where a is near b, the terms of w * a - w * b cancel. That costs little precision only if terms
// about as large were there before, for each output.
bool keepsPrecision(const at::Tensor& matrix, int64_t difference, int64_t a, int64_t b) {
  constexpr double kMostForOne = 32;
  constexpr double kMostForAll = 2;
  const auto weights = matrix.accessor<const float, 2>();
  double moved = 0;
  double there = 0;
  for (int64_t output = 0; output < matrix.size(1); ++output) {
    const double own = std::abs(weights[difference][output]);
    const double others = std::abs(weights[a][output]) + std::abs(weights[b][output]);
    if (own > kMostForOne * others) return false;
    moved += own * own;
    there += others * others;
  }
  return std::isfinite(there) && moved <= kMostForAll * kMostForAll * there;
}

class ProductSplitter : ColumnFinder {
 public:
  ProductSplitter(Program& to, const OptimizeSettings& settings)
      : ColumnFinder(to), settings_(settings) {}

  ValueId split(const Value& product) {
    const Pattern whole = patternOf(product.inputs[0]);
    const auto [input, mask] = withoutMask(product.inputs[0]);
    const std::vector<ValueId>& pieces = piecesOf(input);
    if (std::ranges::all_of(pieces, [&](ValueId piece) { return patternOf(piece) == whole; }))
      return to_.add(product);
    std::vector<Column> columns = columnsOf(input);
    std::map<Pattern, size_t> counts;
    for (int64_t row = 0; Column& column : columns) {
      column.terms = {{0, row++, 1}};
      ++counts[patternOf(column.piece)];
    }
    const size_t fewest = mask != kNone ? kFewestMasked : kFewestShared;
    const auto partOf = [&](ValueId piece) {
      return counts[patternOf(piece)] < fewest ? whole : patternOf(piece);
    };
    if (std::ranges::all_of(pieces, [&](ValueId piece) { return partOf(piece) == whole; }))
      return to_.add(product);
    distributeDifferences(columns, product.as<op::Product>()->matrix);
    std::map<Pattern, std::vector<Column>> parts;
    for (Column& column : columns) parts[partOf(column.piece)].push_back(std::move(column));

    // Sums that no later part has taken in yet.
    std::vector<ValueId> sums(product.inputs.begin() + 1, product.inputs.end());
    for (const auto& [pattern, own] : parts) {
      const ValueId all = joined(own);
      if (mask == kNone || pattern == whole) {
        sums.push_back(multiply(product, own,
                                mask != kNone ? to_.map(Operation::Mul, {all, mask}) : all, sums));
      } else {
        std::vector<ValueId> none;
        sums.push_back(masked(multiply(product, own, all, none), all, mask));
      }
    }
    for (size_t i = 1; i < sums.size(); ++i) sums[0] = to_.map(Operation::Add, {sums[0], sums[i]});
    return to_.repeat(sums[0], product.axes);
  }

 private:
  Pattern patternOf(ValueId id) const {
    Pattern pattern = 0;
    for (int i = 0; i + 1 < to_[id].rank(); ++i)
      pattern = pattern * 2 + (to_[id].axes[i].isOne() ? 0 : 1);
    return pattern;
  }

  // What integers multiply, one for each row, and those. Else the value and kNone.
  std::pair<ValueId, ValueId> withoutMask(ValueId id) const {
    const auto* map = to_[id].as<op::Map>();
    for (size_t i = 0; map != nullptr && map->operation == Operation::Mul && i < 2; ++i) {
      const ValueId mask = to_[id].inputs[i];
      ValueId shown = mask;
      while (to_[shown].is<op::Reshape, op::Transpose>()) shown = to_[shown].inputs[0];
      const bool isWhole = to_[shown].is<op::Cast>() && isInteger(to_[to_[shown].inputs[0]].type);
      if (isWhole && to_[mask].axes.back().isOne()) return {to_[id].inputs[1 - i], mask};
    }
    return {id, kNone};
  }

  // A mask of 0 hides a product that overflows, but no NaN or infinity among its columns.
  ValueId masked(ValueId product, ValueId columns, ValueId mask) {
    const int rank = to_[columns].rank();
    const ValueId zero = to_.arranged(to_.add({op::Literal{at::zeros({}, c10::kFloat)}}), {}, rank);
    Axes axes = to_[columns].axes;
    axes.back() = {};
    const ValueId hidden = to_.add({op::Reduce{Operation::Add, {rank - 1}},
                                    {to_.map(Operation::Mul, {columns, zero})},
                                    Number::F32,
                                    axes});
    return to_.map(Operation::Where, {mask, to_.map(Operation::Mul, {product, mask}), hidden});
  }

  // In concat(a, b, a - b) @ w, the weights of the difference can go to a and to b. That pays if
  // one of them has fewer rows.
  void distributeDifferences(std::vector<Column>& columns, const WeightMatrix& matrix) {
    const at::Tensor weights = matrix.merged(settings_.weightsOf());
    std::map<std::pair<ValueId, int64_t>, Column*> byPlace;
    for (Column& column : columns) byPlace[{column.piece, column.index}] = &column;
    for (Column& column : columns) {
      const auto* map = to_[column.piece].as<op::Map>();
      if (map == nullptr || map->operation != Operation::Sub || column.terms.size() != 1) continue;
      const auto operand = [&](size_t i) -> Column* {
        const Column& own = operandOf(column, i);
        const auto found = byPlace.find({own.piece, own.index});
        return found != byPlace.end() && !found->second->terms.empty() ? found->second : nullptr;
      };
      Column* plus = operand(0);
      Column* minus = operand(1);
      const int64_t row = column.terms[0].from;
      if (plus == nullptr || minus == nullptr ||
          patternOf(plus->piece) == patternOf(minus->piece) ||
          !keepsPrecision(weights, row, plus->terms[0].from, minus->terms[0].from))
        continue;
      plus->terms.push_back({0, row, 1});
      minus->terms.push_back({0, row, -1});
      column.terms.clear();
    }
    std::erase_if(columns, [](const Column& column) { return column.terms.empty(); });
  }

  // It takes in up to two of the sums, if it has their rows.
  ValueId multiply(const Value& whole, const std::vector<Column>& columns, ValueId input,
                   std::vector<ValueId>& sums) {
    op::Product product = *whole.as<op::Product>();
    product.matrix.terms = termsOf(columns);
    std::vector inputs{input};
    std::erase_if(sums, [&](ValueId sum) {
      const bool takes = inputs.size() < 3 && contains(patternOf(inputs[0]), patternOf(sum));
      if (takes) inputs.push_back(sum);
      return takes;
    });
    Axes axes = to_[inputs[0]].axes;
    axes.back() = whole.axes.back();
    return to_.add({std::move(product), std::move(inputs), Number::F32, std::move(axes)});
  }

  const OptimizeSettings& settings_;
};

}  // namespace

Program splitProducts(const Program& program, const OptimizeSettings& settings) {
  std::optional<ProductSplitter> splitter;
  return rebuilt(program, [&](Program& to, Value value, ValueId /*id*/) {
    if (!splitter) splitter.emplace(to, settings);
    return value.is<op::Product>() ? splitter->split(value) : to.add(std::move(value));
  });
}

}  // namespace recfuse::rows
