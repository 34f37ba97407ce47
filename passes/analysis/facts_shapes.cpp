// Shapes. Those of constants and of the request are measured, and the rules give the others.
#include "passes/analysis/facts.h"

namespace recfuse {

std::optional<Shape> Facts::computeShape(Value* tensor) {
  if (const auto constant = constantTensor(tensor); constant && constant->defined())
    return Shape{number(constant->dim()), c10::fmap(constant->sizes(), number),
                 number(constant->numel())};
  const auto part = partOf(tensor);
  if (!part) return askMaker(&Rule::shape, tensor);
  using Kind = Measure::Kind;
  Shape shape{assumptions_.settle(assumptions_.measure(Kind::Rank, *part)),
              {},
              assumptions_.measure(Kind::Numel, *part)};
  const int64_t rank = shape.knownRank().value_or(0);
  for (int64_t i = 0; i < rank; ++i)
    shape.sizes.push_back(rank == 1 ? shape.numel : assumptions_.measure(Kind::Size, *part, i));
  return shape;
}

Shape Facts::unknownShape(const Value* tensor) {
  constexpr int64_t kRank = -1;
  constexpr int64_t kNumel = -2;
  return {unknownSize(tensor, kRank), {}, unknownSize(tensor, kNumel)};
}

LinearSum Facts::unknownSize(const Value* tensor, int64_t dimension) {
  return assumptions_.unknown(tensor->unique(), dimension, true);
}

Shape Facts::shape(Value* tensor) {
  if (isShapeIgnored(tensor)) return unknownShape(tensor);
  measured_.insert(tensor->unique());
  Shape shape = remember(
      shapes_, tensor, [&] { return computeShape(tensor).value_or(unknownShape(tensor)); },
      [&] { return unknownShape(tensor); });
  for (LinearSum& size : shape.sizes) size = assumptions_.resolve(size);
  shape.numel = assumptions_.resolve(shape.numel);
  return shape;
}

LinearSum Facts::size(Value* tensor, int64_t dimension) {
  if (dimension == 1 && widths_.contains(tensor->unique()) && !isShapeIgnored(tensor))
    return number(widths_[tensor->unique()]);
  const Shape known = shape(tensor);
  if (dimension < std::ssize(known.sizes)) return known.sizes[static_cast<size_t>(dimension)];
  const auto part = isShapeIgnored(tensor) ? std::nullopt : partOf(tensor);
  return part ? assumptions_.measure(Measure::Kind::Size, *part, dimension)
              : unknownSize(tensor, dimension);
}

std::optional<int64_t> Facts::settledSize(Value* tensor, int64_t dimension) {
  return asNumber(assumptions_.settle(size(tensor, dimension)));
}

std::optional<int64_t> Facts::dimension(Value* tensor, const Value* dimension) {
  const auto given = constantInt(dimension);
  if (!given || *given >= 0) return given;
  const auto rank = shape(tensor).knownRank();
  return rank && *rank + *given >= 0 ? std::optional(*rank + *given) : std::nullopt;
}

void Facts::ignoreShapes(std::unordered_set<size_t> values) {
  ignoredShapes_ = std::move(values);
  forgetShapes();
}

void Facts::forgetShapes() {
  // New maps, since clear() would sweep all the buckets each time.
  Memo<Shape>().swap(shapes_);
  Memo<LinearSum>().swap(integers_);
  revision_ = assumptions_.revision();
}

}  // namespace recfuse
