#include "passes/rules/call.h"

#include <algorithm>

namespace recfuse {

std::optional<LinearSum> productOf(const Sizes& sizes) {
  LinearSum total = number(1);
  for (const LinearSum& size : sizes) {
    if (!asNumber(total) && !asNumber(size)) return std::nullopt;
    total = asNumber(size) ? total * size.constant : size * total.constant;
    if (!isModest(total)) return std::nullopt;
  }
  return total;
}

Dtype promote(const std::vector<Dtype>& dtypes) {
  Dtype all;
  for (const Dtype& each : dtypes) {
    if (each.fixed) all.fixed = c10::promoteTypes(*each.fixed, all.fixed.value_or(*each.fixed));
    all.like.insert(all.like.end(), each.like.begin(), each.like.end());
  }
  std::ranges::sort(all.like, {}, &Value::unique);
  all.like.erase(std::unique(all.like.begin(), all.like.end()), all.like.end());
  return all;
}

Shape Call::ranked(const Sizes& sizes) const {
  return {number(std::ssize(sizes)), sizes,
          productOf(sizes).value_or(facts.unknownShape(result).numel)};
}

std::optional<Shape> Call::ofSizes(Value* list) const {
  const auto elements = listElements(list);
  if (!elements) return std::nullopt;
  return ranked(c10::fmap(*elements, [&](Value* element) { return facts.integer(element); }));
}

Shape Call::resized(const Shape& base, std::optional<int64_t> dimension,
                    const std::optional<LinearSum>& size) const {
  if (!base.knownRank()) return {base.rank, {}, facts.unknownShape(result).numel};
  Sizes sizes = base.sizes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!dimension || *dimension == static_cast<int64_t>(i))
      sizes[i] = dimension && size ? *size : unknownSize(i);
  }
  return ranked(sizes);
}

std::optional<Shape> Call::without(const Shape& base, std::optional<int64_t> dimension) const {
  if (!base.knownRank()) return Shape{base.rank - number(1), {}, facts.unknownShape(result).numel};
  if (!dimension || *dimension >= std::ssize(base.sizes)) return std::nullopt;
  Sizes sizes = base.sizes;
  sizes.erase(sizes.begin() + *dimension);
  return ranked(sizes);
}

std::optional<Dtype> Call::dtypeNamedBy(Value* value) const {
  if (isTensor(value)) return facts.dtype(value);
  if (isOp(value->node(), "prim::dtype")) return facts.dtype(value->node()->input());
  const int64_t code = constantInt(value).value_or(-1);
  if (code < 0 || code > static_cast<int64_t>(c10::kBFloat16) ||
      !isPlanDtype(static_cast<c10::ScalarType>(code)))
    return std::nullopt;
  return Dtype{static_cast<c10::ScalarType>(code)};
}

Dtype Call::promoted(c10::ArrayRef<Value*> tensors) const {
  return promote(c10::fmap(tensors, [&](Value* tensor) { return facts.dtype(tensor); }));
}

bool Call::hasDimension(size_t i) const {
  const auto given = constantInt(input(i));
  return given && facts.assume(greater(shape(0).rank, number(*given < 0 ? -(*given + 1) : *given)));
}

bool Call::areSizes(Value* list) const {
  const auto sizes = listElements(list);
  return sizes && std::ranges::all_of(*sizes, [&](Value* size) {
           return facts.assume(atLeast(facts.integer(size), number(0)));
         });
}

}  // namespace recfuse
