// Ops that show, repeat, fill or measure.
#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

// Ids that may be jagged.
bool isWholeVector(const Tracked& value) {
  return value.as<Whole>() != nullptr && value.tensor().dim() == 1;
}

Results keep(Call& call) { return call[0]; }

Results importCast(Call& call) {
  const Tracked& self = call[0];
  const bool keepsValue =
      self.dtype() == call.dtype() || (self.dtype() == c10::kInt && call.dtype() == c10::kLong);
  if (keepsValue || (self.as<Scan>() != nullptr && isIndexType(call.dtype()))) return self;
  return call.to.cast(call.view(0), self.dtype(), call.dtype());
}

// These two take no more than the sizes of a tensor, so its first need be no batch.
std::vector<Extent> integersOfShape(const Call& call, const Tracked& value) {
  value.tensor();
  const auto* whole = value.as<Whole>();
  if (whole == nullptr) return call.to.viewOf(value).sizes;
  auto all =
      c10::fmap(call.to.expected(*whole).sizes, [](const Axis& axis) { return Extent{axis}; });
  if (!whole->copies.isOne()) all[0].insert(all[0].begin(), whole->copies);
  return all;
}

std::vector<Extent> shapeOf(const Call& call, const Tracked& value) {
  return c10::fmap(integersOfShape(call, value),
                   [&](const Extent& size) { return call.size({{}, size}); });
}

Results importReshape(Call& call) {
  const auto isRest = [](const Tracked& size) { return size.isKnown() && size.twin.toInt() == -1; };
  if (isWholeVector(call[0]) && call.items(1).size() == 1 && isRest(call.items(1)[0]))
    return call[0];
  const View view = call.view(0);
  return call.to.reshaped(view, call.sizes(1));
}

Results importReshapeAs(Call& call) {
  const View view = call.view(0);
  return call.to.reshaped(view, shapeOf(call, call[1]));
}

Results importUnflatten(Call& call) {
  const View view = call.view(0);
  const std::vector<Extent> parts = call.sizes(2);
  const int64_t dimension = call.dimension("dim", view.rank());
  std::vector<Extent> sizes = view.sizes;
  const std::vector<Extent> split = call.to.split(sizes[dimension], parts);
  sizes.insert(sizes.erase(sizes.begin() + dimension), split.begin(), split.end());
  return call.to.regrouped(view, sizes);
}

Results importFlatten(Call& call) {
  if (isWholeVector(call[0])) return call[0];
  const View view = call.view(0);
  const int64_t rank = std::max<int64_t>(view.rank(), 1);
  return call.to.flattened(view, call.dimension("start_dim", rank),
                           call.dimension("end_dim", rank));
}

Results importSqueeze(Call& call) {
  View view = call.view(0);
  require(call.given("dim") == nullptr || !call[1].twin.isList() || !call.items(1).empty(),
          "it names no dimension");
  std::vector<int64_t> dimensions = call.dimensions("dim", view.rank());
  std::ranges::sort(dimensions, std::greater());
  for (const int64_t i : dimensions) {
    if (call.to.isOne(view.sizes[i])) {
      view = call.to.squeezed(view, i);
    } else {
      call.to.sizes.restrict(call.to.sizes.product(view.sizes[i]), {.mayBeOne = false});
    }
  }
  return view;
}

Results importUnsqueeze(Call& call) {
  const View view = call.view(0);
  return call.to.unsqueezed(view, call.dimension("dim", view.rank() + 1));
}

Results importTranspose(Call& call) {
  const View view = call.view(0);
  if (call.arguments.size() > 1)
    return call.to.transposed(view, call.dimension("dim0", view.rank()),
                              call.dimension("dim1", view.rank()));
  return view.rank() < 2 ? view : call.to.transposed(view, view.rank() - 2, view.rank() - 1);
}

Results importPermute(Call& call) {
  const View view = call.view(0);
  return call.to.permuted(view, call.dimensions("dims", view.rank()));
}

Results importExpand(Call& call) {
  const View view = call.view(0);
  return call.to.expanded(view, call[1].twin.isTensor() ? shapeOf(call, call[1]) : call.sizes(1));
}

Results importTile(Call& call) {
  const std::vector<Extent> counts = call.sizes(1);
  if (isWholeVector(call[0]) && counts.size() == 1 && counts[0].size() == 1) {
    const Whole whole = *call[0].as<Whole>();
    if (counts[0][0].isOne()) return call[0];
    if (whole.copies.isOne()) return Tracked{{}, Whole{whole.source, counts[0][0]}};
  }
  return call.to.tiled(call.view(0), counts);
}

Results importRepeatInterleave(Call& call) {
  require(call.arguments.size() == 4 && call[1].twin.isInt(), "its counts are a tensor");
  require(call.given("output_size") == nullptr, "it is told its size");
  View view = call.view(0);
  if (call.given("dim") == nullptr) view = call.to.flattened(view, 0, view.rank() - 1);
  const int64_t dimension = call.given("dim") != nullptr ? call.dimension("dim", view.rank()) : 0;
  std::vector<Extent> sizes(view.rank() + 1, {{-1}});
  sizes[dimension + 1] = call.size(call[1]);
  return call.to.flattened(call.to.expanded(call.to.unsqueezed(view, dimension + 1), sizes),
                           dimension, dimension + 1);
}

