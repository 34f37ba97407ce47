// The shapes of the ops that sparse glue is made of. A rule describes the result of a call that did
// not raise; any op without a rule gives an unknown shape.
#include <algorithm>

#include "passes/analysis/facts.h"

namespace recfuse {
namespace {

constexpr int64_t kRank = -1;
constexpr int64_t kNumel = -2;

using Sizes = std::vector<LinearSum>;

std::optional<LinearSum> product(const Sizes& sizes) {
  LinearSum total = number(1);
  for (const LinearSum& size : sizes) {
    if (!asNumber(total) && !asNumber(size)) return std::nullopt;
    total = asNumber(size) ? total * size.constant : size * total.constant;
    if (!isModest(total)) return std::nullopt;
  }
  return total;
}

bool keepsShape(Node* node) {
  static const Names kNamed{"aten::contiguous",
                            "aten::cpu",
                            "aten::cumsum",
                            "aten::detach",
                            "aten::dropout",
                            "aten::layer_norm",
                            "aten::pin_memory",
                            "aten::softmax",
                            "aten::to",
                            "aten::type_as",
                            "fbgemm::asynchronous_exclusive_cumsum",
                            "fbgemm::asynchronous_inclusive_cumsum"};
  if (kNamed.contains(nameOf(node))) return true;
  const jit::Operator* op = node->maybeOperator();
  const auto holds = [](const Value* input) { return holdsTensor(input->type()); };
  return op != nullptr && std::ranges::count(op->getTags(), at::Tag::pointwise) > 0 &&
         std::ranges::count_if(node->inputs(), holds) == 1;
}

}  // namespace

// The shape of one value.
class ShapeRules {
 public:
  ShapeRules(Facts& facts, Value* value) : facts_(facts), value_(value), node_(value->node()) {}

  Shape apply() {
    if (const auto tensor = constantTensor(value_); tensor && tensor->defined()) {
      Sizes sizes;
      for (const int64_t size : tensor->sizes()) sizes.push_back(number(size));
      return ranked(sizes);
    }
    if (const auto part = facts_.partOf(value_)) return ofRequest(*part);
    if (Node* producer = unpackedFrom(value_)) return ofPiece(producer).value_or(unknown());
    if (node_->kind() == c10::prim::If) return ofBranches().value_or(unknown());
    if (node_->kind() == c10::prim::unchecked_cast) return input(0);
    if (isCat(node_)) return ofCat().value_or(unknown());
    if (isOp(node_, "aten::zeros") || isOp(node_, "aten::empty"))
      return ofSizes(node_->input(0)).value_or(unknown());
    if (node_->inputs().empty() || !isTensor(node_->input(0))) return unknown();
    if (keepsShape(node_)) return input(0);
    auto shape = ofView();
    if (!shape) shape = ofLookup();
    if (!shape) shape = ofOthers();
    return shape.value_or(unknown());
  }

 private:
  using Result = std::optional<Shape>;

  Assumptions& assumptions() { return facts_.assumptions(); }
  Shape input(size_t i) { return facts_.shape(node_->input(i)); }
  Shape unknown() { return facts_.unknownShape(value_); }
  LinearSum unknownSize(size_t dimension) {
    return assumptions().unknown(value_->unique(), static_cast<int64_t>(dimension), true);
  }

  Shape ranked(const Sizes& sizes) {
    return {number(std::ssize(sizes)), sizes, product(sizes).value_or(unknown().numel)};
  }

  // As `base` but for one dimension, whose size is unknown if not given.
  Shape resized(const Shape& base, std::optional<int64_t> dimension,
                const std::optional<LinearSum>& size) {
    if (!base.knownRank()) return {base.rank, {}, unknown().numel};
    Sizes sizes = base.sizes;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (!dimension || *dimension == static_cast<int64_t>(i))
        sizes[i] = dimension && size ? *size : unknownSize(i);
    }
    return ranked(sizes);
  }

