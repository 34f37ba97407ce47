#include "ops/lowering/steps.h"

#include <ATen/ops/scalar_tensor.h>

#include <numeric>

namespace recfuse::rows {
namespace {

// Shorter runs than this cost more to visit than to copy together.
constexpr int64_t kShortRun = 8;

bool areSplats(const Places& places, int64_t width) {
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] != places[i - i % width]) return false;
  }
  return true;
}

// The largest product of the last sizes that `fits`.
template <class Fits>
int64_t widestRun(c10::IntArrayRef sizes, const Fits& fits) {
  int64_t width = 1;
  for (auto size = sizes.rbegin(); size != sizes.rend() && fits(width * *size); ++size)
    width *= *size;
  return width;
}

// The order of dimensions in which the rows' own neighbours come last, as after a transpose.
std::vector<int64_t> orderInMemory(const Draft& draft, const Rows& rows) {
  std::vector<int64_t> order(rows.rank());
  std::iota(order.begin(), order.end(), 0);
  const Place* first = rows.places.const_data_ptr<Place>();
  std::ranges::stable_partition(order, [&](int64_t i) {
    return rows.sizes[i].fixed == 1 ||
           draft.locate(first[rows.places.stride(i)]).column != draft.locate(*first).column + 1;
  });
  return order;
}

Rows reducedWithinRows(Draft& draft, Operation operation, const Rows& rows,
                       const std::vector<int64_t>& dimensions) {
  std::vector<int64_t> order(rows.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order,
                                [&](int64_t i) { return std::ranges::count(dimensions, i) == 0; });
  std::vector<Extent> sizes = rows.sizes;
  int64_t depth = 1;
  for (const int64_t i : dimensions) depth *= std::exchange(sizes[i].fixed, 1);
  if (depth == 1) return rows;

  const Rows united = permuted(rowsAt(rows.sizes, draft.unite(rows.flat())), order);
  const int64_t count = rows.places.numel() / depth;
  const auto byGroups = [&](int64_t width) {
    return Rows{{}, united.places.reshape({-1, width, depth}).transpose(1, 2)}.flat();
  };
  const int64_t width =
      widestRun(united.places.sizes().slice(0, order.size() - dimensions.size()),
                [&](int64_t each) { return draft.areRuns(byGroups(each), each); });
  DraftStep step{{.operation = operation, .domain = draft.domainOf(united.flat()), .depth = depth}};
  const bool anyOrder = operation != Operation::AddInOrder && operation != Operation::FirstMax;
  if (anyOrder && width < kShortRun && depth > width) {
    step.action = Action::ReduceAdjacent;
    step.groups = count;
    draft.read(step, draft.inRuns(united.flat(), depth), depth);
  } else {
    step.action = Action::ReduceGroups;
    step.groups = count / width;
    step.width = width;
    draft.read(step, byGroups(width), width);
  }
  return draft.rowsOf(draft.add(std::move(step), Storage::F32), sizes);
}

}  // namespace

Rows converted(Draft& draft, const Rows& rows, Storage storage) {
  if (draft.storageOf(rows) == storage) return rows;
  const Places places = draft.unite(rows.flat());
  DraftStep step{
      {.action = Action::Convert, .domain = draft.domainOf(places), .groups = std::ssize(places)}};
  draft.read(step, places, 1);
  return draft.rowsOf(draft.add(std::move(step), storage), rows.sizes);
}

Rows mapped(Draft& draft, Operation operation, std::vector<Rows> operands) {
  broadcast(draft, operands);
  for (Rows& operand : operands) {
    const Places places = operand.flat();
    if (!draft.areRuns(places, 1)) operand = rowsAt(operand.sizes, draft.unite(places));
  }
  const Rows& lead = *std::ranges::max_element(operands, {}, [&](const Rows& operand) {
    return draft.registers[draft.locate(*operand.places.const_data_ptr<Place>()).root].width;
  });
  const std::vector<int64_t> order = orderInMemory(draft, lead);
  const Rows shape = permuted(lead, order);
  auto all =
      c10::fmap(operands, [&](const Rows& operand) { return permuted(operand, order).flat(); });
  const auto isRegular = [&](const Places& places, int64_t width) {
    return areSplats(places, width) || draft.areRuns(places, width);
  };
  int64_t width = widestRun(shape.places.sizes(), [&](int64_t each) {
    return std::ranges::all_of(all, [&](const Places& places) { return isRegular(places, each); });
  });
  const int64_t count = shape.places.numel();
  if (width < kShortRun && count > 4 * width) width = count;

  const Storage storage = draft.storageOf(lead);
  DraftStep step{{.action = storage == Storage::F32 ? Action::Map : Action::MapIntegers,
                  .operation = operation,
                  .groups = count / width,
                  .width = width}};
  for (Places& places : all) {
    TORCH_INTERNAL_ASSERT(draft.registers[registerOf(places[0])].storage == storage);
    if (!isRegular(places, width)) places = draft.adjoin(places);
    step.domain = join(step.domain, draft.domainOf(places));
    draft.read(step, places, width, areSplats(places, width));
  }
  std::vector<int64_t> back(order.size());
  for (size_t i = 0; i < order.size(); ++i) back[order[i]] = static_cast<int64_t>(i);
  return permuted(draft.rowsOf(draft.add(std::move(step), storage), shape.sizes), back);
}

Rows reduced(Draft& draft, Operation operation, const Rows& rows,
             const std::vector<int64_t>& dimensions) {
  std::optional<int64_t> steps;
  for (const int64_t i : dimensions) {
    require(!rows.sizes.at(i).batch, "it mixes the rows of the batch");
    if (!rows.sizes[i].isFixed()) steps = i;
  }
  Rows result = reducedWithinRows(draft, operation, rows, dimensions);
  if (!steps) return result;
  const Domain rest{draft.domainOf(result.flat()).batch};
  DraftStep step{{.action = Action::ReduceSteps,
                  .operation = operation,
                  .domain = {rest.batch, draft.current(rows.sizes[*steps]).axis},
                  .width = result.places.numel()}};
  draft.read(step, draft.adjoin(result.flat(), step.domain), step.width);
  result.sizes[*steps] = {};
  return draft.rowsOf(draft.add(std::move(step), Storage::F32, rest), result.sizes);
}

Rows valueOfSize(Draft& draft, Extent size) {
  Rows value = draft.literal(at::scalar_tensor(size.fixed, c10::kLong));
  const auto times = [&](int axis) {
    const int own = draft.addRegister({Register::Home::Size, Storage::I64, {}, 1, axis});
    value = mapped(draft, Operation::Mul, {value, draft.rowsOf(own, {})});
  };
  if (size.batch) times(kNoAxis);
  if (size.axis != kNoAxis) times(draft.current(size).axis);
  return value;
}

}  // namespace recfuse::rows
