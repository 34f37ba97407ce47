#include "ops/rows/optimize/columns.h"

namespace recfuse::rows {

std::vector<WeightMatrix::Term> termsOf(const std::vector<Column>& columns) {
  std::vector<WeightMatrix::Term> terms;
  for (int64_t row = 0; row < std::ssize(columns); ++row) {
    for (const WeightMatrix::Term& term : columns[row].terms)
      terms.push_back({row, term.from, term.sign});
  }
  return terms;
}

const std::vector<ValueId>& ColumnFinder::piecesOf(ValueId id) {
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
std::vector<ValueId> ColumnFinder::reshapedPieces(const Value& reshape) {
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

std::vector<Column> ColumnFinder::columnsOf(ValueId id) {
  std::vector<Column> columns;
  for (const ValueId piece : piecesOf(id)) {
    for (int64_t i = 0; i < to_[piece].axes.back().width; ++i) columns.push_back({piece, i});
  }
  return columns;
}

ValueId ColumnFinder::joined(const std::vector<Column>& columns) {
  std::vector<std::pair<ValueId, std::vector<int64_t>>> picks;
  for (const Column& column : columns) {
    if (picks.empty() || picks.back().first != column.piece) picks.push_back({column.piece, {}});
    picks.back().second.push_back(column.index);
  }
  const auto [known, added] = joined_.try_emplace(picks);
  if (!added) return known->second;
  const int last = to_[columns[0].piece].rank() - 1;
  std::vector<ValueId> pieces;
  for (const auto& [piece, positions] : picks) pieces.push_back(to_.pick(piece, {last, positions}));
  return known->second = to_.concat(pieces, last);
}

const Column& ColumnFinder::operandOf(const Column& ofMap, size_t operand) {
  const ValueId id = to_[ofMap.piece].inputs[operand];
  if (!operands_.contains(id)) operands_[id] = columnsOf(id);
  return operands_[id][to_[id].axes.back().isOne() ? 0 : ofMap.index];
}

}  // namespace recfuse::rows