  Result without(const Shape& base, std::optional<int64_t> dimension) {
    if (!base.knownRank()) return Shape{base.rank - number(1), {}, unknown().numel};
    if (!dimension || *dimension >= std::ssize(base.sizes)) return std::nullopt;
    Sizes sizes = base.sizes;
    sizes.erase(sizes.begin() + *dimension);
    return ranked(sizes);
  }

  Shape ofRequest(PartId part) {
    using Kind = Measure::Kind;
    Shape shape{assumptions().settle(assumptions().measure(Kind::Rank, part)),
                {},
                assumptions().measure(Kind::Numel, part)};
    const int64_t rank = shape.knownRank().value_or(0);
    for (int64_t i = 0; i < rank; ++i)
      shape.sizes.push_back(rank == 1 ? shape.numel : assumptions().measure(Kind::Size, part, i));
    return shape;
  }

  Result ofSizes(Value* list) {
    const auto elements = listElements(list);
    if (!elements) return std::nullopt;
    Sizes sizes;
    for (Value* element : *elements) sizes.push_back(facts_.integer(element));
    return ranked(sizes);
  }

  Result ofPiece(Node* producer) {
    const size_t index = value_->offset();
    if (isOp(producer, "fbgemm::permute_multi_embedding")) {
      const auto inputs = listElements(producer->input(0));
      const auto widths = listElements(producer->inputs().back());
      if (!inputs || inputs->empty() || !widths || index >= widths->size()) return std::nullopt;
      return ranked({facts_.size(inputs->front(), 0), facts_.integer((*widths)[index])});
    }
    const bool unbinds = isOp(producer, "aten::unbind");
    if (!unbinds && !isSplit(producer) && !isOp(producer, "aten::chunk")) return std::nullopt;
    const Shape base = facts_.shape(producer->input(0));
    const auto along = facts_.dimension(producer->input(0), producer->inputs().back());
    if (unbinds) return without(base, along);
    const auto sizes = listElements(producer->input(1));
    return resized(base, along,
                   sizes && index < sizes->size() ? std::optional(facts_.integer((*sizes)[index]))
                                                  : std::nullopt);
  }

