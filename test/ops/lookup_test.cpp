#include "ops/lookup/lookup_plan.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

RECFUSE_TEST_ON_EACH_BACKEND(Lookup);

// Each feature has a table of its own, and they lie side by side in one output.
LookupPlan sideBySide(const BagSource& bags, const Tensors& tables, bool mean) {
  LookupPlan plan{.bags = {bags}, .columns = {.outputs = {{}}}};
  for (size_t i = 0; i < tables.size(); ++i) {
    plan.features.push_back(
        {0, bags.packedKeys > 0 ? i : 0, i, mean, bags.weighted, "f" + std::to_string(i)});
    plan.columns.sources.push_back({.width = tables[i].size(1)});
    plan.columns.outputs[0].push_back({i, 0, tables[i].size(1)});
  }
  return plan;
}

at::Tensor embeddingBag(const at::Tensor& table, const at::Tensor& ids, const at::Tensor& lengths,
                        bool mean, const std::optional<at::Tensor>& weights = std::nullopt) {
  return std::get<0>(at::embedding_bag(table, ids.to(at::kLong),
                                       at::constant_pad_nd(lengths.cumsum(0), {1, 0}), false,
                                       mean ? 1 : 0, false, weights, true));
}

TEST_P(Lookup, PackedFeaturesEqualEmbeddingBag) {
  const std::vector<int64_t> widths{1, 3, 4, 8, 16, 37, 64, 200};
  const auto keys = std::ssize(widths);
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (int variant = 0; variant < 6; ++variant) {
      const bool mean = variant / 2 == 1;
      const bool weighted = variant / 2 == 2;
      const auto idType = variant % 2 == 0 ? at::kInt : at::kLong;
      // Large enough to be prefetched.
      const Tensors tables =
          c10::fmap(widths, [&](int64_t width) { return at::randn({1500, width}).to(dtype); });
      const at::Tensor lengths = ints({7, 8, 0, 9, 17, 1}, idType).tile({keys, 1});
      const at::Tensor ids = at::randint(1500, {keys, 42}, idType);
      const at::Tensor weights = at::randn(ids.sizes()).to(dtype);
      Tensors inputs{ids.flatten(), lengths};
      if (weighted) inputs.push_back(weights.flatten());
      Tensors pooled;
      for (int64_t i = 0; i < keys; ++i)
        pooled.push_back(embeddingBag(tables[i], ids[i], lengths[i], mean,
                                      weighted ? std::optional(weights[i]) : std::nullopt));

      const LookupPlan plan =
          sideBySide({.packedKeys = widths.size(), .weighted = weighted}, tables, mean);
      const at::Tensor result = run("pooled_lookup", plan, {tables, inputs})[0].cpu();
      // The oracle is the CPU's, which rounds halves in another way than a GPU.
      const bool exact = dtype == at::kFloat || !(isGpu() || isEmulated());
      EXPECT_TRUE(exact ? result.equal(at::cat(pooled, 1))
                        : result.allclose(at::cat(pooled, 1), 2e-2, 1e-3))
          << dtype << " variant " << variant;
    }
  }
}

TEST_P(Lookup, SizesFromTheHostCutThePackedIds) {
  const Tensors tables{at::randn({9, 4}), at::randn({9, 5})};
  const at::Tensor ids = ints({4, 8, 0, 7, 2, 3});
  const at::Tensor weights = at::randn({6});
  const at::Tensor lengths = ints({1, 0, 1, 2, 2, 0}, at::kInt).view({2, 3});
  const LookupPlan plan =
      sideBySide({.packedKeys = 2, .weighted = true, .sized = true}, tables, false);
  const auto lookUp = [&](const at::Tensor& sizes) {
    const Tensors inputs{place(ids), place(lengths), place(weights), sizes};
    torch::jit::Stack stack{encodePlan(plan), c10::fmap(tables, place), inputs, IValue()};
    c10::Dispatcher::singleton().findSchemaOrThrow("recfuse::pooled_lookup", "").callBoxed(stack);
    return stack[0].toTensorVector();
  };
  const auto pool = [&](int64_t key, int64_t start, int64_t end) {
    return embeddingBag(tables[key], ids.slice(0, start, end), lengths[key], false,
                        weights.slice(0, start, end));
  };
  EXPECT_TRUE(areSame(lookUp(ints({2, 4})), {at::cat({pool(0, 0, 2), pool(1, 2, 6)}, 1)}));
  EXPECT_ERROR(lookUp(ints({2, 5})), "sum to 7");
  EXPECT_ERROR(lookUp(ints({6})), "the sizes must be 2 int64 numbers");
}

