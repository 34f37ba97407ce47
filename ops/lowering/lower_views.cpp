// Ops that show, repeat, join or measure.
#include "ops/lowering/op_table.h"
#include "ops/regroup/column_plan.h"

namespace recfuse::rows {
namespace {

constexpr auto kPrepares = OpLowering::Role::Prepares;

// Ids that may be jagged.
bool isWholeVector(const Tracked& value) {
  return value.as<Whole>() != nullptr && value.twin.toTensor().dim() == 1;
}

Results keep(Call& call) { return call[0]; }

Results lowerCast(Call& call) {
  const Tracked& self = call[0];
  const bool keepsValue =
      self.dtype() == call.dtype() || (self.dtype() == c10::kInt && call.dtype() == c10::kLong);
  if (keepsValue || (self.as<Scan>() != nullptr && isIndexType(call.dtype()))) return self;
  return call.lowering.cast(call.lowering.withSteps(self), self.dtype(), call.dtype());
}

Rows viewAs(const Call& call, std::vector<Extent> sizes) {
  const auto open = std::ranges::find(sizes, Extent{-1});
  const int64_t inferred = open != sizes.end() ? open - sizes.begin() : -1;
  if (inferred >= 0) *open = {};
  return reshaped(call.draft, call.rows(0), sizes, inferred);
}

Results lowerReshape(Call& call) {
  if (isWholeVector(call[0]) && call.sizes(1) == std::vector<Extent>{{-1}}) return call[0];
  return viewAs(call, call.sizes(1));
}

Results lowerUnflatten(Call& call) {
  std::vector<Extent> sizes = call.rows(0).sizes;
  const std::vector<Extent> parts = call.sizes(2);
  sizes.insert(sizes.erase(sizes.begin() + call.dimension("dim", std::ssize(sizes))), parts.begin(),
               parts.end());
  return viewAs(call, sizes);
}

Results lowerFlatten(Call& call) {
  if (isWholeVector(call[0])) return call[0];
  const Rows rows = call.rows(0);
  const int64_t rank = std::max<int64_t>(rows.rank(), 1);
  return flattened(call.draft, rows, call.dimension("start_dim", rank),
                   call.dimension("end_dim", rank));
}

Results lowerSqueeze(Call& call) {
  Rows rows = call.rows(0);
  require(call.given("dim") == nullptr || !call[1].twin.isList() || !call.items(1).empty(),
          "it names no dimension");
  std::vector<int64_t> dimensions = call.dimensions("dim", rows.rank());
  std::ranges::sort(dimensions, std::greater());
  for (const int64_t i : dimensions) {
    const Extent size = rows.sizes[i];
    require(size.axis == kNoAxis || size.batch || call.draft.program.axes[size.axis] > 1,
            "it would drop a history of one step");
    if (size == Extent{}) rows = squeezed(rows, i);
  }
  return rows;
}

// For an op that only picks elements along fixed sizes, from `first` to `last`: it can pick places.
Results pickPlaces(Call& call, const Rows& rows, int64_t first, int64_t last) {
  const bool staysInRow = std::all_of(rows.sizes.begin() + first, rows.sizes.begin() + last + 1,
                                      [](const Extent& size) { return size.isFixed(); });
  require(staysInRow, "it picks among the rows of the batch, or the steps of a history");
  torch::jit::Stack stack{rows.places};
  for (const Tracked& argument : c10::ArrayRef(call.arguments).slice(1)) {
    require(argument.isKnown(), "what it picks depends on the request");
    stack.push_back(argument.twin);
  }
  return c10::fmap(invoke(call.op, stack, call.resultCount), [&](const c10::IValue& picked) {
    Rows piece{{rows.sizes.begin(), rows.sizes.begin() + first}, picked.toTensor()};
    const int64_t after = rows.rank() - last - 1;
    while (piece.rank() + after < piece.places.dim())
      piece.sizes.push_back({piece.places.size(piece.rank())});
    piece.sizes.insert(piece.sizes.end(), rows.sizes.end() - after, rows.sizes.end());
    return Tracked{{}, std::move(piece)};
  });
}

Results pickAlongDimension(Call& call) {
  const Rows rows = call.rows(0);
  const int64_t dimension = call.dimension("dim", rows.rank());
  return pickPlaces(call, rows, dimension, dimension);
}

Results lowerSlice(Call& call) {
  const bool isWhole =
      call.constant("start").toOptional<int64_t>().value_or(0) == 0 &&
      call.constant("end").toOptional<int64_t>().value_or(INT64_MAX) == INT64_MAX &&
      call.constant("step").toInt() == 1;
  return isWhole ? call[0] : pickAlongDimension(call);
}

Results lowerIndex(Call& call) {
  const std::vector<Tracked>& indices = call.items(1);
  const auto isIndex = [](const Tracked& each) { return !each.twin.isNone(); };
  const int64_t first = std::ranges::find_if(indices, isIndex) - indices.begin();
  require(first < std::ssize(indices) &&
              std::all_of(
                  indices.begin() + first, indices.end(),
                  [&](const Tracked& each) { return isIndex(each) && isIndexType(each.dtype()); }),
          "its indices are not adjacent integers");
  if (indices.size() == 1 && !indices[0].isKnown()) return lookUpIn(call, call[0], indices[0]);
  return pickPlaces(call, call.rows(0), first, std::ssize(indices) - 1);
}

Results lowerIndexSelect(Call& call) {
  const bool looksUp = !call[2].isKnown() && call.constant("dim").toInt() == 0;
  return looksUp ? lookUpIn(call, call[0], call[2]) : pickAlongDimension(call);
}

Rows repeated(const Call& call, const Rows& rows) {
  if (call.lowering.options.computesOnce) return rows;
  return rowsAt(rows.sizes, call.draft.adjoin(rows.flat(), rows.domain()));
}

Results lowerExpand(Call& call) {
  const Rows rows = call.rows(0);
  std::vector<Extent> sizes = call[1].twin.isTensor() ? call.rows(1).sizes : call.sizes(1);
  std::ranges::replace(sizes, Extent{-1}, Extent{});
  // Broadcasting would also stretch a size that was asked for.
  const Rows result = expanded(call.draft, rows, sizes);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const bool asksForOne =
        call[1].twin.isTensor() ? sizes[i] == Extent{} : extentOf(call.items(1)[i]) == Extent{};
    require(!asksForOne || result.sizes[i] == Extent{}, "it takes a history for one step");
  }
  return repeated(call, result);
}

Results lowerTile(Call& call) {
  const std::vector<Extent> counts = call.sizes(1);
  if (isWholeVector(call[0]) && counts.size() == 1) {
    const Whole whole = *call[0].as<Whole>();
    if (counts[0] == Extent{}) return call[0];
    if (counts[0] == Extent{.batch = true} && !whole.tiled) {
      require(call.lowering.options.computesOnce, "compute_once is skipped");
      return Tracked{{}, Whole{whole.source, true}};
    }
  }
  return repeated(call, tiled(call.rows(0), counts));
}

Results lowerRepeatInterleave(Call& call) {
  require(call.arguments.size() == 4 && call[1].twin.isInt(), "its counts are a tensor");
  Rows rows = call.rows(0);
  if (call.given("dim") == nullptr) rows = flattened(call.draft, rows, 0, rows.rank() - 1);
  const int64_t dimension = call.given("dim") != nullptr ? call.dimension("dim", rows.rank()) : 0;
  std::vector<Extent> counts(rows.rank() + 1);
  counts[dimension + 1] = call.draft.current(extentOf(call[1]));
  require(call.given("output_size") == nullptr, "it is told its size");
  return repeated(call, flattened(call.draft, tiled(unsqueezed(rows, dimension + 1), counts),
                                  dimension, dimension + 1));
}

Rows pieceOf(const Call& call, const Tracked& piece) {
  require(call.dtype() != c10::kDouble, "it computes in Double");
  return converted(call.draft,
                   call.lowering.cast(call.lowering.rowsOf(piece), piece.dtype(), call.dtype()),
                   c10::isFloatingType(call.dtype()) ? Storage::F32 : Storage::I64);
}

template <bool Stacks>
Results lowerJoin(Call& call) {
  const int64_t rank = call.twins[0].toTensor().dim();
  const int64_t dimension = call.dimension("dim", rank);
  const auto pieces = c10::fmap(call.items(0), [&](const Tracked& each) {
    return Stacks ? unsqueezed(pieceOf(call, each), dimension) : pieceOf(call, each);
  });
  return concatenated(call.draft, pieces, dimension);
}

Results lowerRegroup(Call& call) {
  const auto plan = decodePlan<ColumnPlan>(call.constant("plan").toStringRef());
  require(call.dtype() == c10::kFloat, "it computes in another dtype than float32");
  auto input = call.items(1).begin();
  size_t repeat = 0;
  std::vector<Rows> sources;
  for (const ColumnSource& source : plan.sources) {
    std::vector<Rows> parts;
    for (; parts.size() < source.parts; ++input) {
      require((input->dtype() == c10::kFloat || !plan.cast) &&
                  source.cast.value_or(c10::kFloat) == c10::kFloat,
              "it casts");
      parts.push_back(pieceOf(call, *input));
    }
    Rows rows = concatenated(call.draft, parts, 1);
    if (source.broadcast != Broadcast::None) {
      const Extent count = call.sizes(2).at(repeat++);
      require(rows.rank() == 2, "it repeats more than a matrix");
      rows = repeated(call, source.broadcast == Broadcast::Tile
                                ? tiled(rows, {count, {}})
                                : expanded(call.draft, rows, {count, {}}));
    }
    sources.push_back(std::move(rows));
  }
  broadcast(call.draft, sources, 1);
  return c10::fmap(plan.outputs, [&](const ColumnOutput& output) {
    const auto runs = c10::fmap(output, [&](const ColumnRun& run) {
      Rows rows = sources[run.source];
      rows.sizes[1] = {run.width};
      rows.places = rows.places.narrow(1, run.column, run.width);
      return rows;
    });
    require(!runs.empty(), "a tensor is empty");
    return Tracked{{}, concatenated(call.draft, runs, 1)};
  });
}

Tracked trackSize(Extent size) { return size.isFixed() ? Tracked{} : Tracked{{}, size}; }

std::vector<Extent> sizesOfFirst(const Call& call) {
  require(call[0].twin.isTensor(), "it measures no tensor");
  return call.rows(0).sizes;
}

Results lowerSize(Call& call) {
  const std::vector<Extent> sizes = sizesOfFirst(call);
  if (call.arguments.size() == 1) return c10::fmap(sizes, trackSize);
  return trackSize(sizes[call.dimension("dim", std::ssize(sizes))]);
}

// Traced models pass each size through a tensor.
Results passSize(Call& call) { return trackSize(extentOf(call[0])); }

Rows filled(const Call& call, const std::vector<Extent>& sizes) {
  require(call.twins[0].toTensor().numel() > 0, "a tensor is empty");
  call.constant("fill_value");
  return expanded(call.draft, call.lowering.rowsOf({call.twins[0].toTensor().as_strided({}, {})}),
                  sizes);
}

Results lowerArange(Call& call) {
  const auto start = call.constant("start").toOptional<at::Scalar>().value_or(0);
  const auto step = call.constant("step").toOptional<at::Scalar>().value_or(1);
  const Extent end = call.draft.current(extentOf(*call.given("end")));
  require(
      start.isIntegral(false) && start.toLong() == 0 && step.isIntegral(false) && step.toLong() > 0,
      "it does not count up from 0");
  if (end.batch && end.fixed % step.toLong() == 0 && isIndexType(call.dtype()))
    return Tracked{{}, EvenOffsets{end, step.toLong()}};
  require(step.toLong() == 1 && end == Extent{.axis = end.axis}, "it counts the rows of the batch");
  const Rows positions = positionsOf(call.draft, end.axis);
  return call.dtype() == c10::kInt ? positions
                                   : call.lowering.cast(positions, c10::kLong, call.dtype());
}

const OpLowerings kViewLowerings{
    {{"contiguous", "detach"}, {kPrepares, keep}},
    {{"clone"}, {OpLowering::Role::Computes, keep}},
    {{"to", "type_as"}, {kPrepares, lowerCast}},
    {{"view", "reshape"}, {.role = kPrepares, .lower = lowerReshape, .opensFirst = true}},
    {{"view_as", "reshape_as"},
     {kPrepares,
      [](Call& call) { return reshaped(call.draft, call.rows(0), call.rows(1).sizes); }}},
    {{"unflatten"}, {.role = kPrepares, .lower = lowerUnflatten, .opensFirst = true}},
    {{"flatten"}, {kPrepares, lowerFlatten}},
    {{"squeeze"}, {kPrepares, lowerSqueeze}},
    {{"unsqueeze"},
     {kPrepares,
      [](Call& call) {
        return unsqueezed(call.rows(0), call.dimension("dim", call.rows(0).rank() + 1));
      }}},
    {{"transpose"},
     {kPrepares,
      [](Call& call) {
        const Rows rows = call.rows(0);
        return transposed(rows, call.dimension("dim0", rows.rank()),
                          call.dimension("dim1", rows.rank()));
      }}},
    {{"t"},
     {kPrepares, [](Call& call) { return transposed(call.rows(0), 0, call.rows(0).rank() - 1); }}},
    {{"mT"},
     {kPrepares,
      [](Call& call) {
        return transposed(call.rows(0), call.rows(0).rank() - 2, call.rows(0).rank() - 1);
      }}},
    {{"permute"},
     {kPrepares,
      [](Call& call) {
        return permuted(call.rows(0), call.dimensions("dims", call.rows(0).rank()));
      }}},
    {{"slice"}, {kPrepares, lowerSlice}},
    {{"select", "narrow", "split", "split_with_sizes", "chunk", "unbind"},
     {kPrepares, pickAlongDimension}},
    {{"index"}, {OpLowering::Role::Computes, lowerIndex}},
    {{"index_select"}, {OpLowering::Role::Computes, lowerIndexSelect}},
    {{"expand", "expand_as", "broadcast_to"},
     {.role = kPrepares, .lower = lowerExpand, .opensFirst = true}},
    {{"tile", "repeat"}, {.role = kPrepares, .lower = lowerTile, .opensFirst = true}},
    {{"repeat_interleave"},
     {.role = kPrepares, .lower = lowerRepeatInterleave, .opensFirst = true}},
    {{"cat", "concat", "concatenate"}, {OpLowering::Role::Computes, lowerJoin<false>}},
    {{"stack"}, {OpLowering::Role::Computes, lowerJoin<true>}},
    {{"recfuse::regroup"}, {OpLowering::Role::Computes, lowerRegroup}},

    {{"size"}, {kPrepares, lowerSize}},
    {{"len"}, {kPrepares, [](Call& call) { return trackSize(sizesOfFirst(call).at(0)); }}},
    {{"numel"}, {kPrepares, [](Call& call) { return trackSize(productOf(sizesOfFirst(call))); }}},
    {{"dim", "prim::device", "prim::dtype"}, {kPrepares, [](Call&) { return Tracked{}; }}},
    {{"Int", "ScalarImplicit", "prim::NumToTensor"}, {kPrepares, passSize}},

    {{"zeros", "ones", "full"},
     {kPrepares, [](Call& call) { return filled(call, call.sizes(0)); }}},
    {{"new_zeros", "new_ones", "new_full"},
     {.role = kPrepares,
      .lower = [](Call& call) { return filled(call, call.sizes(1)); },
      .opensFirst = true}},
    {{"zeros_like", "ones_like", "full_like"},
     {kPrepares, [](Call& call) { return filled(call, call.rows(0).sizes); }}},
    {{"arange"}, {kPrepares, lowerArange}},
};

}  // namespace
}  // namespace recfuse::rows
