// Walks the outcomes of two runs side by side.
#pragma once

#include "runtime/compare/outcomes.h"

namespace recfuse {

// Two tensors of one dtype, shape and device, or two numbers of one type.
struct Pair {
  size_t request;
  // Such as "request 0: the result[1]".
  std::string place;
  c10::IValue first;
  c10::IValue second;
};

struct Pairing {
  std::vector<Pair> pairs;
  // What no rounding explains: another type, shape, key or error.
  std::vector<std::string> differences;
  // Of the requests that raised in both.
  std::vector<std::string> errors;
};

// Pairs results, and requests as they are afterwards, as far as both runs went.
RECFUSE_API Pairing pairUp(const std::vector<Outcome>& firsts, const std::vector<Outcome>& seconds);

// A tensor or number of a pair, as a vector on the CPU.
RECFUSE_API at::Tensor elementsOf(const c10::IValue& value);

// NaN equals NaN.
RECFUSE_API at::Tensor whereEqual(const at::Tensor& a, const at::Tensor& b);

}  // namespace recfuse
