// Moves floats by about as much as another way to compute them could.
#pragma once

#include <ATen/core/Tensor.h>

namespace recfuse {

// A dense tensor of float16, bfloat16, float32 or float64.
bool isPlainFloat(const at::Tensor& tensor);

// The relative spread of the noise for a sum of that many terms. It is several times the error of
// adding them one by one, which is the worst of the usual orders.
double noiseLevel(c10::ScalarType dtype, int64_t terms = 1);

struct Noise {
  uint64_t seed = 0;
  int64_t terms = 1;
  // If defined, only these elements move.
  at::Tensor where;
  // If defined, an element moves as if it were at least this large.
  at::Tensor scale;
};

// A copy in which each element has moved in proportion to its size. Equal elements move alike, so
// a row that is all -1e9 still gets equal shares from a softmax.
at::Tensor withNoise(const at::Tensor& tensor, const Noise& noise);

}  // namespace recfuse
