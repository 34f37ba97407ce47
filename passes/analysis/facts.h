// What can be told about a run-time value from the nodes that make it. Queries walk back through
// the graph by the ops' rules; where they reach the request, they may add assumptions to the guard.
//
// The queries are in facts_request, facts_integers, facts_shapes, facts_dtypes and facts_placement.
#pragma once

#include <unordered_map>

#include "passes/analysis/assumptions.h"
#include "passes/ir/constant_pool.h"
#include "passes/rules/effects.h"

namespace recfuse {

// What a graph was found to change, so that no fact may rest on it.
struct Distrust {
  bool requestContainers = false;
  bool shapes = false;
  // A fast path is otherwise run only without it.
  bool autocast = false;
};

class Facts final : public Inference {
 public:
  Facts(Assumptions& assumptions, Distrust distrust, const ConstantPool& constants)
      : assumptions_(assumptions), distrust_(distrust), constants_(constants) {}

  Assumptions& assumptions() { return assumptions_; }

  // Runs a match or a question. If its result is false or empty, the assumptions that it made are
  // withdrawn, and nothing that it learned may be used.
  template <class Ask>
  auto tentatively(const Ask& ask) {
    const size_t mark = assumptions_.beginAttempt();
    auto result = ask();
    assumptions_.endAttempt(mark, static_cast<bool>(result));
    return result;
  }

  bool assume(const Condition& condition) override { return assumptions_.assume(condition); }
  std::optional<bool> decide(const Condition& condition) const override {
    return assumptions_.decide(condition);
  }

  // Where in the request the value is.
  std::optional<PartId> partOf(Value* value);
  bool assumePresent(Value* value) override;
  bool trustsRequestContainers() const { return !distrust_.requestContainers; }

  LinearSum integer(Value* value) override;
  LinearSum quotient(const LinearSum& dividend, int64_t divisor) override {
    return assumptions_.quotient(dividend, divisor);
  }
  LinearSum product(const LinearSum& a, const LinearSum& b) override {
    return assumptions_.product(a, b);
  }
  std::optional<int64_t> divisorOf(const LinearSum& sum, const LinearSum& dividend) const override {
    return assumptions_.divisorOf(sum, dividend);
  }
  std::optional<int64_t> knownInt(Value* value);
  // As knownInt, but the samples may pin widths and list lengths.
  std::optional<int64_t> settledInt(Value* value);
  std::optional<std::vector<int64_t>> settledInts(Value* list);
  Condition condition(Value* test);
  // If the test asks whether something is empty: its outcome, once the guard says that it is not.
  std::optional<bool> assumeNotEmpty(Value* test);
  std::optional<int64_t> listLength(Value* list) override;
  // For an optional result of an op.
  static std::optional<bool> holdsValue(Value* optional);

  Shape shape(Value* tensor) override;
  Shape unknownShape(const Value* tensor) override;
  LinearSum size(Value* tensor, int64_t dimension) override;
  LinearSum unknownSize(const Value* tensor, int64_t dimension) override;
  std::optional<int64_t> settledSize(Value* tensor, int64_t dimension) override;
  std::optional<int64_t> dimension(Value* tensor, const Value* dimension) override;
  // A match may know a width that the rules do not.
  void learnWidth(const Value* tensor, int64_t width) { keep(widths_, tensor, width); }
  // Whether some fact rests on the tensor's shape or strides.
  bool wasMeasured(const Value* tensor) const { return measured_.contains(tensor->unique()); }
  // After a pass has put a value of known shape in the place of another.
  void forgetShapes();
  // From now on, nothing is known of the shape of these values, given by their unique().
  void ignoreShapes(std::unordered_set<size_t> values);

  Dtype dtype(Value* tensor) override;
  // What is remembered of dtypes points at values, so call this once some have been replaced.
  void forgetDtypes() { dtypes_.clear(); }
  std::optional<c10::ScalarType> knownDtype(Value* tensor) override;
  std::optional<c10::ScalarType> settledDtype(Value* tensor);
  bool assumeDtype(Value* tensor, DtypeSet dtypes) override;
  bool haveSameDtype(Value* a, Value* b);
  Value* castTarget(Node* to) override;
  // Known without a new assumption.
  bool keepsDtype(Node* to);
  std::optional<c10::ScalarType> settledCast(Node* to);

  bool isOnModelDevice(Value* value) override;
  bool isContiguous(Value* tensor) override;
  const at::Tensor& pooledConstant(size_t index) const override {
    return constants_.tensors().at(index);
  }

  // Only such a node may be dropped when its result is not needed.
  bool cannotRaise(Node* node) {
    return tentatively([&] { return ask(&Rule::safe, node, nullptr); });
  }

 private:
  template <class T>
  using Memo = std::unordered_map<size_t, T>;
  template <class T>
  using RuleFunction = T (*Rule::*)(const Call&);

  // False or empty where the rule has no answer.
  template <class T>
  T ask(RuleFunction<T> function, Node* node, Value* result) {
    const Rule* rule = ruleOf(node);
    if (rule == nullptr || rule->*function == nullptr) return {};
    const bool applies = (rule->traits & kAnyFirstInput) != 0 ||
                         (!node->inputs().empty() && isTensor(node->input(0)));
    return applies ? (rule->*function)({*this, node, result}) : T{};
  }
  // Asks the op that made the tensor, or the list that it came out of.
  template <class T>
  T askMaker(RuleFunction<T> function, Value* tensor) {
    Node* maker = unpackedFrom(tensor);
    if (maker == nullptr) return ask(function, tensor->node(), tensor);
    const bool describesItems = isTrusted(maker) && (ruleOf(maker)->length != nullptr ||
                                                     nameOf(maker).starts_with("recfuse::"));
    return describesItems ? ask(function, maker, tensor) : T{};
  }

  template <class T>
  T keep(Memo<T>& memo, const Value* value, T answer) {
    assumptions_.ifWithdrawn([&memo, key = value->unique()] { memo.erase(key); });
    return memo[value->unique()] = std::move(answer);
  }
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
    return keep(memo, value, std::move(result));
  }

  std::optional<PartId> itemOf(Value* container, const IValue& indexOrKey, const TypePtr& type);
  std::optional<LinearSum> computeInteger(Value* value);
  std::optional<LinearSum> requestItem(Node* cast);
  std::optional<LinearSum> computeArithmetic(Node* node);
  std::optional<Condition> comparison(Node* node);
  std::optional<Condition> sizesTest(Node* node);
  std::optional<Condition> dtypeTest(Node* node);
  std::optional<bool> requestTest(Node* node);
  std::optional<bool> tensorTest(Node* node);
  bool isShapeIgnored(const Value* tensor) const {
    return distrust_.shapes || ignoredShapes_.contains(tensor->unique());
  }
  std::optional<Shape> computeShape(Value* tensor);
  bool computeIsOnModelDevice(Value* value);

  Assumptions& assumptions_;
  Distrust distrust_;
  const ConstantPool& constants_;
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

}  // namespace recfuse
