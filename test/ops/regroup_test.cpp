#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <random>

#include "ops/regroup/column_copier.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

RECFUSE_TEST_ON_EACH_BACKEND(Regroup);

ColumnPlan planFor(const Tensors& inputs, std::vector<ColumnOutput> outputs) {
  return {c10::fmap(inputs,
                    [](const at::Tensor& input) { return ColumnSource{.width = input.size(1)}; }),
          std::move(outputs)};
}

Tensors sliceAndCat(const Tensors& inputs, const ColumnPlan& plan) {
  return c10::fmap(plan.outputs, [&](const ColumnOutput& output) {
    return at::cat(c10::fmap(output,
                             [&](const ColumnRun& run) {
                               return inputs[run.source].narrow(1, run.column, run.width);
                             }),
                   1);
  });
}

TEST_P(Regroup, EmptyBatchKeepsItsWidths) {
  const Tensors inputs{at::empty({0, 5})};
  EXPECT_TRUE(areSame(run("regroup", planFor(inputs, {{{0, 0, 2}}, {{0, 2, 3}}}), {inputs}),
                      {at::empty({0, 2}), at::empty({0, 3})}));
}

TEST_P(Regroup, DuplicatesAFeature) {
  const Tensors inputs{ints({1, 2, 3}).view({1, 3})};
  EXPECT_TRUE(
      areSame(run("regroup", planFor(inputs, {{{0, 1, 2}, {0, 0, 1}, {0, 1, 2}}}), {inputs}),
              {ints({2, 3, 1, 2, 3}).view({1, 5})}));
}

TEST_P(Regroup, AssumesNoAlignment) {
  const Tensors inputs{at::randn({7 * 16 + 1}).narrow(0, 1, int64_t{7} * 16).view({7, 16})};
  const ColumnPlan plan = planFor(inputs, {{{0, 11, 5}, {0, 3, 8}, {0, 0, 3}}});
  EXPECT_TRUE(areSame(run("regroup", plan, {inputs}), sliceAndCat(inputs, plan)));
}

TEST_P(Regroup, RandomPlansOfEveryElementSize) {
  std::mt19937 random(1);
  const auto upTo = [&](int64_t most) {
    return std::uniform_int_distribution<int64_t>(1, most)(random);
  };
  for (const auto dtype :
       {at::kBool, at::kByte, at::kHalf, at::kBFloat16, at::kFloat, at::kLong, at::kDouble}) {
    for (const int64_t rows : {1, 3, 4, 41}) {
      const Tensors inputs{at::randint(99, {rows, 256}).to(dtype),
                           at::randint(99, {rows, 90}).to(dtype).narrow(1, 3, 80)};
      std::vector<ColumnOutput> outputs(3);
      for (int i = 0; i < 30; ++i) {
        const int64_t unit = i % 2 == 0 ? 1 : 8;
        const int64_t width = upTo(72 / unit) * unit;
        outputs[i % 3].push_back(
            {static_cast<size_t>(upTo(2) - 1), (upTo((80 - width) / unit + 1) - 1) * unit, width});
      }
      const ColumnPlan plan = planFor(inputs, outputs);
      EXPECT_TRUE(areSame(run("regroup", plan, {inputs}), sliceAndCat(inputs, plan)))
          << dtype << " " << rows;
      expectLaunches(1);
    }
  }
}

TEST_P(Regroup, CastsAndBroadcasts) {
  for (const auto from : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const auto to : {at::kFloat, at::kHalf, at::kBFloat16}) {
      const Tensors inputs{(at::randn({9, 70}) * at::logspace(-9, 6, 70)).to(from),
                           at::randn({1, 5}).to(from)};
      ColumnPlan plan =
          planFor(inputs, {{{0, 0, 37}, {1, 0, 5}, {0, 37, 1}, {0, 40, 9}, {0, 50, 20}}});
      plan.sources[1].broadcast = Broadcast::Tile;
      plan.cast = to;
      EXPECT_TRUE(areSame(run("regroup", plan, {inputs, std::vector<int64_t>{9}}),
                          {sliceAndCat({inputs[0], inputs[1].tile({9, 1})}, plan)[0].to(to)}));
    }
  }
}

