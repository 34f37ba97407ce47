// What can be told about a run-time value from the nodes that make it. Queries walk back through
// the graph; where they reach the request, they may add assumptions to the guard.
//
// A fact holds wherever its value is defined, given the guard. Each query has a file of its own:
// facts_request, facts_integers, facts_shapes, facts_dtypes, facts_placement and facts_safety.
#pragma once

#include <unordered_map>

#include "passes/analysis/assumptions.h"
#include "passes/ir/graph.h"

namespace recfuse {

inline constexpr DtypeSet kIndexDtypes = dtypeBit(c10::kInt) | dtypeBit(c10::kLong);
inline constexpr DtypeSet kFloatDtypes =
    dtypeBit(c10::kFloat) | dtypeBit(c10::kHalf) | dtypeBit(c10::kBFloat16);

struct Shape {
  LinearSum rank;
  // Empty unless the rank is a number.
  std::vector<LinearSum> sizes;
  LinearSum numel;

  std::optional<int64_t> knownRank() const { return asNumber(rank); }
};

// What a graph was found to change, so that no fact may rest on it.
struct Distrust {
  bool requestContainers = false;
  bool shapes = false;
};

class Facts {
 public:
  Facts(Assumptions& assumptions, Distrust distrust)
      : assumptions_(assumptions), distrust_(distrust) {}

  Assumptions& assumptions() { return assumptions_; }
  bool assume(const Condition& condition) { return assumptions_.assume(condition); }

  // Where in the request the value is.
  std::optional<PartId> partOf(Value* value);
  bool trustsRequestContainers() const { return !distrust_.requestContainers; }

  // For an int or a bool.
  LinearSum integer(Value* value);
  std::optional<int64_t> knownInt(Value* value);
  // As knownInt, but the samples may pin widths and list lengths.
  std::optional<int64_t> settledInt(Value* value);
  std::optional<std::vector<int64_t>> settledInts(Value* list);
  Condition condition(Value* test);
  // If the test asks whether something is empty: its outcome, once the guard says that it is not.
  std::optional<bool> assumeNotEmpty(Value* test);
  std::optional<int64_t> listLength(Value* list);
  // For an optional result of an op.
  static std::optional<bool> holdsValue(Value* optional);

  Shape shape(Value* tensor);
  // A negative dimension needs a known rank.
  LinearSum size(Value* tensor, int64_t dimension);
  std::optional<int64_t> settledSize(Value* tensor, int64_t dimension);
  // A pass may know a width that the rules do not.
  void learnWidth(const Value* tensor, int64_t width) { widths_[tensor->unique()] = width; }
  bool assumeRank(Value* tensor, int64_t rank) {
    return assume(equal(shape(tensor).rank, number(rank)));
  }
  // The dimension counted from the front, if that can be told.
  std::optional<int64_t> dimension(Value* tensor, const Value* dimension);
  // Whether some fact rests on the tensor's shape or strides.
  bool wasMeasured(const Value* tensor) const { return measured_.contains(tensor->unique()); }
  // From now on, nothing is known of the shape of these values, given by their unique().
  void ignoreShapes(std::unordered_set<size_t> values);

  // What is remembered of dtypes points at values, so call this once some have been replaced.
  void forgetDtypes() { dtypes_.clear(); }
  std::optional<c10::ScalarType> knownDtype(Value* tensor);
  std::optional<c10::ScalarType> settledDtype(Value* tensor);
  // `dtypes` must be closed under promotion.
  bool assumeDtype(Value* tensor, DtypeSet dtypes);
  bool haveSameDtype(Value* a, Value* b);
  // For a cast that moves nothing and sets no memory format: the value that gives its dtype, an
  // int or a tensor. That is its own input if it names none.
  Value* castTarget(Node* to);
  // Known without a new assumption.
  bool keepsDtype(Node* to);
  std::optional<c10::ScalarType> settledCast(Node* to);

  // For a tensor, a list of tensors or a Device.
  bool isOnModelDevice(Value* value);
  bool isContiguous(Value* tensor);

  bool cannotRaise(Node* node);

 private:
  // The promotion of a fixed dtype and those of some tensors.
  struct Dtype {
    std::optional<c10::ScalarType> fixed;
    std::vector<Value*> like;
    bool operator==(const Dtype&) const = default;
  };
  template <class T>
  using Memo = std::unordered_map<size_t, T>;
  friend class ShapeRules;

  // Bounds the recursion, and keeps each answer.
  template <class T, class Compute, class Unknown>
  T remember(Memo<T>& memo, const Value* value, const Compute& compute, const Unknown& unknown) {
    constexpr int kMaxDepth = 400;
    if (depth_ == 0 && revision_ != assumptions_.revision()) forgetShapes();
    if (const auto found = memo.find(value->unique()); found != memo.end()) return found->second;
    if (depth_ >= kMaxDepth) return unknown();
    ++depth_;
    T result = compute();
    --depth_;
    return memo[value->unique()] = std::move(result);
  }
  void forgetShapes();

  std::optional<PartId> itemOf(Value* container, const IValue& indexOrKey, const TypePtr& type);
  std::optional<LinearSum> computeInteger(Value* value);
  std::optional<LinearSum> computeArithmetic(Node* node);
  std::optional<Condition> comparison(Node* node);
  std::optional<Condition> sizesTest(Node* node);
  std::optional<Condition> dtypeTest(Node* node);
  std::optional<bool> requestTest(Node* node);
  bool isShapeIgnored(const Value* tensor) const {
    return distrust_.shapes || ignoredShapes_.contains(tensor->unique());
  }
  Shape unknownShape(Value* tensor);
  Dtype dtype(Value* tensor);
  std::optional<Dtype> computeDtype(Value* tensor);
  std::optional<Dtype> dtypeNamedBy(Value* value);
  bool computeIsOnModelDevice(Value* value);

  Assumptions& assumptions_;
  Distrust distrust_;
  std::unordered_set<size_t> ignoredShapes_;
  std::unordered_set<size_t> measured_;
  Memo<LinearSum> integers_;
  Memo<Shape> shapes_;
  Memo<int64_t> widths_;
  Memo<Dtype> dtypes_;
  Memo<bool> onModelDevice_;
  size_t revision_ = 0;
  int depth_ = 0;
};

// Ops that several analyses and passes know.
bool isSplit(const Node* node);
bool isCat(const Node* node);
bool isFbgemmScan(const Node* node);
bool isPooledPermute(const Node* node);
bool isJaggedPermute(const Node* node);
bool isTableBatchedLookup(const Node* node);

}  // namespace recfuse