TEST_P(Lookup, EveryKindOfBoundsBesideADenseInput) {
  const Tensors tables{at::randn({9, 6})};
  const at::Tensor ids = ints({4, 9, 0, 9, 8, 9, 4, 9}).slice(0, 0, 8, 2);
  const at::Tensor dense = at::randn({3, 2});
  const at::Tensor pooled = embeddingBag(tables[0], ids, ints({3, 0, 1}), false);
  const std::vector<std::tuple<Bounds, Tensors, at::Tensor>> cases{
      {Bounds::Lengths, {ids, ints({3, 0, 1}, at::kInt), dense}, pooled},
      {Bounds::Offsets, {ids, ints({0, 3, 3, 4}), dense}, pooled},
      {Bounds::Starts, {ids, ints({0, 3, 3}), dense}, pooled},
      {Bounds::OnePerBag,
       {ids.narrow(0, 0, 3), dense},
       tables[0].index_select(0, ints({4, 0, 8}))}};
  for (const auto& [bounds, inputs, expected] : cases) {
    LookupPlan plan = sideBySide({.bounds = bounds}, tables, false);
    plan.columns.sources.push_back({.width = 2});
    plan.columns.outputs.push_back({{0, 1, 4}, {1, 0, 2}});
    EXPECT_TRUE(areSame(run("pooled_lookup", plan, {tables, inputs}),
                        {expected, at::cat({expected.narrow(1, 1, 4), dense}, 1)}));
  }
}

TEST_P(Lookup, MoreFeaturesThanALaunchHoldsOnSeveralThreads) {
  const Tensors tables(300, at::randn({9, 8}));
  const at::Tensor lengths = at::randint(3, {isEmulated() ? 3 : 300}, at::kLong);
  const at::Tensor ids = at::randint(9, {lengths.sum().item<int64_t>()}, at::kLong);
  EXPECT_TRUE(
      areSame(run("pooled_lookup", sideBySide({}, tables, false), {tables, Tensors{ids, lengths}}),
              {embeddingBag(tables[0], ids, lengths, false).tile({1, 300})}));
}

TEST_P(Lookup, OneLargeFeatureIsSharedAmongThreads) {
  const Tensors tables{at::randn({50, 64})};
  const at::Tensor lengths = at::randint(4, {isEmulated() ? 201 : 2001}, at::kInt);
  const at::Tensor offsets = at::constant_pad_nd(lengths.cumsum(0), {1, 0});
  const at::Tensor ids = at::randint(50, {lengths.sum().item<int64_t>()}, at::kLong);
  const at::Tensor weights = at::randn(ids.sizes());
  const std::vector<std::pair<Bounds, at::Tensor>> cases{{Bounds::Lengths, lengths},
                                                         {Bounds::Offsets, offsets},
                                                         {Bounds::Starts, offsets.slice(0, 0, -1)}};
  for (const auto& [bounds, given] : cases) {
    const LookupPlan plan = sideBySide({.bounds = bounds, .weighted = true}, tables, false);
    EXPECT_TRUE(areSame(run("pooled_lookup", plan, {tables, Tensors{ids, given, weights}}),
                        {embeddingBag(tables[0], ids, lengths, false, weights)}));
  }
  const at::Tensor strided = ids.slice(0, 0, std::nullopt, 2);
  EXPECT_TRUE(areSame(run("pooled_lookup", sideBySide({.bounds = Bounds::OnePerBag}, tables, false),
                          {tables, Tensors{strided}}),
                      {tables[0].index_select(0, strided)}));
}