  Result ofBranches() {
    Value* first = node_->blocks()[0]->outputs()[value_->offset()];
    Value* second = node_->blocks()[1]->outputs()[value_->offset()];
    const Shape a = facts_.shape(first);
    const Shape b = facts_.shape(second);
    if (a.rank != b.rank) return std::nullopt;
    if (!a.knownRank()) return resized(a, {}, {});
    Sizes sizes = a.sizes;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] != b.sizes[i]) sizes[i] = unknownSize(i);
    }
    return ranked(sizes);
  }

  Result ofCat() {
    const auto pieces = listElements(node_->input(0));
    if (!pieces || pieces->empty()) return std::nullopt;
    const Shape first = facts_.shape(pieces->front());
    const auto along = facts_.dimension(pieces->front(), node_->input(1));
    // cat skips empty 1-D pieces, whatever the rank of the others.
    bool sameRank = true;
    LinearSum extent;
    LinearSum numel;
    for (Value* piece : *pieces) {
      const Shape shape = facts_.shape(piece);
      sameRank = sameRank && facts_.assume(equal(shape.rank, first.rank));
      numel = numel + shape.numel;
      if (along)
        extent = extent + (first.knownRank() == 1 ? shape.numel : facts_.size(piece, *along));
    }
    Shape shape = sameRank ? resized(first, along, extent) : unknown();
    if (!sameRank && first.knownRank() > 1) shape = resized(first, along, {});
    shape.numel = std::move(numel);
    return shape;
  }

  Result ofReshape() {
    Result shape = ofSizes(node_->input(1));
    if (!shape) return std::nullopt;
    const LinearSum numel = input(0).numel;
    Sizes& sizes = shape->sizes;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (asNumber(sizes[i]) != -1) {
        // A size that is computed might be -1 too.
        if (!facts_.assume(atLeast(sizes[i], number(0)))) sizes[i] = unknownSize(i);
        continue;
      }
      sizes[i] = number(1);
      const auto others = product(sizes);
      sizes[i] = (others ? divide(numel, *others) : std::nullopt).value_or(unknownSize(i));
    }
    return Shape{shape->rank, sizes, numel};
  }

  // For an exact division. TorchRec views n lengths as [-1, n // keys].
  std::optional<LinearSum> divide(const LinearSum& numel, const LinearSum& divisor) {
    if (asNumber(divisor) > 0) return assumptions().quotient(numel, divisor.constant);
    const auto keys = assumptions().divisorOf(divisor, numel);
    return keys && facts_.assume(equal(divisor * *keys, numel)) ? std::optional(number(*keys))
                                                                : std::nullopt;
  }

  Result ofSlice() {
    const Shape base = input(0);
    const auto along = facts_.dimension(node_->input(0), node_->input(1));
    if (!along || constantInt(node_->input(4)) != 1) return resized(base, along, {});
    const LinearSum whole = facts_.size(node_->input(0), *along);
    const auto bound = [&](Value* given, const LinearSum& absent) -> std::optional<LinearSum> {
      if (isNone(given)) return absent;
      if (!isInt(given)) return std::nullopt;
      const LinearSum at = facts_.integer(given);
      if (asNumber(at) == INT64_MAX) return whole;
      if (const auto index = asNumber(at)) return *index < 0 ? whole + at : at;
      // -n counts from the end, unless n is 0.
      return assumptions().decide(greater(at, number(0))) == false ? std::nullopt
                                                                   : std::optional(at);
    };
    const auto start = bound(node_->input(2), number(0));
    const auto end = bound(node_->input(3), whole);
    const auto holds = [&](const Condition& condition) {
      return assumptions().decide(condition) == true;
    };
    // Slices clamp their bounds. A bound that was computed from the sizes is surely meant to fit.
    const bool computed = end && !asNumber(*end);
    const auto fits = [&](const Condition& condition) {
      return computed ? facts_.assume(condition) : holds(condition);
    };
    const bool inside = start && end && fits(atLeast(*start, number(0))) &&
                        fits(atLeast(*end, *start)) && fits(atLeast(whole, *end));
    return resized(base, along, inside ? std::optional(*end - *start) : std::nullopt);
  }

  Result ofView() {
    const std::string_view name = nameOf(node_);
    Value* self = node_->input(0);
    if (name == "aten::view" || name == "aten::reshape") return ofReshape();
    if (name == "aten::slice") return ofSlice();
    if (name == "aten::select") return without(input(0), facts_.dimension(self, node_->input(1)));
    if (name == "aten::narrow")
      return resized(input(0), facts_.dimension(self, node_->input(1)),
                     facts_.integer(node_->input(3)));
    if (name == "aten::flatten" && constantInt(node_->input(1)) == 0 &&
        constantInt(node_->input(2)) == -1) {
      return ranked({input(0).numel});
    }
    const bool expands = name == "aten::expand";
    if (!expands && name != "aten::tile" && name != "aten::repeat") return std::nullopt;
    const Shape base = input(0);
    Result shape = ofSizes(node_->input(1));
    if (!shape || shape->rank != base.rank) return std::nullopt;
    for (size_t i = 0; i < base.sizes.size(); ++i) {
      LinearSum& size = shape->sizes[i];
      if (!expands) {
        size = product({size, base.sizes[i]}).value_or(unknownSize(i));
      } else if (assumptions().decide(atLeast(size, number(0))) != true) {
        size = asNumber(size) == -1 ? base.sizes[i] : unknownSize(i);
      }
    }
    return ranked(shape->sizes);
  }

  Result ofLookup() {
    if (isOp(node_, "aten::embedding") && input(1).knownRank()) {
      Sizes sizes = input(1).sizes;
      sizes.push_back(facts_.size(node_->input(0), 1));
      return ranked(sizes);
    }
    if (isOp(node_, "aten::embedding_bag") && value_->offset() == 0) {
      const auto hasLast = constantBool(argument(node_, "include_last_offset"));
      const LinearSum offsets = facts_.size(node_->input(2), 0);
      return ranked({hasLast ? offsets - number(*hasLast ? 1 : 0) : unknownSize(0),
                     facts_.size(node_->input(0), 1)});
    }
    if (!isTableBatchedLookup(node_)) return std::nullopt;
    constexpr int64_t kMean = 1;
    const auto mode = constantInt(argument(node_, "pooling_mode"));
    const auto tables = asNumber(facts_.shape(argument(node_, "D_offsets")).numel - number(1));
    // A quantized result, whose dtype has no rule, has extra columns.
    if (!mode || *mode > kMean || !facts_.knownDtype(value_) || tables.value_or(0) <= 0)
      return std::nullopt;
    const LinearSum bags = facts_.size(argument(node_, "offsets"), 0) - number(1);
    return ranked({assumptions().quotient(bags, tables.value_or(1)),
                   facts_.integer(argument(node_, "total_D"))});
  }

  Result ofOthers() {
    const std::string_view name = nameOf(node_);
    if (name == "aten::new_zeros") return ofSizes(node_->input(1));
    if (name == "aten::gather" && isInt(node_->input(1))) return input(2);
    if (name == "fbgemm::offsets_range") return ranked({facts_.integer(node_->input(1))});
    if (isJaggedPermute(node_)) {
      if (value_->offset() == 2 && input(3).knownRank() != 1) return std::nullopt;
      if (value_->offset() > 0) return ranked({unknownSize(0)});
      if (name == "fbgemm::permute_1D_sparse_data") return ranked({input(0).numel});
      return ranked({input(0).numel, facts_.size(node_->input(1), 1)});
    }
    const bool scans = name == "fbgemm::asynchronous_complete_cumsum";
    const bool differs = name == "aten::diff" && constantInt(node_->input(1)) == 1 &&
                         constantInt(node_->input(2)) == -1 && isNone(node_->input(3)) &&
                         isNone(node_->input(4));
    if (differs) facts_.assumeRank(node_->input(0), 1);
    const bool sums = name == "aten::sum" && constantBool(argument(node_, "keepdim")) == false;
    if (!scans && !differs && !sums && name != "aten::linear" && !isPooledPermute(node_))
      return std::nullopt;

    const Shape base = input(0);
    const int64_t last = std::ssize(base.sizes) - 1;
    if (sums) {
      const auto dims = listElements(node_->input(1));
      return dims && dims->size() == 1 && base.knownRank()
                 ? without(base, facts_.dimension(node_->input(0), dims->front()))
                 : std::nullopt;
    }
    if (name == "aten::linear" && input(1).knownRank() != 2) return std::nullopt;
    if (last < 0) return resized(base, {}, {});
    if (scans) return resized(base, last, base.sizes.back() + number(1));
    if (differs) {
      const bool filled = facts_.assume(greater(base.sizes.back(), number(0)));
      return resized(base, last,
                     filled ? std::optional(base.sizes.back() - number(1)) : std::nullopt);
    }
    return name == "aten::linear" ? resized(base, last, input(1).sizes[0]) : resized(base, 1, {});
  }

  Facts& facts_;
  Value* value_;
  Node* node_;
};

Shape Facts::unknownShape(Value* tensor) {
  return {assumptions_.unknown(tensor->unique(), kRank, true),
          {},
          assumptions_.unknown(tensor->unique(), kNumel, true)};
}

Shape Facts::shape(Value* tensor) {
  if (isShapeIgnored(tensor)) return unknownShape(tensor);
  measured_.insert(tensor->unique());
  Shape shape = remember(
      shapes_, tensor, [&] { return ShapeRules(*this, tensor).apply(); },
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
              : assumptions_.unknown(tensor->unique(), dimension, true);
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
