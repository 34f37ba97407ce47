// Which nodes cannot raise. Only those may be dropped when their result is not needed.
#include <algorithm>

#include "passes/analysis/facts.h"

namespace recfuse {
namespace {

const Names kAlwaysSafe{
    "aten::__contains__", "aten::__is__",        "aten::__isnot__",     "aten::__not__",
    "aten::detach",       "aten::dim",           "aten::format",        "aten::items",
    "aten::keys",         "aten::list",          "aten::numel",         "aten::pin_memory",
    "prim::Constant",     "prim::CreateObject",  "prim::DictConstruct", "prim::GetAttr",
    "prim::If",           "prim::ListConstruct", "prim::NumToTensor",   "prim::TupleConstruct",
    "prim::TupleIndex",   "prim::TupleUnpack",   "prim::Uninitialized", "prim::device",
    "prim::dtype",        "prim::is_cpu",        "prim::is_cuda",       "prim::is_meta",
    "prim::isinstance",   "prim::layout",        "prim::type",          "prim::unchecked_cast"};

// On numbers, strings and lists.
const Names kSafeWithoutTensors{"aten::Bool", "aten::Float", "aten::__and__", "aten::__or__",
                                "aten::add",  "aten::eq",    "aten::ge",      "aten::gt",
                                "aten::le",   "aten::len",   "aten::lt",      "aten::mul",
                                "aten::ne",   "aten::neg",   "aten::sub",     "aten::sum"};

bool isSafeOnScalars(Node* node) {
  const std::string_view name = nameOf(node);
  if (kSafeWithoutTensors.contains(name)) return true;
  if (name == "prim::min" || name == "prim::max") return node->inputs().size() == 2;
  const bool divides = name == "aten::floordiv" || name == "aten::remainder" || name == "aten::div";
  return divides && constantInt(node->input(1)).value_or(0) > 0;
}

class SafetyRules {
 public:
  SafetyRules(Facts& facts, Node* node) : facts_(facts), node_(node), self_(node->input(0)) {}

  bool ofTensorOp() {
    const std::string_view name = nameOf(node_);
    if (name == "aten::size") return node_->inputs().size() == 1 || hasDimension(node_->input(1));
    if (name == "aten::len") return facts_.assume(greater(facts_.shape(self_).rank, number(0)));
    if (name == "aten::Int")
      return isOp(self_->node(), "prim::NumToTensor") && isInt(self_->node()->input());
    if (name == "aten::to") return facts_.castTarget(node_) != nullptr;
    if (name == "aten::view") return facts_.isContiguous(self_) && fillsSizes();
    if (name == "aten::reshape") return fillsSizes();
    if (name == "aten::slice")
      return constantInt(node_->input(4)) > 0 && hasDimension(node_->input(1));
    if (name == "aten::unbind" || name == "aten::cumsum") return hasDimension(node_->input(1));
    if (name == "aten::narrow")
      return isInt(node_->input(2)) && hasWindow(facts_.integer(node_->input(3)));
    if (name == "aten::select") return hasWindow(number(1));
    if (name == "aten::new_zeros") return areSizes(node_->input(1));
    if (name == "aten::sum") return sumsKnownDimensions();
    if (name == "aten::diff")
      return facts_.shape(node_->output()).knownRank() == 1 &&
             facts_.assumeDtype(self_, kIndexDtypes);
    if (isSplit(node_)) return splitsEvenly();
    if (name == "prim::tolist") {
      const bool asInts = constantInt(node_->input(1)) == 1 && constantInt(node_->input(2)) == 0;
      return asInts && facts_.assumeRank(self_, 1) && facts_.assumeDtype(self_, kIndexDtypes) &&
             facts_.isOnModelDevice(self_);
    }
    return isFbgemmScan(node_) && facts_.assumeDtype(self_, kIndexDtypes) &&
           (facts_.shape(self_).knownRank() == 2 || facts_.assumeRank(self_, 1));
  }

