#include "ops/lookup/group_plan.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

RECFUSE_TEST_ON(GroupedLookups, "emulator", "cuda");

TEST_P(GroupedLookups, IdsOfAnyRankFromColumnsOfFloats) {
  const Tensors tables{at::randn({9, 16}), at::randn({9, 1})};
  tables[0][0] = -0.0;
  const at::Tensor fields = at::rand({6, 8}) * 9.5 - 0.9;
  const Tensors ids{fields.select(1, 2), fields.narrow(1, 3, 4), fields[0][0],
                    fields.to(at::kInt).view({2, 3, 8}), fields.narrow(0, 0, 0)};
  LookupGroupPlan plan;
  Tensors expected;
  for (size_t i = 0; i < ids.size(); ++i) {
    plan.lookups.push_back({.table = i % 2, .castsIds = true});
    expected.push_back(at::embedding(tables[i % 2], ids[i].to(at::kLong)));
  }
  const Tensors results = run("grouped_lookups", plan, {tables, ids});
  EXPECT_TRUE(areSame(results, expected));
  EXPECT_TRUE(results[3].signbit().cpu().equal(expected[3].signbit()));
  expectLaunches(1, {"aten::reshape", "aten::view", "aten::view"});
}

TEST_P(GroupedLookups, BagsOfEveryModeWithPadding) {
  const Tensors tables{at::randn({9, 20}) - 3};
  const at::Tensor ids = at::cat({ints({2, 2}), at::randint(9, {50}, at::kLong)});
  const at::Tensor weights = at::randint(4, ids.sizes(), at::kFloat);
  LookupGroupPlan plan;
  Tensors inputs;
  Tensors expected;
  for (int variant = 0; variant < 8; ++variant) {
    const int mode = variant % 4 % 3;
    const bool weighted = variant % 4 == 3;
    const bool hasLast = variant >= 4;
    const at::Tensor offsets = ints({0, 2, 2, 45, 52});
    const auto padding = hasLast ? std::nullopt : std::optional<int64_t>(2);
    plan.lookups.push_back({Pooling(mode), 0, false, hasLast, weighted, padding});
    inputs.insert(inputs.end(), {ids, offsets});
    if (weighted) inputs.push_back(weights);
    expected.push_back(std::get<0>(
        at::embedding_bag(tables[0], ids, offsets, false, mode, false,
                          weighted ? std::optional(weights) : std::nullopt, hasLast, padding)));
  }
  const Tensors results = run("grouped_lookups", plan, {tables, inputs});
  for (size_t i = 0; i < results.size(); ++i)
    EXPECT_TRUE(results[i].cpu().allclose(expected[i])) << i;
  expectLaunches(1);
}

TEST_P(GroupedLookups, BadIdFails) {
  if (isGpu()) GTEST_SKIP() << "a device assert would end the other tests' context";
  for (const double id : {-1.0, 9.0, 1e30, std::nan("")}) {
    EXPECT_ERROR(run("grouped_lookups", LookupGroupPlan{{{.castsIds = true}}},
                     {Tensors{at::randn({9, 4})}, Tensors{at::full({1}, id)}}),
                 "an id is out of range in feature 0");
  }
}

}  // namespace
}  // namespace recfuse::test
