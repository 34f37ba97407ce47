// Before:  y = product(concat(user, item), w)
// After:   y = product(item, w[items' rows]) + product(user, w[user's rows])
// When:    some columns repeat along axes that others have.
#include <algorithm>
#include <map>

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

// Fewer repeated columns than this are not worth a product of their own.
constexpr size_t kFewestShared = 8;

using Term = WeightMatrix::Term;

// A column of the left operand, with the rows of the weights that it is multiplied by.
struct Column {
  ValueId piece;
  int64_t index;
  std::vector<Term> terms;
};

// Which of the axes before the last a value has. It is never less than a part of it.
using Pattern = uint64_t;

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

class ProductSplitter {
 public:
  ProductSplitter(Program& to, const OptimizeSettings& settings) : to_(to), settings_(settings) {}

  ValueId split(const Value& product) {
    const Pattern whole = patternOf(product.inputs[0]);
    const std::vector<ValueId>& pieces = piecesOf(product.inputs[0]);
    if (std::ranges::all_of(pieces, [&](ValueId piece) { return patternOf(piece) == whole; }))
      return to_.add(product);
    std::vector<Column> columns = columnsOf(product.inputs[0]);
    std::map<Pattern, size_t> counts;
    for (int64_t row = 0; Column& column : columns) {
      column.terms = {{0, row++, 1}};
      ++counts[patternOf(column.piece)];
    }
    const auto partOf = [&](ValueId piece) {
      return counts[patternOf(piece)] < kFewestShared ? whole : patternOf(piece);
    };
    if (std::ranges::all_of(pieces, [&](ValueId piece) { return partOf(piece) == whole; }))
      return to_.add(product);
    distributeDifferences(columns, product.as<op::Product>()->matrix);
    std::map<Pattern, std::vector<Column>> parts;
    for (Column& column : columns) parts[partOf(column.piece)].push_back(std::move(column));

    // Sums that no later part has taken in yet.
    std::vector<ValueId> sums(product.inputs.begin() + 1, product.inputs.end());
    for (const auto& part : parts) sums.push_back(multiply(product, part.second, sums));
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

  // The value is these side by side, along its last axis.
  const std::vector<ValueId>& piecesOf(ValueId id) {
    if (const auto known = pieces_.find(id); known != pieces_.end()) return known->second;
    const Value value = to_[id];
    const auto* concat = value.as<op::Concat>();
    std::vector<ValueId> all;
    for (const ValueId piece : concat != nullptr && concat->axis == value.rank() - 1 ? value.inputs
                               : value.is<op::Reshape>() ? reshapedPieces(value)
                                                         : std::vector<ValueId>()) {
      const std::vector<ValueId>& own = piecesOf(piece);
      all.insert(all.end(), own.begin(), own.end());
    }
    const auto isFixed = [&](ValueId piece) { return to_[piece].axes.back().isFixed(); };
    return pieces_[id] = !all.empty() && std::ranges::all_of(all, isFixed) ? all : std::vector{id};
  }

  // For a concat along the first of the axes that a reshape merges into its last. Else none.
  std::vector<ValueId> reshapedPieces(const Value& reshape) {
    const Value whole = to_[reshape.inputs[0]];
    const auto* concat = whole.as<op::Concat>();
    const std::vector<Regrouping> groups = regroupingsOf(whole.axes, reshape.axes);
    if (concat == nullptr || groups.empty() || groups.back().from != concat->axis ||
        groups.back().to != reshape.rank() - 1)
      return {};
    const std::vector<AxisUse> uses = usesOf(to_, reshape, 0);
    std::vector<ValueId> pieces;
    for (const ValueId piece : whole.inputs) {
      Axes from = to_[piece].axes;
      Axes axes = reshape.axes;
      if (!from[concat->axis].isFixed()) return {};
      axes.back() = {};
      for (int i = 0; i < whole.rank(); ++i) {
        if (i != concat->axis && uses[i].kind != AxisUse::Kind::Each) from[i] = whole.axes[i];
        if (i >= concat->axis) {
          axes.back().width *= from[i].width;
        } else if (uses[i].result != kNone) {
          axes[uses[i].result] = from[i];
        }
      }
      pieces.push_back(to_.reshape(to_.repeat(piece, from), axes));
    }
    return pieces;
  }

  std::vector<Column> columnsOf(ValueId id) {
    std::vector<Column> columns;
    for (const ValueId piece : piecesOf(id)) {
      for (int64_t i = 0; i < to_[piece].axes.back().width; ++i) columns.push_back({piece, i});
    }
    return columns;
  }

  // In concat(a, b, a - b) @ w, the weights of the difference can go to a and to b. That pays if
  // one of them has fewer rows.
  void distributeDifferences(std::vector<Column>& columns, const WeightMatrix& matrix) {
    const at::Tensor weights = matrix.merged(settings_.weightsOf());
    std::map<std::pair<ValueId, int64_t>, Column*> byPlace;
    for (Column& column : columns) byPlace[{column.piece, column.index}] = &column;
    std::map<ValueId, std::vector<Column>> operands;
    for (Column& column : columns) {
      const auto* map = to_[column.piece].as<op::Map>();
      if (map == nullptr || map->operation != Operation::Sub || column.terms.size() != 1) continue;
      const auto operand = [&](size_t i) -> Column* {
        const ValueId id = to_[column.piece].inputs[i];
        if (!operands.contains(id)) operands[id] = columnsOf(id);
        const Column& own = operands[id][to_[id].axes.back().isOne() ? 0 : column.index];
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

  // Several products often read the same columns.
  ValueId joined(const std::vector<Column>& columns) {
    std::vector<std::pair<ValueId, std::vector<int64_t>>> picks;
    for (const Column& column : columns) {
      if (picks.empty() || picks.back().first != column.piece) picks.push_back({column.piece, {}});
      picks.back().second.push_back(column.index);
    }
    const auto [known, added] = joined_.try_emplace(picks);
    if (!added) return known->second;
    const int last = to_[columns[0].piece].rank() - 1;
    std::vector<ValueId> pieces;
    for (const auto& [piece, positions] : picks)
      pieces.push_back(to_.pick(piece, {last, positions}));
    return known->second = to_.concat(pieces, last);
  }

  // It takes in up to two of the sums, if it has their rows.
  ValueId multiply(const Value& whole, const std::vector<Column>& columns,
                   std::vector<ValueId>& sums) {
    op::Product product = *whole.as<op::Product>();
    for (int64_t row = 0; row < std::ssize(columns); ++row) {
      for (const Term& term : columns[row].terms)
        product.matrix.terms.push_back({row, term.from, term.sign});
    }
    std::vector inputs{joined(columns)};
    std::erase_if(sums, [&](ValueId sum) {
      const bool takes = inputs.size() < 3 && contains(patternOf(inputs[0]), patternOf(sum));
      if (takes) inputs.push_back(sum);
      return takes;
    });
    Axes axes = to_[inputs[0]].axes;
    axes.back() = whole.axes.back();
    return to_.add({std::move(product), std::move(inputs), Number::F32, std::move(axes)});
  }

  Program& to_;
  const OptimizeSettings& settings_;
  std::map<ValueId, std::vector<ValueId>> pieces_;
  std::map<std::vector<std::pair<ValueId, std::vector<int64_t>>>, ValueId> joined_;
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
