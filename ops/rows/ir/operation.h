// The arithmetic of maps and reductions. It is free of torch, since the kernels take it too.
#pragma once

#include <cstdint>

namespace recfuse::rows {

// A comparison gives 0 or 1, in the type of its operands.
enum class Operation : uint8_t {
  Add,
  AddInOrder,  // as a reduction; Add sums in blocks, which rounds less
  Sub,
  Mul,
  Div,
  // These five take integers, and the first two a positive divisor.
  Remainder,
  FloorDiv,
  BitAnd,
  BitOr,
  BitXor,
  Max,
  FirstMax,  // keeps a NaN only if it comes first, as aten::embedding_bag does
  Min,
  Less,
  AtMost,
  Equal,
  Unequal,
  Prelu,
  Pow,
  Where,
  MulAdd,
  Normalize,  // (x - mean) * scale + shift
  Relu,
  Abs,
  RoundToHalf,
  RoundToBfloat16,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Tanh,
  Erf,
  Gelu,
  Silu,
  Sigmoid,
};

enum class IdMap : uint8_t { At, FirstNotLess, FirstGreater };

constexpr int operandsOf(Operation operation) {
  return operation >= Operation::Relu        ? 1
         : operation == Operation::Normalize ? 4
         : operation >= Operation::Where     ? 3
                                             : 2;
}

const char* nameOf(Operation operation);

}  // namespace recfuse::rows
