// The kernels of products that skip zeros or round, in each form that this processor can run.
#include "ops/core/tensors.h"
#include "ops/rows/cpu/packs.h"
#include "ops/rows/cpu/product_kernels.h"
#include "ops/rows/cpu/rounded_packs.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

using rows::Dot;

RECFUSE_TEST_ON(Products, "portable", "avx2", "avx512", "wide");

struct Way {
  std::optional<Dot> dot;
  bool alone = false;
  bool skipsZeros = true;
};

at::Tensor multiply(const at::Tensor& inputs, const at::Tensor& matrix, const Way& way) {
  static constexpr int32_t kFirst = 0;
  const int64_t depth = matrix.size(0);
  const int64_t width = matrix.size(1);
  const at::Tensor packed = rows::packMatrix(matrix);
  if (!way.skipsZeros) packed[-1].fill_(1);
  const at::Tensor rounded = way.dot ? rows::packRounded(matrix, *way.dot) : at::Tensor();
  const at::Tensor scratch = at::full({rows::scratchBytes(depth)}, 0xff, at::kByte);
  at::Tensor result = at::full({inputs.size(0), width}, NAN);
  rows::RowJob job{bytesOf(result), width * 4, inputs.size(0), 1, width, Number::F32};
  job.in[0] = {bytesOf(inputs), depth * 4, nullptr, &kFirst};
  // In two shares, as threads would take them.
  const int64_t panels = rows::panelShape().countFor(width);
  for (const auto& [first, end] : {std::pair(panels / 2, panels), {0, panels / 2}}) {
    rows::multiplyPacked(
        job, rows::Weights{.packed = packed.const_data_ptr<float>(),
                           .depth = depth,
                           .inStride = 1,
                           .firstPanel = first,
                           .endPanel = end,
                           .width = width,
                           .alone = way.alone,
                           .rounded = way.dot ? reinterpret_cast<const rows::RoundedWeights*>(
                                                    bytesOf(rounded))
                                              : nullptr,
                           .scratch = bytesOf(scratch)});
  }
  return result;
}

// Portable code has the arithmetic and the tiles of the fused forms, whatever the processor.
std::set<Dot> runnableDots() {
  if (cpu::simd() == cpu::Simd::Portable || cpu::simd() == cpu::Simd::Wide)
    return {Dot::Bytes, Dot::FusedBytes, Dot::Halves, Dot::FusedHalves};
  return {Dot::Bytes, Dot::Halves, rows::findProductKernel(Precision::Int8, true)->dot,
          rows::findProductKernel(Precision::Bfloat16, true)->dot};
}

// As a share of what is allowed: some deviations of the sum of `usual`'s terms.
double errorOver(const at::Tensor& inputs, const at::Tensor& usual, const at::Tensor& matrix,
                 Dot dot) {
  const auto product = [&](const at::Tensor& a, const at::Tensor& b) {
    return a.to(at::kDouble).mm(b.to(at::kDouble));
  };
  const at::Tensor allowed = product(usual.square(), matrix.square())
                                 .sqrt_()
                                 .add_(product(usual, matrix).abs_())
                                 .mul_(rows::takesBytes(dot) ? 0.08 : 0.015)
                                 .add_(product(inputs.abs(), matrix.abs()), 1e-6);
  return multiply(inputs, matrix, {dot})
      .sub(product(inputs, matrix))
      .abs_()
      .div_(allowed)
      .max()
      .item<double>();
}

TEST_P(Products, SkippedZerosLeaveTheBits) {
  for (const auto [count, depth, width] :
       {std::array{1, 67, 64}, {1, 700, 90}, {3, 159, 70}, {55, 160, 81}, {7, 1100, 64}}) {
    const at::Tensor inputs = at::randn({count, depth}).sub_(1).relu_();
    const at::Tensor matrix = at::randn({depth, width});
    for (const bool alone : {false, count == 1})
      EXPECT_TRUE(areSame({multiply(inputs, matrix, {.alone = alone})},
                          {multiply(inputs, matrix, {.alone = alone, .skipsZeros = false})}))
          << depth;
  }
}

