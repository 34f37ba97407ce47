#include "tools/inspect/noise.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty_like.h>

#include <bit>
#include <cmath>

namespace recfuse {
namespace {

// A longer sum is expected to be split, as torch's are.
constexpr int64_t kMaxTerms = 16384;

double epsilonOf(c10::ScalarType dtype) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "epsilonOf", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::epsilon());
  });
}

// SplitMix64's finalizer.
uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

// The difference of two uniform numbers, scaled to a variance of 1.
double drawFor(double value, uint64_t seed) {
  const uint64_t bits = scrambled(std::bit_cast<uint64_t>(value) + seed);
  constexpr double kRootOfSix = 2.449489742783178;
  return static_cast<double>(static_cast<int64_t>(bits >> 32U) -
                             static_cast<int64_t>(bits & UINT32_MAX)) *
         (kRootOfSix / UINT32_MAX);
}

template <class T>
void addNoise(const at::Tensor& source, const at::Tensor& tensor, const Noise& noise) {
  // In the order in which `tensor` lies in memory.
  const auto beside = [&](const at::Tensor& other, c10::ScalarType dtype) {
    const bool fits = !other.defined() ||
                      (other.is_cpu() && other.scalar_type() == dtype &&
                       other.sizes() == tensor.sizes() && other.strides() == tensor.strides());
    return fits ? other : at::empty_like(tensor, dtype).copy_(other);
  };
  const at::Tensor given = beside(source, tensor.scalar_type());
  const at::Tensor where = beside(noise.where, at::kBool);
  const at::Tensor scale = beside(noise.scale, tensor.scalar_type());
  const bool* moves = where.defined() ? where.const_data_ptr<bool>() : nullptr;
  const T* sizes = scale.defined() ? scale.const_data_ptr<T>() : nullptr;
  const T* values = given.const_data_ptr<T>();
  T* results = tensor.mutable_data_ptr<T>();
  const double level = noiseLevel(tensor.scalar_type(), noise.terms);
  const auto largest = static_cast<double>(std::numeric_limits<T>::max());
  const uint64_t seed = scrambled(noise.seed);
  for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
    const auto value = static_cast<double>(values[i]);
    const double size = sizes == nullptr
                            ? std::abs(value)
                            : std::max(std::abs(value), std::abs(static_cast<double>(sizes[i])));
    const double step = moves == nullptr || moves[i] ? level : 0.0;
    const double moved = value + size * step * drawFor(value, seed);
    // Infinities and NaN stay, and none are made.
    results[i] = static_cast<T>(std::abs(moved) <= largest ? moved : value);
  }
}

}  // namespace

bool isPlainFloat(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.element_size() > 1 &&
         tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_meta();
}

double noiseLevel(c10::ScalarType dtype, int64_t terms) {
  // Half precision is computed in float32, and rounded once. Even with one term, a function such
  // as exp is off by a bit or two.
  const double ofResult = 0.75 * epsilonOf(dtype);
  const double ofSteps = epsilonOf(at::toOpMathType(dtype)) *
                         std::sqrt(1 + static_cast<double>(std::min(terms, kMaxTerms)) / 4);
  return std::hypot(ofResult, ofSteps);
}

at::Tensor withNoise(const at::Tensor& tensor, const Noise& noise) {
  const at::Tensor copy = at::empty_like(tensor, tensor.options().device(c10::kCPU));
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, copy.scalar_type(), "withNoise",
                                  [&] { addNoise<scalar_t>(tensor, copy, noise); });
  return copy.to(tensor.device());
}

}  // namespace recfuse
