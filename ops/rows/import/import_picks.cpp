// Ops that take some positions of a dimension, or join several.
#include <ATen/ops/arange.h>

#include "ops/regroup/column_plan.h"
#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

// The first argument, with one axis for the dimension that the call names.
struct Along {
  explicit Along(const Call& call)
      : dimension(call.dimension("dim", call[0].tensor().dim())),
        view(call.to.merged(call.view(0), dimension)),
        size(view.sizes[dimension][0]) {}

  int64_t dimension;
  View view;
  Axis size;
};

// A position that counts from the end if it is negative.
Axis fromStart(const Call& call, const Tracked& given, Axis size) {
  Sizes& sizes = call.to.sizes;
  const Axis position = sizes.product(call.integer(given));
  const bool isNegative = sizes.valueOf(position) < 0;
  sizes.restrict(position, isNegative ? Range{.most = -1} : Range{.least = 0});
  return isNegative ? sizes.sum({{1, size}, {1, position}}) : position;
}

// The lesser of two in the request at hand, which it must then be in all.
Axis lesserOf(Sizes& sizes, Axis a, Axis b) {
  if (sizes.valueOf(b) < sizes.valueOf(a)) std::swap(a, b);
  sizes.restrict(sizes.sum({{1, b}, {-1, a}}), {.least = 0});
  return a;
}

Axis boundOfSlice(const Call& call, const char* name, Axis size, Axis otherwise) {
  const Tracked* given = call.given(name);
  if (given == nullptr) return otherwise;
  if (given->isKnown() && std::abs(given->twin.toScalar().toDouble()) >= INT32_MAX)
    return given->twin.toInt() > 0 ? size : Axis{0};
  Sizes& sizes = call.to.sizes;
  const Axis bound = fromStart(call, *given, size);
  const bool isBefore = sizes.valueOf(bound) <= 0;
  sizes.restrict(bound, isBefore ? Range{.most = 0} : Range{.least = 0});
  return isBefore ? Axis{0} : lesserOf(sizes, size, bound);
}

Results importSlice(Call& call) {
  const auto isOpen = [&](const char* name, int64_t open) {
    const Tracked* bound = call.given(name);
    return bound == nullptr || (bound->isKnown() && bound->twin.toInt() == open);
  };
  const int64_t stride = std::min<int64_t>(call.constant("step").toInt(), INT32_MAX);
  if (call[0].twin.isTensor() && isOpen("start", 0) && isOpen("end", INT64_MAX) && stride == 1)
    return call[0];
  Sizes& sizes = call.to.sizes;
  const Along along(call);
  const Axis start = boundOfSlice(call, "start", along.size, {0});
  Axis length = sizes.sum({{1, boundOfSlice(call, "end", along.size, along.size)}, {-1, start}});
  if (sizes.valueOf(length) <= 0) {
    sizes.restrict(length, {.most = 0});
    length = {0};
  } else if (stride > 1) {
    sizes.restrict(length, {.least = 0});
    length = sizes.quotient(length, stride);
  }
  return call.to.sliced(along.view, along.dimension, start, length, length.isOne() ? 1 : stride);
}

View narrowed(const Call& call, const Along& along, const Tracked& first, Axis length) {
  Sizes& sizes = call.to.sizes;
  const Axis start = fromStart(call, first, along.size);
  sizes.restrict(start, {.least = 0});
  sizes.restrict(sizes.sum({{1, along.size}, {-1, start}, {-1, length}}), {.least = 0});
  return call.to.sliced(along.view, along.dimension, start, length);
}

Results importNarrow(Call& call) {
  return narrowed(call, Along(call), call[2], call.to.sizes.product(call.size(call[3])));
}

Results importSelect(Call& call) {
  const Along along(call);
  return call.to.squeezed(narrowed(call, along, call[2], {1}), along.dimension);
}

// The twins tell the sizes of the pieces.
Results importSplit(Call& call) {
  const Along along(call);
  call.to.sizes.fix(along.size);
  for (const Tracked& argument : c10::ArrayRef(call.arguments).slice(1))
    require(call.to.settle(argument), "what it picks depends on the request");
  int64_t start = 0;
  return c10::fmap(call.twins, [&](const c10::IValue& twin) {
    const bool keepsDimension = twin.toTensor().dim() == along.view.rank();
    const int64_t length = keepsDimension ? twin.toTensor().size(along.dimension) : 1;
    if (length == 0) return Tracked{};
    const View piece = call.to.sliced(along.view, along.dimension,
                                      {std::exchange(start, start + length)}, {length});
    return Tracked{{}, keepsDimension ? piece : call.to.squeezed(piece, along.dimension)};
  });
}