TEST_P(Regroup, SeventyThousandRowsOrSegments) {
  constexpr int64_t kMany = 70'000;
  const Tensors tall{at::randn({isEmulated() ? 700 : kMany, 5})};
  const ColumnPlan swap = planFor(tall, {{{0, 4, 1}, {0, 0, 4}}});
  EXPECT_TRUE(areSame(run("regroup", swap, {tall}), sliceAndCat(tall, swap)));

  const Tensors wide{at::randn({2, kMany})};
  ColumnOutput reversed;
  for (int64_t column = kMany; column-- > 0;) reversed.push_back({0, column, 1});
  EXPECT_TRUE(areSame(run("regroup", planFor(wide, {reversed}), {wide}), {wide[0].flip(1)}));
}

TEST_P(Regroup, MorePointersThanALaunchHolds) {
  Tensors inputs;
  std::vector<ColumnOutput> outputs(70);
  for (size_t i = 0; i < 210; ++i) {
    inputs.push_back(at::randn({3, 4}));
    outputs[i % outputs.size()].push_back({i, 0, 4});
  }
  const ColumnPlan plan = planFor(inputs, outputs);
  EXPECT_TRUE(areSame(run("regroup", plan, {inputs}), sliceAndCat(inputs, plan)));
}

TEST_P(Regroup, SourceInPartsOfAnyWidths) {
  const ColumnPlan plan{{{.width = 9, .parts = 2}}, {{{0, 5, 4}, {0, 0, 6}}}};
  for (const int64_t cut : {3, 7, 0, 3}) {
    const at::Tensor whole = at::randn({4, 9});
    EXPECT_TRUE(areSame(run("regroup", plan, {whole.split_with_sizes({cut, 9 - cut}, 1)}),
                        sliceAndCat({whole}, plan)));
  }
}

TEST_P(Regroup, OddInputsTakeTheReferenceOrRaise) {
  const Tensors inputs{at::randn({4, 3}), at::randint(9, {4, 2}, at::kLong)};
  const ColumnPlan plan = planFor(inputs, {{{1, 0, 2}, {0, 1, 1}}});
  EXPECT_TRUE(areSame(run("regroup", plan, {inputs}, /*fast=*/false), sliceAndCat(inputs, plan)));
  EXPECT_ERROR(run("regroup", plan, {Tensors{inputs[0], inputs[0]}}),
               "source 1 has shape [4, 3], but needs 2 columns");
  EXPECT_ERROR(run("regroup", plan, {Tensors{inputs[0]}}), "the plan takes 2 inputs");
}

TEST_P(Regroup, SeesWhatASlowProducerWroteOnItsStream) {
  if (!isGpu()) GTEST_SKIP() << "only a GPU has streams";
  const c10::StreamGuard onSideStream(
      c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(device()));
  const ColumnPlan plan{{{.width = 4096}}, {{{0, 2048, 2048}, {0, 0, 2048}}}};
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("recfuse::regroup", "");
  for (int round = 0; round < 2; ++round) {
    at::Tensor slow = at::randn({4096, 4096}, device());
    for (int i = 0; i < 20; ++i) slow = slow.mm(slow).tanh();
    torch::jit::Stack stack{encodePlan(plan), Tensors{slow}, IValue()};
    op.callBoxed(stack);
    EXPECT_TRUE(areSame(stack[0].toTensorVector(), sliceAndCat({slow}, plan)));
  }
}

// The tensors' memory is not touched but for the last row, whose offset is past 2^31 elements.
TEST(RegroupIndexing, LastRowOfAHugeMatrix) {
  constexpr int32_t kHalf = 32768;
  constexpr int64_t kRows = 32769;
  const at::Tensor input = at::empty({kRows, int64_t{2} * kHalf}, at::kHalf);
  const at::Tensor output = at::empty_like(input);
  input[-1].normal_();
  const Matrix from = matrixOf(input);
  const Matrix to = matrixOf(output);
  const std::array<CopyRun, 2> runs{{{0, kHalf, 0, 0, kHalf}, {0, 0, 0, kHalf, kHalf}}};
  const std::array ahead{0, kHalf};
  copyColumns(runs.data(), ahead.data(), runs.size(), &from, &to, kRows - 1, kRows, 4);
  EXPECT_TRUE(output[-1].equal(input[-1].roll(kHalf)));

  output[-1].zero_();
  emulator::EmulatedGrid grid;
  grid.onlyRecords = true;
  const ColumnCopier copier(
      {{{.width = int64_t{2} * kHalf}}, {{{0, kHalf, kHalf}, {0, 0, kHalf}}}});
  copier.copy(from, to, kRows, c10::kCPU);
  grid.launches.at(0).run(grid.launches[0].blocks - 32);
  EXPECT_TRUE(output[-1].equal(input[-1].roll(kHalf)));
}

}  // namespace
}  // namespace recfuse::test
