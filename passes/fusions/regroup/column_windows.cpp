#include "passes/fusions/regroup/column_windows.h"

#include <numeric>

namespace recfuse {
namespace {

class ColumnTracer {
 public:
  ColumnTracer(Rewriter& rewriter, Node* reader)
      : rewriter_(rewriter), facts_(rewriter.facts), reader_(reader) {}

  ColumnWindow trace(Value* tensor) {
    constexpr int kMaxSteps = 16;
    if (++steps_ <= kMaxSteps && !rewriter_.aliases.isReshaped(tensor)) {
      if (auto window = facts_.tentatively([&] { return step(tensor); })) {
        window->through.push_back(tensor->node());
        return *window;
      }
    }
    auto width = facts_.settledSize(tensor, 1);
    if (width > kMaxPlanValue) width.reset();
    return {{tensor, {.width = width.value_or(0)}}, 0, width, {}};
  }

 private:
  using Result = std::optional<ColumnWindow>;

  Result step(Value* tensor) {
    if (Node* split = unpackedFrom(tensor)) return ofPiece(split, tensor);
    Node* node = tensor->node();
    if (node->inputs().empty() || !isTensor(node->input(0))) return std::nullopt;
    if (isOp(node, "aten::slice")) return ofSlice(node);
    if (isOp(node, "aten::narrow") && isColumns(node->input(0), node->input(1), facts_)) {
      const auto start = facts_.settledInt(node->input(2));
      const auto length = facts_.settledInt(node->input(3));
      return start && length ? within(trace(node->input(0)), *start, *length) : std::nullopt;
    }
    // The others copy, and that copy would now be made later.
    if (!rewriter_.aliases.canMove(node, reader_) ||
        !rewriter_.aliases.isUnchangedBetween(tensor, node, reader_))
      return std::nullopt;
    if (const auto dtype = facts_.settledCast(node)) {
      ColumnWindow window = trace(node->input(0));
      if (window.source.spec.cast) return std::nullopt;
      window.source.spec.cast = dtype;
      return window;
    }
    return ofBroadcast(node);
  }

  static Result within(ColumnWindow window, int64_t start, int64_t length) {
    if (start < 0 || length < 0 || start > kMaxPlanValue || length > kMaxPlanValue - start)
      return std::nullopt;
    if (!window.require(start + length, false)) return std::nullopt;
    window.column += start;
    window.width = length;
    return window;
  }

  Result ofPiece(Node* split, Value* piece) {
    if ((!isSplit(split) && !isOp(split, "aten::chunk")) ||
        !isColumns(split->input(0), split->input(2), facts_))
      return std::nullopt;
    ColumnWindow window = trace(split->input(0));
    const auto widths = splitWidths(split, window.width, facts_);
    if (!widths || widths->size() != piece->node()->outputs().size() ||
        !window.require(std::reduce(widths->begin(), widths->end()), true)) {
      return std::nullopt;
    }
    window.through.push_back(split);
    const auto before = widths->begin() + static_cast<int64_t>(piece->offset());
    return within(window, std::reduce(widths->begin(), before), *before);
  }

  Result ofSlice(Node* slice) {
    Value* base = slice->input(0);
    const auto start = isNone(slice->input(2)) ? 0 : facts_.settledInt(slice->input(2));
    const auto end = isNone(slice->input(3)) ? INT64_MAX : facts_.settledInt(slice->input(3));
    if (!start || !end || constantInt(slice->input(4)) != 1) return std::nullopt;
    // x[:, a:b] first slices all the rows.
    if (constantInt(slice->input(1)) == 0)
      return *start == 0 && *end == INT64_MAX ? Result(trace(base)) : std::nullopt;
    if (!isColumns(base, slice->input(1), facts_)) return std::nullopt;
    const ColumnWindow window = trace(base);
    if (!window.width) {
      // A slice clamps where the op would raise, so the width must be guarded.
      const bool fits = *start >= 0 && *start <= *end && *end <= kMaxPlanValue &&
                        facts_.assume(atLeast(facts_.size(window.source.tensor, 1), number(*end)));
      return fits ? within(window, *start, *end - *start) : std::nullopt;
    }
    const auto clamp = [&](int64_t at) {
      return std::clamp<int64_t>(at < 0 ? at + *window.width : at, 0, *window.width);
    };
    return within(window, clamp(*start), std::max<int64_t>(clamp(*end) - clamp(*start), 0));
  }

  // The source is not traced further: one row is cheap to make, and is read many times.
  Result ofBroadcast(Node* node) {
    const bool expands = isOp(node, "aten::expand");
    if (!expands && !isOp(node, "aten::tile") && !isOp(node, "aten::repeat")) return std::nullopt;
    Value* row = node->input(0);
    const auto sizes = listElements(node->input(1));
    if (!sizes || sizes->size() != 2 || !facts_.assumeRank(row, 2)) return std::nullopt;
    const auto width = facts_.settledSize(row, 1);
    const auto across = facts_.settledInt(sizes->back());
    if (width > kMaxPlanValue ||
        (expands ? !width || (across != -1 && across != width) : across != 1))
      return std::nullopt;
    const ColumnSource spec{.width = width.value_or(0),
                            .broadcast = expands ? Broadcast::Expand : Broadcast::Tile};
    return ColumnWindow{{row, spec, sizes->front()}, 0, width, {}};
  }

  Rewriter& rewriter_;
  Facts& facts_;
  Node* reader_;
  int steps_ = 0;
};

}  // namespace

bool ColumnWindow::require(int64_t columns, bool exact) {
  if (width) return exact ? *width == columns : *width >= columns;
  source.spec.width = columns;
  source.spec.exactWidth = exact;
  if (exact) width = columns;
  return true;
}

ColumnWindow traceColumns(Value* tensor, Node* reader, Rewriter& rewriter) {
  return ColumnTracer(rewriter, reader).trace(tensor);
}

}  // namespace recfuse