TEST_P(Products, ZerosAreSkippedOnlyBesideFiniteWeights) {
  const at::Tensor inputs = at::zeros({2, 64});
  const at::Tensor matrix = at::ones({64, 64});
  matrix[9][5].fill_(INFINITY);
  EXPECT_EQ(multiply(inputs, matrix, {}).isnan().sum().item<int64_t>(), 2);
  EXPECT_FALSE(rows::packRounded(matrix, Dot::Bytes).defined());

  // With the mark of finite weights, the infinity shows that the zeros are skipped.
  static constexpr int32_t kFirst = 0;
  const at::Tensor packed = rows::packMatrix(matrix);
  packed[-1].zero_();
  const at::Tensor result = at::ones({2, 64});
  rows::RowJob job{bytesOf(result), 256, 2, 1, 64, Number::F32};
  job.in[0] = {bytesOf(inputs), 256, nullptr, &kFirst};
  rows::multiplyPacked(job, rows::Weights{packed.const_data_ptr<float>(), 64, 1, 0,
                                          rows::panelShape().countFor(64), nullptr, 64});
  EXPECT_TRUE(result.equal(inputs));
}

TEST_P(Products, RoundedOnesKeepToTheirBoundAndEachRowToItself) {
  for (const auto [count, depth, width] :
       {std::array{1, 32, 96}, {9, 97, 33}, {101, 66, 50}, {15, 530, 130}}) {
    const at::Tensor inputs = at::randn({count, depth}).mul_(at::randn({count, 1}).mul_(8).exp_());
    inputs.slice(0, 1, count, 2).relu_();
    const at::Tensor matrix = at::randn({depth, width}).mul_(at::randn({width}).mul_(4).exp_());
    for (const Dot dot : runnableDots()) {
      const double error = errorOver(inputs, inputs, matrix, dot);
      EXPECT_TRUE(error > 0.01 && error < 1) << error << " at depth " << depth;
      const at::Tensor all = multiply(inputs, matrix, {dot});
      EXPECT_TRUE(areSame({multiply(inputs.slice(0, -1), matrix, {dot})}, {all.slice(0, -1)}));
      if (dot == Dot::FusedBytes) {
        EXPECT_TRUE(areSame({all}, {multiply(inputs, matrix, {Dot::Bytes})}));
      }
    }
  }
}

TEST_P(Products, LargestLevelsDoNotSaturate) {
  const at::Tensor signs = at::randn({40}).sign_();
  const at::Tensor inputs = at::ones({3, 128}).mul_(at::tensor({1.0F, -1.0F, 1e-3F}).unsqueeze(1));
  for (const Dot dot : runnableDots())
    EXPECT_LT(errorOver(inputs, inputs, signs.expand({128, 40}), dot), 0.2);
}

TEST_P(Products, ColumnsOfUnlikeSizeKeepTheirPrecision) {
  const at::Tensor sizes = at::randn({141}).mul_(6).exp_();
  const at::Tensor usual = at::randn({10, 141}).mul_(sizes);
  const at::Tensor matrix = at::randn({141, 40}).div_(sizes.unsqueeze(1));
  // Half of the outputs do not read the large inputs.
  matrix.slice(0, 128).slice(1, 20).zero_();
  const at::Tensor inputs = usual.clone();
  inputs.slice(0, 2).slice(1, 128).mul_(at::rand({8, 13}).add_(1).mul_(10).exp_());
  for (const Dot dot : runnableDots()) {
    EXPECT_LT(errorOver(inputs, usual, matrix, dot), 1);
    EXPECT_TRUE(areSame({multiply(inputs.slice(0, 7), matrix, {dot})},
                        {multiply(inputs, matrix, {dot}).slice(0, 7)}));
  }
}

TEST_P(Products, InfinitiesAndNansReachTheSameOutputs) {
  const at::Tensor inputs = at::randn({7, 70});
  const at::Tensor matrix = at::randn({70, 50});
  matrix[3].slice(0, 25).zero_();
  matrix[4].zero_();
  inputs[0][3].fill_(INFINITY);
  inputs[1][69].fill_(-INFINITY);
  inputs[2][0].fill_(NAN);
  inputs[3][4].fill_(INFINITY);
  inputs[4].mul_(1e30);
  inputs[5].mul_(1e-30);
  const at::Tensor expected = inputs.mm(matrix);
  for (const Dot dot : runnableDots()) {
    const at::Tensor result = multiply(inputs, matrix, {dot});
    EXPECT_TRUE(result.slice(0, 0, 6).allclose(expected.slice(0, 0, 6), 1e-2, 0, true));
    EXPECT_TRUE(result[6].isfinite().all().item<bool>());
  }
}

}  // namespace
}  // namespace recfuse::test
