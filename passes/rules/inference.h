// What a rule may ask about the values of a graph. Facts, in analysis/, gives the answers.
#pragma once

#include "passes/ir/graph.h"
#include "passes/rules/arithmetic.h"

namespace recfuse {

inline constexpr DtypeSet kIndexDtypes = dtypeBit(c10::kInt) | dtypeBit(c10::kLong);
inline constexpr DtypeSet kFloatDtypes =
    dtypeBit(c10::kFloat) | dtypeBit(c10::kHalf) | dtypeBit(c10::kBFloat16);

using Sizes = std::vector<LinearSum>;

struct Shape {
  LinearSum rank;
  // Empty unless the rank is a number.
  Sizes sizes;
  LinearSum numel;

  std::optional<int64_t> knownRank() const { return asNumber(rank); }
};

// The promotion of a fixed dtype and those of some tensors.
struct Dtype {
  std::optional<c10::ScalarType> fixed;
  std::vector<Value*> like;

  bool operator==(const Dtype&) const = default;
};

// An answer holds wherever its value is defined, given the guard. Where it depends on the request,
// asking may add an assumption to the guard.
class Inference {
 public:
  virtual ~Inference() = default;

  // Adds the condition to the guard, unless it is known. False if it cannot be made to hold.
  virtual bool assume(const Condition& condition) = 0;
  // With no new assumption.
  virtual std::optional<bool> decide(const Condition& condition) const = 0;
  // For a part of the request.
  virtual bool assumePresent(Value* value) = 0;

  // For an int or a bool.
  virtual LinearSum integer(Value* value) = 0;
  // As Python's //, for a positive divisor.
  virtual LinearSum quotient(const LinearSum& dividend, int64_t divisor) = 0;
  // For two numbers that are not negative where the product is used.
  virtual LinearSum product(const LinearSum& a, const LinearSum& b) = 0;
  // The d for which `sum` is quotient(dividend, d).
  virtual std::optional<int64_t> divisorOf(const LinearSum& sum,
                                           const LinearSum& dividend) const = 0;
  virtual std::optional<int64_t> listLength(Value* list) = 0;

  virtual Shape shape(Value* tensor) = 0;
  virtual Shape unknownShape(const Value* tensor) = 0;
  virtual LinearSum size(Value* tensor, int64_t dimension) = 0;
  virtual LinearSum unknownSize(const Value* tensor, int64_t dimension) = 0;
  // The samples may pin a width.
  virtual std::optional<int64_t> settledSize(Value* tensor, int64_t dimension) = 0;
  // The dimension counted from the front, if that can be told.
  virtual std::optional<int64_t> dimension(Value* tensor, const Value* dimension) = 0;
  bool assumeRank(Value* tensor, int64_t rank) {
    return assume(equal(shape(tensor).rank, number(rank)));
  }

  virtual Dtype dtype(Value* tensor) = 0;
  virtual std::optional<c10::ScalarType> knownDtype(Value* tensor) = 0;
  // `dtypes` must be closed under promotion.
  virtual bool assumeDtype(Value* tensor, DtypeSet dtypes) = 0;
  // For a cast that moves nothing and sets no memory format: the value that gives its dtype, an
  // int or a tensor. That is its own input if it names none. Else null.
  virtual Value* castTarget(Node* to) = 0;

  // For a tensor, a list of tensors or a Device.
  virtual bool isOnModelDevice(Value* value) = 0;
  virtual bool isContiguous(Value* tensor) = 0;

  // An entry of the module's list of constants.
  virtual const at::Tensor& pooledConstant(size_t index) const = 0;
};

}  // namespace recfuse