Tracked trackSize(const Extent& size) { return {{}, size}; }

Results importSize(Call& call) {
  const std::vector<Extent> sizes = integersOfShape(call, call[0]);
  if (call.arguments.size() == 1) return c10::fmap(sizes, trackSize);
  return trackSize(sizes[call.dimension("dim", std::ssize(sizes))]);
}

Results importCount(Call& call) {
  Extent all;
  for (const Extent& size : integersOfShape(call, call[0])) all.append(size);
  return trackSize(all);
}

// Traced models pass each size through a tensor.
Results passSize(Call& call) { return trackSize(call.integer(call[0])); }

View filled(const Call& call, const std::vector<Extent>& sizes) {
  call.constant("fill_value");
  const at::Tensor& all = call.result();
  return call.to.expanded(
      call.to.viewOf(Tracked::known(all.numel() > 0 ? all.as_strided({}, {}) : all.new_zeros({}))),
      sizes);
}

View countFrom(const Call& call, const Tracked& start, double step) {
  require(std::abs(step) == 1 && call.dtype() == c10::kLong, "it counts in strides, or in floats");
  Sizes& sizes = call.to.sizes;
  const auto sign = static_cast<int64_t>(step);
  const Axis first = sizes.product(call.integer(start));
  const Axis count =
      sizes.sum({{sign, sizes.product(call.integer(*call.given("end")))}, {-sign, first}});
  return call.map(sign > 0 ? Operation::Add : Operation::Sub, call.to.valueOfSize({first}),
                  positionsAlong(call, {sizes.asSize(count)}, 0, 1));
}

Results importArange(Call& call) {
  const Tracked* step = call.given("step");
  const Tracked* start = call.given("start");
  if (start != nullptr && (!start->isKnown() || call.setting("start") != 0))
    return countFrom(call, *start, step != nullptr ? call.setting("step") : 1);
  const EvenOffsets even{call.size(*call.given("end")),
                         step != nullptr ? call.size(*step) : Extent{Axis{}}};
  require(call.to.sizes.valueOf(even.length) > 0, "it does not count up from 0");
  call.to.sizes.forbidZero(even.length);
  const Tracked offsets{call.twins[0], even, even.total};
  if (isIndexType(call.dtype())) return offsets;
  require(call.to.isOne(even.length) && even.total.size() == 1, "it counts in strides of floats");
  return call.to.cast(call.to.viewOf(offsets), c10::kLong, call.dtype());
}

const OpRows kViewRows{
    {{"contiguous"}, {keep, kPrepares}},
    {{"detach"}, {keep, kPrepares | kPassesOn}},
    {{"clone"}, {keep}},
    {{"to"}, {importCast, kPrepares | kPassesOn}},
    {{"type_as"}, {importCast, kPrepares}},
    {{"view", "reshape"}, {importReshape, kPrepares}},
    {{"view_as", "reshape_as"}, {importReshapeAs, kPrepares}},
    {{"unflatten"}, {importUnflatten, kPrepares}},
    {{"flatten"}, {importFlatten, kPrepares}},
    {{"squeeze"}, {importSqueeze, kPrepares}},
    {{"unsqueeze"}, {importUnsqueeze, kPrepares}},
    {{"transpose", "t", "mT"}, {importTranspose, kPrepares}},
    {{"permute"}, {importPermute, kPrepares}},
    {{"expand", "expand_as", "broadcast_to"}, {importExpand, kPrepares}},
    {{"tile", "repeat"}, {importTile, kPrepares}},
    {{"repeat_interleave"}, {importRepeatInterleave, kPrepares}},

    {{"size"}, {importSize, kPrepares}},
    {{"len"},
     {[](Call& call) { return trackSize(integersOfShape(call, call[0]).at(0)); }, kPrepares}},
    {{"numel"}, {importCount, kPrepares}},
    {{"dim", "prim::device", "prim::dtype"}, {[](Call&) { return Tracked::known({}); }, kPrepares}},
    {{"Int", "ScalarImplicit", "prim::NumToTensor"}, {passSize, kPrepares | kPassesOn}},

    {{"zeros", "ones", "full"},
     {[](Call& call) { return filled(call, call.sizes(0)); }, kPrepares}},
    {{"new_zeros", "new_ones", "new_full"},
     {[](Call& call) { return filled(call, call.sizes(1)); }, kPrepares}},
    {{"zeros_like", "ones_like", "full_like"},
     {[](Call& call) { return filled(call, shapeOf(call, call[0])); }, kPrepares}},
    {{"tensor"},
     {[](Call&) -> Results { throw Declined("it makes a tensor of sizes"); }, kPrepares}},
    {{"arange"}, {importArange, kPrepares}},
};

}  // namespace
}  // namespace recfuse::rows