TEST_P(Lookup, TwoHundredFeaturesTakeOneLaunchAfterTheirScan) {
  const Tensors tables(200, at::randn({9, 16}));
  const at::Tensor lengths = ints({2, 1}).tile({200, 1});
  const at::Tensor ids = ints({4, 8, 0});
  const auto lookUp = [&] {
    return run("pooled_lookup", sideBySide({.packedKeys = 200}, tables, false),
               {tables, Tensors{ids.tile({200}), lengths}});
  };
  if (grid) grid->capturing = true;
  EXPECT_TRUE(areSame(lookUp(), {embeddingBag(tables[0], ids, lengths[0], false).tile({1, 200})}));
  expectLaunches(2);
}

TEST_P(Lookup, CastsIntoRowsOfAnyStride) {
  const at::Tensor ids = at::randint(9, {40}, at::kLong);
  const at::Tensor lengths = ints({37, 0, 3});
  for (const auto from : {at::kFloat, at::kHalf, at::kBFloat16}) {
    // Small integers, whose sums no dtype rounds.
    const Tensors tables{at::randint(5, {9, 1}).to(from), at::randint(5, {9, 264}).to(from)};
    for (const auto to : {at::kFloat, at::kHalf, at::kBFloat16}) {
      LookupPlan plan = sideBySide({}, tables, false);
      plan.columns.cast = to;
      const Tensors pooled = c10::fmap(tables, [&](const at::Tensor& table) {
        return embeddingBag(table, ids, lengths, false);
      });
      EXPECT_TRUE(areSame(run("pooled_lookup", plan, {tables, Tensors{ids, lengths}}),
                          {at::cat(pooled, 1).to(to)}));
    }
  }
}

TEST_P(Lookup, FirstOffsetIsIgnoredOnAGpuAsTorchDoes) {
  if (!isGpu() && !isEmulated()) GTEST_SKIP() << "on the CPU, torch refuses it";
  const Tensors tables{at::randn({9, 4})};
  const at::Tensor ids = ints({4, 8, 0});
  EXPECT_TRUE(areSame(run("pooled_lookup", sideBySide({.bounds = Bounds::Starts}, tables, false),
                          {tables, Tensors{ids, ints({1, 2})}}),
                      {embeddingBag(tables[0], ids, ints({2, 1}), false)}));
}

TEST_P(Lookup, BadRequestsAreErrors) {
  if (isGpu()) GTEST_SKIP() << "a device assert would end the other tests' context";
  const Tensors tables{at::randn({9, 4}), at::randn({5, 4})};
  const auto lookUp = [&](const std::vector<int64_t>& ids, const std::vector<int64_t>& lengths) {
    run("pooled_lookup", sideBySide({.packedKeys = 2}, tables, false),
        {tables, Tensors{ints(ids), ints(lengths).view({2, -1})}});
  };
  EXPECT_ERROR(lookUp({8, 5}, {1, 1}), isEmulated() ? "out of range in feature 1" : "feature 'f1'");
  EXPECT_ERROR(lookUp({-1, 0}, {1, 1}),
               isEmulated() ? "out of range in feature 0" : "feature 'f0'");
  EXPECT_ERROR(lookUp({1, 2}, {1, 1000}),
               isEmulated() ? "the lengths do not sum" : "the lengths sum to 1001");
  EXPECT_ERROR(lookUp({1, 2}, {1000, -999, 1, 0}), "the lengths");
  EXPECT_ERROR(lookUp({1, 2, 3, 4}, {2, -1, 2, 1, 0, 0}),
               isEmulated() ? "the lengths do not fit" : "a length is negative");
}

}  // namespace
}  // namespace recfuse::test
