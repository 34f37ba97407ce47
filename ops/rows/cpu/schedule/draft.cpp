// Registers, and the steps that only move elements.
#include "ops/rows/cpu/schedule/draft.h"

#include <ranges>

#include "ops/core/tensors.h"

namespace recfuse::rows {
namespace {

Layout flatLike(const Layout& layout, int64_t count) {
  Layout flat{layout.registerId, layout.offset, {{{count}, count, 1}}, layout.writers};
  for (const Layout::Dimension& each : layout.dimensions) {
    if (!each.axis.isInRow()) flat.dimensions.push_back(each);
  }
  return flat;
}

}  // namespace

void DraftStep::read(const Layout& layout, c10::ArrayRef<int> outer, bool splat) {
  operands.push_back({layout.registerId, layout.offsetsOf(outer), splat, layout.positionStride()});
  writers.insert(writers.end(), layout.writers.begin(), layout.writers.end());
}

int Draft::addRegister(const Register& own) {
  registers.push_back({own});
  return static_cast<int>(registers.size()) - 1;
}

std::pair<int, int64_t> Draft::locate(int registerId) const {
  int64_t column = 0;
  for (; registers[registerId].parent != kNone; registerId = registers[registerId].parent)
    column += registers[registerId].column;
  return {registerId, column};
}

Layout Draft::fresh(Number type, Layout like, c10::ArrayRef<int> order) {
  Layout layout{addRegister({Register::Home::Arena, type, like.domain(), like.count()}), 0,
                std::move(like.dimensions)};
  for (Layout::Dimension& each : layout.dimensions) each = {each.axis, each.size};
  for (int64_t stride = 1; const int i : std::views::reverse(order))
    layout[i].stride = std::exchange(stride, stride * layout[i].size);
  return layout;
}

Layout Draft::literal(const at::Tensor& values, Layout like) {
  const Order order = like.inOrder();
  Layout layout =
      fresh(values.is_floating_point() ? Number::F32 : Number::I64, std::move(like), order);
  registers.back().home = Register::Home::Literal;
  registers.back().index = std::ssize(schedule.literals);
  registers.back().literal = bytesOf(values);
  schedule.literals.push_back(values);
  return layout;
}

Layout Draft::add(DraftStep step, Layout result) {
  if (result.count() == 0) return result;
  step.result = result.registerId;
  step.resultColumn = result.offset;
  result.writers.push_back(static_cast<int>(steps.size()));
  steps.push_back(std::move(step));
  return result;
}

Layout Draft::withOwnRows(Layout layout) const {
  const Domain held = registers[layout.registerId].domain;
  for (Layout::Dimension& each : layout.dimensions) {
    if (each.axis.isBatch ? !held.hasBatch()
                          : each.axis.history != kNone && !held.hasHistory() && each.stride == 0)
      each = {};
  }
  return layout;
}

// Groups that lie end to end become one, and short ones are gathered instead.
void Draft::addCopy(DraftStep step, std::vector<int32_t> targets, Layout& to) {
  std::vector<int32_t>& offsets = step.operands[0].offsets;
  const auto width = static_cast<int32_t>(step.width);
  const auto jumps = [&](int32_t a, int32_t b) { return b != a + width; };
  const bool isDense = std::ranges::adjacent_find(targets, jumps) == targets.end();
  for (int32_t& target : targets) target -= static_cast<int32_t>(to.offset);
  step.domain = to.domain();
  if (registers[step.operands[0].registerId].type != Number::F32 || typeOf(to) != Number::F32) {
    step.action = step::Convert{isDense ? std::vector<int32_t>() : std::move(targets)};
  } else {
    step::Copy copy;
    std::vector<int32_t> starts;
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (i == 0 || jumps(offsets[i - 1], offsets[i]) ||
          (!isDense && jumps(targets[i - 1], targets[i]))) {
        starts.push_back(offsets[i]);
        copy.lengths.push_back(0);
        if (!isDense) copy.targets.push_back(targets[i]);
      }
      copy.lengths.back() += width;
    }
    if (isDense && width == 1 && starts.size() * 3 > offsets.size()) {
      copy.lengths.clear();
    } else {
      offsets = std::move(starts);
    }
    step.width =
        std::max<int64_t>(step.groups * width / std::max<int64_t>(std::ssize(offsets), 1), 1);
    step.groups = std::ssize(offsets);
    step.action = std::move(copy);
  }
  to = add(std::move(step), std::move(to));
}

void Draft::copy(const Layout& from, Layout& to, c10::ArrayRef<int> order) {
  const auto outer =
      order.slice(0, order.size() - std::min(from.adjacentIn(order), to.adjacentIn(order)));
  DraftStep step{{.groups = to.countOf(outer), .width = to.countOf(order.slice(outer.size()))}};
  step.read(from, outer);
  addCopy(std::move(step), to.offsetsOf(outer), to);
}

// Many models cast each column of ids by itself.
bool Draft::joinEarlierCast(const Layout& from, Layout& to) {
  if (registers[from.registerId].home != Register::Home::Source || typeOf(to) != Number::I64 ||
      from.count() != 1 || to.domain().hasHistory())
    return false;
  const auto [known, added] =
      castsOfColumns_.try_emplace(from.registerId, static_cast<int>(steps.size()));
  if (added) return false;
  DraftStep& step = steps[known->second];
  if (registers[step.result].parent != kNone) return false;
  step.operands[0].offsets.push_back(static_cast<int32_t>(from.offset));
  to.registerId = step.result;
  to.offset = step.groups++;
  to.writers = {known->second};
  ++registers[step.result].width;
  return true;
}

