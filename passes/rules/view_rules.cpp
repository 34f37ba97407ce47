// Ops that show, repeat or join the elements of tensors.
#include <algorithm>

#include "passes/rules/effects.h"

namespace recfuse {
namespace {

// For an exact division. TorchRec views n lengths as [-1, n // keys].
std::optional<LinearSum> divideExactly(Inference& facts, const LinearSum& numel,
                                       const LinearSum& divisor) {
  if (asNumber(divisor) > 0) return facts.quotient(numel, divisor.constant);
  const auto keys = facts.divisorOf(divisor, numel);
  return keys && facts.assume(equal(divisor * *keys, numel)) ? std::optional(number(*keys))
                                                             : std::nullopt;
}

std::optional<Shape> shapeOfReshape(const Call& call) {
  auto shape = call.ofSizes(call.input(1));
  if (!shape) return std::nullopt;
  const LinearSum numel = call.shape(0).numel;
  Sizes& sizes = shape->sizes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (asNumber(sizes[i]) != -1) {
      // A size that is computed might be -1 too.
      if (!call.facts.assume(atLeast(sizes[i], number(0)))) sizes[i] = call.unknownSize(i);
      continue;
    }
    sizes[i] = number(1);
    const auto others = productOf(sizes);
    sizes[i] = (others ? divideExactly(call.facts, numel, *others) : std::nullopt)
                   .value_or(call.unknownSize(i));
  }
  return Shape{shape->rank, sizes, numel};
}

// The sizes asked for hold all the elements. One size may be computed, and one may be -1.
bool fillsSizes(const Call& call) {
  const auto asked = listElements(call.input(1));
  if (!asked) return false;
  const Shape result = call.facts.shape(call.node->output());
  if (result.sizes.size() != asked->size()) return false;
  Sizes given;
  for (size_t i = 0; i < asked->size(); ++i) {
    if (constantInt((*asked)[i]) == -1) continue;
    if (given.emplace_back(result.sizes[i]) != call.facts.integer((*asked)[i])) return false;
  }
  const auto total = productOf(result.sizes);
  const auto others = productOf(given);
  const size_t inferred = asked->size() - given.size();
  return total && others && inferred <= 1 &&
         (inferred == 0 || call.facts.assume(greater(*others, number(0)))) &&
         call.facts.assume(equal(*total, result.numel));
}

bool viewFits(const Call& call) { return firstIsContiguous(call) && fillsSizes(call); }

std::optional<Dtype> dtypeOfView(const Call& call) {
  return isInt(call.input(1)) ? std::nullopt : dtypeOfFirst(call);
}

std::optional<Shape> shapeOfFlatten(const Call& call) {
  if (constantInt(call.input(1)) == 0 && constantInt(call.input(2)) == -1)
    return call.ranked({call.shape(0).numel});
  Sizes sizes = call.shape(0).sizes;
  const auto first = call.dimension(1);
  const auto last = call.dimension(2);
  if (!first || !last || *first > *last || *last >= std::ssize(sizes)) return std::nullopt;
  sizes[*first] = productOf({sizes.begin() + *first, sizes.begin() + *last + 1})
                      .value_or(call.unknownSize(*first));
  sizes.erase(sizes.begin() + *first + 1, sizes.begin() + *last + 1);
  return call.ranked(sizes);
}

std::optional<Shape> shapeWithNewSize(const Call& call, Value* tensor, int64_t size) {
  Shape shape = call.facts.shape(tensor);
  const int64_t rank = std::ssize(shape.sizes) + 1;
  const auto given = constantInt(call.input(1));
  if (!shape.knownRank() || !given || *given < -rank || *given >= rank) return std::nullopt;
  shape.sizes.insert(shape.sizes.begin() + (*given + rank) % rank, number(size));
  return call.ranked(shape.sizes);
}

std::optional<Shape> shapeOfUnsqueeze(const Call& call) {
  return shapeWithNewSize(call, call.input(0), 1);
}

std::optional<Shape> shapeOfStack(const Call& call) {
  const auto pieces = listElements(call.input(0));
  return pieces && !pieces->empty() ? shapeWithNewSize(call, pieces->front(), std::ssize(*pieces))
                                    : std::nullopt;
}

std::optional<Shape> shapeOfSqueeze(const Call& call) {
  const Shape base = call.shape(0);
  const auto along = call.node->inputs().size() == 2 ? call.dimension(1) : std::nullopt;
  const auto size =
      along && *along < std::ssize(base.sizes) ? asNumber(base.sizes[*along]) : std::nullopt;
  if (!size) return std::nullopt;
  return *size == 1 ? call.without(base, along) : base;
}

std::optional<Shape> shapeOfTranspose(const Call& call) {
  Shape shape = call.shape(0);
  const auto a = call.dimension(1);
  const auto b = call.dimension(2);
  if (!a || !b || std::max(*a, *b) >= std::ssize(shape.sizes)) return std::nullopt;
  std::swap(shape.sizes[*a], shape.sizes[*b]);
  return shape;
}

std::optional<Shape> shapeOfSlice(const Call& call) {
  Inference& facts = call.facts;
  const Shape base = call.shape(0);
  const auto along = call.dimension(1);
  if (!along || constantInt(call.input(4)) != 1) return call.resized(base, along, {});
  const LinearSum whole = facts.size(call.input(0), *along);
  const auto bound = [&](Value* given, const LinearSum& absent) -> std::optional<LinearSum> {
    if (isNone(given)) return absent;
    if (!isInt(given)) return std::nullopt;
    const LinearSum at = facts.integer(given);
    if (asNumber(at) == INT64_MAX) return whole;
    if (const auto index = asNumber(at)) return *index < 0 ? whole + at : at;
    // -n counts from the end, unless n is 0.
    return facts.decide(greater(at, number(0))) == false ? std::nullopt : std::optional(at);
  };
  const auto start = bound(call.input(2), number(0));
  const auto end = bound(call.input(3), whole);
  // Slices clamp their bounds. A bound that was computed from the sizes is surely meant to fit.
  const bool computed = end && !asNumber(*end);
  const auto fits = [&](const Condition& condition) {
    return computed ? facts.assume(condition) : facts.decide(condition) == true;
  };
  const bool inside = start && end && fits(atLeast(*start, number(0))) &&
                      fits(atLeast(*end, *start)) && fits(atLeast(whole, *end));
  return call.resized(base, along, inside ? std::optional(*end - *start) : std::nullopt);
}

bool sliceFits(const Call& call) { return constantInt(call.input(4)) > 0 && call.hasDimension(1); }

bool slicesRows(const Call& call) {
  return constantInt(call.input(1)) == 0 && constantInt(call.input(4)) == 1 &&
         firstIsContiguous(call);
}

std::optional<LinearSum> extentAlong(const Call& call, size_t dimensionInput) {
  const auto along =
      call.hasDimension(dimensionInput) ? call.dimension(dimensionInput) : std::nullopt;
  return along ? std::optional(call.facts.size(call.input(0), *along)) : std::nullopt;
}

bool hasWindow(const Call& call, const LinearSum& length) {
  const auto extent = extentAlong(call, 1);
  const LinearSum start = call.integer(2);
  return extent && call.facts.assume(atLeast(start, number(0))) &&
         call.facts.assume(atLeast(length, number(0))) &&
         call.facts.assume(atLeast(*extent, start + length));
}

std::optional<Shape> shapeOfNarrow(const Call& call) {
  return call.resized(call.shape(0), call.dimension(1), call.integer(3));
}

bool narrowFits(const Call& call) {
  return isInt(call.input(2)) && hasWindow(call, call.integer(3));
}

// Static Runtime looks up a negative dimension before the start of the sizes.
bool mayCountFromEnd(const Node* narrow) { return constantInt(narrow->input(1)).value_or(-1) < 0; }

std::optional<Shape> shapeOfSelect(const Call& call) {
  return call.without(call.shape(0), call.dimension(1));
}

bool selectFits(const Call& call) { return hasWindow(call, number(1)); }

std::optional<int64_t> lengthOfUnbind(const Call& call) {
  const auto along = call.dimension(call.node->inputs().size() - 1);
  return along ? call.facts.settledSize(call.input(0), *along) : std::nullopt;
}

bool unbindFits(const Call& call) { return call.hasDimension(1); }

std::optional<Shape> shapeOfPiece(const Call& call) {
  const auto sizes = listElements(call.input(1));
  const size_t index = call.resultIndex();
  return call.resized(call.shape(0), call.dimension(2),
                      sizes && index < sizes->size()
                          ? std::optional(call.facts.integer((*sizes)[index]))
                          : std::nullopt);
}

std::optional<int64_t> lengthOfSplit(const Call& call) {
  if (!isInt(call.input(1))) return lengthAt(call, call.input(1));
  const auto extent = lengthOfUnbind(call);
  const int64_t given = constantInt(call.input(1)).value_or(0);
  if (!extent || given <= 0 || given > kMaxPlanValue || *extent == 0) return std::nullopt;
  const int64_t step = isSplit(call.node) ? given : (*extent + given - 1) / given;
  return (*extent + step - 1) / step;
}

bool splitsEvenly(const Call& call) {
  const auto extent = extentAlong(call, 2);
  if (!extent || constantInt(call.input(1)) > 0) return extent.has_value();
  if (!call.areSizes(call.input(1))) return false;
  LinearSum total;
  for (Value* size : call.input(1)->node()->inputs()) total = total + call.facts.integer(size);
  return call.facts.assume(equal(total, *extent));
}

std::optional<Shape> shapeOfExpand(const Call& call) {
  const Shape base = call.shape(0);
  auto shape = call.ofSizes(call.input(1));
  if (!shape || shape->rank != base.rank) return std::nullopt;
  for (size_t i = 0; i < base.sizes.size(); ++i) {
    LinearSum& size = shape->sizes[i];
    // The size of another tensor is not -1.
    Value* given = (*listElements(call.input(1)))[i];
    const Node* maker = unpackedFrom(given) != nullptr ? unpackedFrom(given) : given->node();
    if (!isOp(maker, "aten::size") && call.facts.decide(atLeast(size, number(0))) != true)
      size = asNumber(size) == -1 ? base.sizes[i] : call.unknownSize(i);
  }
  return call.ranked(shape->sizes);
}

bool tilesVector(const Call& call) {
  const auto counts = listElements(call.input(1));
  return counts && counts->size() == 1 && call.shape(0).knownRank() == 1 &&
         call.areSizes(call.input(1));
}

// tile and repeat put ones in front of the shorter of the sizes and the counts.
std::optional<Shape> shapeOfTile(const Call& call) {
  const Shape base = call.shape(0);
  const auto counts = call.ofSizes(call.input(1));
  if (!counts || !base.knownRank()) return std::nullopt;
  const size_t rank = std::max(base.sizes.size(), counts->sizes.size());
  const auto padded = [&](Sizes sizes) {
    sizes.insert(sizes.begin(), rank - sizes.size(), number(1));
    return sizes;
  };
  Sizes sizes = padded(base.sizes);
  const Sizes times = padded(counts->sizes);
  for (size_t i = 0; i < rank; ++i) {
    const LinearSum size = call.facts.product(sizes[i], times[i]);
    sizes[i] = isModest(size) ? size : call.unknownSize(i);
  }
  return call.ranked(sizes);
}

// Of a cat along a numbered dimension. Empty if they are not known, or there is none.
c10::ArrayRef<Value*> piecesOf(const Call& cat) {
  return (isCat(cat.node) ? listElements(cat.input(0)) : std::nullopt)
      .value_or(c10::ArrayRef<Value*>());
}

std::optional<Shape> shapeOfCat(const Call& call) {
  Inference& facts = call.facts;
  const auto pieces = piecesOf(call);
  if (pieces.empty()) return std::nullopt;
  const Shape first = facts.shape(pieces[0]);
  const auto along = facts.dimension(pieces[0], call.input(1));
  // cat skips empty 1-D pieces, whatever the rank of the others.
  bool sameRank = true;
  LinearSum extent;
  LinearSum numel;
  for (Value* piece : pieces) {
    const Shape shape = facts.shape(piece);
    sameRank = sameRank && facts.assume(equal(shape.rank, first.rank));
    numel = numel + shape.numel;
    if (along) extent = extent + (first.knownRank() == 1 ? shape.numel : facts.size(piece, *along));
  }
  Shape shape = sameRank ? call.resized(first, along, extent) : facts.unknownShape(call.result);
  if (!sameRank && first.knownRank() > 1) shape = call.resized(first, along, {});
  shape.numel = std::move(numel);
  return shape;
}

std::optional<Dtype> dtypeOfCat(const Call& call) {
  return piecesOf(call).empty() ? std::nullopt : std::optional(call.promoted(piecesOf(call)));
}

// Only from four dimensions up can cat choose another memory format.
bool catIsContiguous(const Call& call) {
  return isCat(call.node) && call.facts.shape(call.result).knownRank().value_or(4) < 4;
}

bool piecesFit(const Call& call) {
  Inference& facts = call.facts;
  const auto pieces = piecesOf(call);
  if (pieces.empty() || !facts.isOnModelDevice(call.input(0))) return false;
  const Shape first = facts.shape(pieces[0]);
  const auto along = facts.dimension(pieces[0], call.input(1));
  const auto fitsFirst = [&](Value* piece) {
    bool fits = facts.assume(equal(facts.shape(piece).rank, first.rank));
    for (int64_t i = 0; fits && i < std::ssize(first.sizes); ++i)
      fits = i == *along || facts.assume(equal(facts.size(piece, i), first.sizes[i]));
    return fits;
  };
  return along && *along < std::ssize(first.sizes) && std::ranges::all_of(pieces, fitsFirst);
}

const RuleRows kViewRules{
    {{"aten::view"},
     {.traits = kView | kNeedsStrides,
      .shape = shapeOfReshape,
      .dtype = dtypeOfView,
      .contiguous = firstIsContiguous,
      .safe = viewFits,
      .vetted = {""}}},
    {{"aten::view_as"}, {.traits = kNeedsStrides}},
    {{"aten::reshape"},
     {.shape = shapeOfReshape,
      .dtype = dtypeOfFirst,
      .contiguous = firstIsContiguous,
      .safe = fillsSizes,
      .vetted = {""}}},
    {{"aten::flatten"}, {.shape = shapeOfFlatten, .dtype = dtypeOfFirst, .vetted = {"using_ints"}}},
    {{"aten::squeeze"}, {.shape = shapeOfSqueeze, .dtype = dtypeOfFirst, .vetted = {"", "dim"}}},
    {{"aten::t"}, {.dtype = dtypeOfFirst, .vetted = {""}}},
    {{"aten::permute"}, {.vetted = {""}}},
    {{"aten::transpose"}, {.shape = shapeOfTranspose, .dtype = dtypeOfFirst, .vetted = {"int"}}},
    {{"aten::unsqueeze"}, {.shape = shapeOfUnsqueeze, .dtype = dtypeOfFirst, .vetted = {""}}},
    {{"aten::stack"}, {.traits = kAnyFirstInput, .shape = shapeOfStack}},
    {{"aten::slice"},
     {.traits = kView,
      .shape = shapeOfSlice,
      .dtype = dtypeOfFirst,
      .contiguous = slicesRows,
      .safe = sliceFits,
      .vetted = {"Tensor"}}},
    {{"aten::narrow"},
     {.traits = kView,
      .shape = shapeOfNarrow,
      .dtype = dtypeOfFirst,
      .safe = narrowFits,
      .vetted = {""},
      .unvetted = mayCountFromEnd}},
    {{"aten::select"},
     {.traits = kView,
      .shape = shapeOfSelect,
      .dtype = dtypeOfFirst,
      .safe = selectFits,
      .vetted = {"int"}}},
    {{"aten::unbind"},
     {.traits = kView,
      .shape = shapeOfSelect,
      .dtype = dtypeOfFirst,
      .length = lengthOfUnbind,
      .safe = unbindFits}},
    {{"aten::split"},
     {.traits = kView,
      .shape = shapeOfPiece,
      .dtype = dtypeOfFirst,
      .length = lengthOfSplit,
      .safe = splitsEvenly,
      .vetted = {"Tensor", "sizes"}}},
    {{"aten::split_with_sizes"},
     {.traits = kView,
      .shape = shapeOfPiece,
      .dtype = dtypeOfFirst,
      .length = lengthOfSplit,
      .safe = splitsEvenly}},
    {{"aten::chunk"}, {.shape = shapeOfPiece, .dtype = dtypeOfFirst, .length = lengthOfSplit}},
    {{"aten::expand"}, {.shape = shapeOfExpand, .dtype = dtypeOfFirst}},
    {{"aten::repeat", "aten::tile"},
     {.shape = shapeOfTile, .dtype = dtypeOfFirst, .contiguous = always, .safe = tilesVector}},
    {{"aten::concat", "aten::concatenate"},
     {.traits = kAnyFirstInput,
      .shape = shapeOfCat,
      .dtype = dtypeOfCat,
      .contiguous = catIsContiguous,
      .safe = piecesFit}},
    {{"aten::cat"},
     {.traits = kAnyFirstInput,
      .shape = shapeOfCat,
      .dtype = dtypeOfCat,
      .contiguous = catIsContiguous,
      .safe = piecesFit,
      .vetted = {""}}},
};

}  // namespace
}  // namespace recfuse