  bool ofCat() {
    const auto pieces = listElements(self_);
    if (!pieces || pieces->empty() || !facts_.isOnModelDevice(self_)) return false;
    const Shape first = facts_.shape(pieces->front());
    const auto along = facts_.dimension(pieces->front(), node_->input(1));
    return along && *along < std::ssize(first.sizes) &&
           std::ranges::all_of(
               *pieces,
               [&](Value* piece) {
                 bool fits = facts_.assume(equal(facts_.shape(piece).rank, first.rank));
                 for (int64_t i = 0; fits && i < std::ssize(first.sizes); ++i) {
                   fits = i == *along || facts_.assume(equal(facts_.size(piece, i),
                                                             first.sizes[static_cast<size_t>(i)]));
                 }
                 return fits;
               });
  }

  bool areSizes(Value* list) {
    const auto sizes = listElements(list);
    return sizes && std::ranges::all_of(*sizes, [&](Value* size) {
             return facts_.assume(atLeast(facts_.integer(size), number(0)));
           });
  }

 private:
  bool hasDimension(Value* dimension) {
    const auto given = constantInt(dimension);
    return given && facts_.assume(greater(facts_.shape(self_).rank,
                                          number(*given < 0 ? -(*given + 1) : *given)));
  }

  std::optional<LinearSum> extentAlong(Value* dimension) {
    const auto along = hasDimension(dimension) ? facts_.dimension(self_, dimension) : std::nullopt;
    return along ? std::optional(facts_.size(self_, *along)) : std::nullopt;
  }

  bool hasWindow(const LinearSum& length) {
    const auto extent = extentAlong(node_->input(1));
    const LinearSum start = facts_.integer(node_->input(2));
    return extent && facts_.assume(atLeast(start, number(0))) &&
           facts_.assume(atLeast(length, number(0))) &&
           facts_.assume(atLeast(*extent, start + length));
  }

  bool splitsEvenly() {
    const auto extent = extentAlong(node_->input(2));
    if (!extent || constantInt(node_->input(1)) > 0) return extent.has_value();
    if (!areSizes(node_->input(1))) return false;
    LinearSum total;
    for (Value* size : node_->input(1)->node()->inputs()) total = total + facts_.integer(size);
    return facts_.assume(equal(total, *extent));
  }

  bool sumsKnownDimensions() {
    if (node_->inputs().size() == 2) return true;
    const auto dims = listElements(node_->input(1));
    return dims && dims->size() == 1 && hasDimension(dims->front());
  }

  // The sizes asked for hold all the elements. One size may be computed, and one may be -1.
  bool fillsSizes() {
    const auto asked = listElements(node_->input(1));
    if (!asked) return false;
    const Shape result = facts_.shape(node_->output());
    LinearSum given = number(1);
    LinearSum total = number(1);
    size_t inferred = 0;
    for (size_t i = 0; i < result.sizes.size(); ++i) {
      const LinearSum& size = result.sizes[i];
      const bool infers = constantInt((*asked)[i]) == -1;
      inferred += infers ? 1 : 0;
      if (!asNumber(total) && !asNumber(size)) return false;
      if (!infers && size != facts_.integer((*asked)[i])) return false;
      total = asNumber(size) ? total * size.constant : size * total.constant;
      if (!infers) given = asNumber(size) ? given * size.constant : size * given.constant;
    }
    return result.sizes.size() == asked->size() && inferred <= 1 &&
           (inferred == 0 || facts_.assume(greater(given, number(0)))) &&
           facts_.assume(equal(total, result.numel));
  }

  Facts& facts_;
  Node* node_;
  Value* self_;
};

}  // namespace

bool Facts::cannotRaise(Node* node) {
  const std::string_view name = nameOf(node);
  if (kAlwaysSafe.contains(name)) return true;
  if (node->inputs().empty()) return false;
  if (name == "prim::ListUnpack") {
    const bool stable = node->outputs().empty() || unpackedFrom(node->output(0)) != nullptr ||
                        partOf(node->input());
    return stable && listLength(node->input()) == static_cast<int64_t>(node->outputs().size());
  }
  if (name == "aten::__getitem__") {
    const auto part = partOf(node->output());
    return part && !c10::NoneType::get()->isSubtypeOf(*node->output()->type()) &&
           assumptions_.assumePresent(*part);
  }
  SafetyRules rules(*this, node);
  if (isCat(node)) return rules.ofCat();
  if (name == "aten::zeros" || name == "aten::empty") return rules.areSizes(node->input(0));
  if (isTensor(node->input(0))) return rules.ofTensorOp();
  return std::ranges::none_of(node->inputs(), isTensor) && isSafeOnScalars(node);
}

}  // namespace recfuse