Layout Draft::dense(const Layout& layout, c10::ArrayRef<int> order, std::optional<Number> type) {
  if (layout.isDense(order) && type.value_or(typeOf(layout)) == typeOf(layout)) return layout;
  Layout result = fresh(type.value_or(typeOf(layout)), withOwnRows(layout), order);
  if (!joinEarlierCast(layout, result)) copy(layout, result, order);
  return result.repeatedAs(layout);
}

Layout Draft::settled(const Layout& layout, int dimension) {
  const Order order = layout.inOrder();
  const size_t adjacent = layout.adjacentIn(order);
  const bool hasLongGroups =
      layout.countOf(c10::ArrayRef<int>(order).slice(order.size() - adjacent)) >= kShortGroup;
  return !layout[dimension].places || hasLongGroups ? layout : dense(layout, order);
}

// Empty unless the pieces lie alike in one register.
std::optional<Layout> Draft::joinedInPlace(const std::vector<Layout>& pieces, int dimension) const {
  const auto [root, origin] = locate(pieces[0].registerId);
  Layout whole = pieces[0];
  std::vector<int64_t> places;
  for (const Layout& piece : pieces) {
    const auto [own, column] = locate(piece.registerId);
    if (own != root) return std::nullopt;
    for (int i = 0; i < piece.rank(); ++i) {
      if (i != dimension && (piece[i].size != 1 || !piece[i].axis.isInRow()) &&
          (piece[i].stride != whole[i].stride || piece[i].places != whole[i].places))
        return std::nullopt;
    }
    for (int64_t at = 0; at < piece[dimension].size; ++at)
      places.push_back(column + piece.offset - origin - whole.offset +
                       piece[dimension].placeOf(at));
    whole.writers.insert(whole.writers.end(), piece.writers.begin(), piece.writers.end());
  }
  return whole.placed(dimension, std::move(places));
}

// For pieces that go end to end.
void Draft::fill(Layout& target, const std::vector<Layout>& pieces) {
  int64_t column = 0;
  for (const Layout& piece : pieces) {
    const Order order = piece.inOrder();
    const auto [root, start] = locate(piece.registerId);
    const DraftRegister& held = registers[root];
    const bool moves = root != target.registerId && held.home == Register::Home::Arena &&
                       held.domain == target.domain() && piece.isDense(order) &&
                       held.width == piece.count();
    Layout place = piece;
    if (moves) {
      registers[root].parent = target.registerId;
      registers[root].column = column;
    } else {
      place = fresh(typeOf(target), piece, order);
      registers.back().parent = target.registerId;
      registers.back().column = column;
      copy(piece, place, order);
    }
    target.writers.insert(target.writers.end(), place.writers.begin(), place.writers.end());
    column += piece.count();
  }
}

Layout Draft::concat(std::vector<Layout> pieces, int dimension, const Layout& whole) {
  const Order order = whole.inOrder();
  Layout shape = whole;
  shape[dimension] = {};
  for (Layout& piece : pieces) piece = piece.repeatedAs(shape);
  if (const auto view = joinedInPlace(pieces, dimension)) return settled(*view, dimension);
  Layout result = fresh(typeOf(pieces[0]), whole, order);
  if (!order.empty() && order[0] < dimension) {
    for (int64_t start = 0; const Layout& piece : pieces) {
      Layout part{result.registerId, start * result[dimension].stride, result.dimensions};
      part[dimension].size = piece[dimension].size;
      copy(piece, part, part.inOrder());
      result.writers.insert(result.writers.end(), part.writers.begin(), part.writers.end());
      start += piece[dimension].size;
    }
    return result;
  }
  // An earlier concat may have laid some side by side already.
  std::vector<Layout> adjacent;
  const auto endOf = [&](const Layout& piece, int64_t count) {
    const auto [root, column] = locate(piece.registerId);
    return std::tuple(root, column + piece.offset + count, piece.positionStride());
  };
  for (const Layout& piece : pieces) {
    Layout* last = adjacent.empty() ? nullptr : &adjacent.back();
    if (last == nullptr || !last->isDense(last->inOrder()) || !piece.isDense(piece.inOrder()) ||
        endOf(*last, last->count()) != endOf(piece, 0)) {
      adjacent.push_back(piece);
      continue;
    }
    *last = flatLike(*last, last->count() + piece.count());
    last->writers.insert(last->writers.end(), piece.writers.begin(), piece.writers.end());
  }
  fill(result, adjacent);
  return result;
}

void Draft::addOutput(const Layout& layout, int index) {
  const Order order = layout.inOrder();
  Layout target = fresh(typeOf(layout), layout, order);
  Register& own = registers.back();
  own.home = Register::Home::Output;
  own.index = index;
  if (!layout.domain().hasHistory()) return fill(target, {layout});
  for (const Layout::Dimension& each : layout.dimensions) {
    if (each.axis.history != kNone) own.times = each.axis;
  }
  DraftStep step{{.action = step::Spread{}, .domain = layout.domain(), .width = layout.count()}};
  step.read(dense(layout, order), {});
  add(std::move(step), target);
}

}  // namespace recfuse::rows