// For known indices into the adjacent dimensions from `first` on.
View picked(const Call& call, int64_t first, c10::ArrayRef<Tracked> indices) {
  const int64_t count = std::ssize(indices);
  View view = call.to.merged(call.to.flattened(call.view(0), first, first + count - 1), first);
  c10::List<std::optional<at::Tensor>> given;
  for (const Tracked& index : indices) {
    require(call.to.settle(index), "what it picks depends on the request");
    // Of an empty tensor, torch checks no index.
    const int64_t size = call[0].tensor().size(first + std::ssize(given));
    require(index.tensor().ge(-size).logical_and(index.tensor().lt(size)).all().item<bool>(),
            "an index is out of range");
    given.push_back(index.tensor());
  }
  const at::Tensor positions = at::arange(call.to.sizes.fix(view.sizes[first][0]), c10::kLong)
                                   .view(call[0].tensor().sizes().slice(first, count))
                                   .index(given)
                                   .contiguous();
  require(positions.numel() > 0, "a tensor is empty");
  const auto* elements = positions.const_data_ptr<int64_t>();
  view.value = call.to.program.pick(view.value,
                                    {view.axisOf(first), {elements, elements + positions.numel()}});
  view.sizes[first] = {{positions.numel()}};
  std::vector<Extent> wanted(view.sizes.begin(), view.sizes.begin() + first);
  for (const int64_t size : positions.sizes()) wanted.push_back({{size}});
  wanted.insert(wanted.end(), view.sizes.begin() + first + 1, view.sizes.end());
  return call.to.reshaped(view, wanted);
}

Results importIndex(Call& call) {
  const std::vector<Tracked>& indices = call.items(1);
  const auto isIndex = [](const Tracked& each) { return !each.twin.isNone(); };
  const auto first = std::ranges::find_if(indices, isIndex);
  require(first != indices.end() && std::all_of(first, indices.end(),
                                                [&](const Tracked& each) {
                                                  return isIndex(each) && isIndexType(each.dtype());
                                                }),
          "its indices are not adjacent integers");
  if (indices.size() == 1 && !indices[0].isKnown()) return lookUpIn(call, call[0], indices[0]);
  if (indices.size() == 2 && indices[0].as<EvenOffsets>() != nullptr && !indices[1].isKnown())
    return takenForEachRow(call, indices[0], indices[1]);
  return picked(call, first - indices.begin(),
                c10::ArrayRef(indices).slice(first - indices.begin()));
}

Results importIndexSelect(Call& call) {
  const int64_t dimension = call.dimension("dim", call[0].tensor().dim());
  require(call[2].tensor().dim() == 1, "its index is no vector");
  return !call[2].isKnown() && dimension == 0 ? Results(lookUpIn(call, call[0], call[2]))
                                              : Results(picked(call, dimension, call[2]));
}

View pieceOf(const Call& call, const Tracked& piece) {
  if (call.dtype() == c10::kDouble) throw computesIn(c10::kDouble);
  return call.to.converted(call.to.cast(call.to.viewOf(piece), piece.dtype(), call.dtype()),
                           c10::isFloatingType(call.dtype()) ? Number::F32 : Number::I64);
}

template <bool Stacks>
Results importJoin(Call& call) {
  const int64_t dimension = call.dimension("dim", call.result().dim());
  const auto pieces = c10::fmap(call.items(0), [&](const Tracked& each) {
    return Stacks ? call.to.unsqueezed(pieceOf(call, each), dimension) : pieceOf(call, each);
  });
  return call.to.concatenated(pieces, dimension);
}

Results importRegroup(Call& call) {
  const auto plan = decodePlan<ColumnPlan>(call.constant("plan").toStringRef());
  if (!isKernelFloat(call.dtype())) throw computesIn(call.dtype());
  auto input = call.items(1).begin();
  size_t repeat = 0;
  std::vector<View> sources;
  for (const ColumnSource& source : plan.sources) {
    std::vector<View> parts;
    for (; parts.size() < source.parts; ++input) {
      require((input->dtype() == call.dtype() || !plan.cast) &&
                  source.cast.value_or(call.dtype()) == call.dtype(),
              "it casts");
      require(input->tensor().dim() > 1, "it joins no matrices");
      parts.push_back(pieceOf(call, *input));
    }
    View view = call.to.merged(call.to.concatenated(parts, 1), 1);
    call.to.sizes.fix(view.sizes[1][0]);
    if (source.broadcast != Broadcast::None) {
      const Extent count = call.sizes(2).at(repeat++);
      require(view.rank() == 2, "it repeats more than a matrix");
      view = source.broadcast == Broadcast::Tile ? call.to.tiled(view, {count, {Axis{}}})
                                                 : call.to.expanded(view, {count, {{-1}}});
    }
    require(sources.empty() || (view.rank() == sources[0].rank() &&
                                call.to.isOne(view.sizes[0]) == call.to.isOne(sources[0].sizes[0])),
            "its operands have different rows");
    sources.push_back(std::move(view));
  }
  call.to.align(sources, 1);
  return c10::fmap(plan.outputs, [&](const ColumnOutput& output) {
    const auto pieces = c10::fmap(output, [&](const ColumnRun& run) {
      return call.to.sliced(sources[run.source], 1, {run.column}, {run.width});
    });
    require(!pieces.empty(), "a tensor is empty");
    return Tracked{{}, call.to.concatenated(pieces, 1)};
  });
}

const OpRows kPickRows{
    {{"slice"}, {importSlice, kPrepares}},
    {{"narrow"}, {importNarrow, kPrepares}},
    {{"select"}, {importSelect, kPrepares}},
    {{"split", "split_with_sizes", "chunk", "unbind"}, {importSplit, kPrepares}},
    {{"index"}, {importIndex, kPicks}},
    {{"index_select"}, {importIndexSelect, kPicks}},
    {{"cat", "concat", "concatenate"}, {importJoin<false>, kJoins}},
    {{"stack"}, {importJoin<true>}},
    {{"recfuse::regroup"}, {importRegroup, kJoins}},
};

}  // namespace
}  // namespace recfuse::rows
