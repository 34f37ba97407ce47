#include "ops/jagged/jagged_plan.h"
#include "ops/offsets/scan_reference.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

RECFUSE_TEST_ON_EACH_BACKEND(Jagged);

at::Tensor splitAndCat(const at::Tensor& values, const at::Tensor& lengths,
                       const std::vector<int64_t>& order) {
  const at::Tensor sums = lengths.sum(1);
  const Tensors keys =
      values.split_with_sizes({sums.const_data_ptr<int64_t>(), static_cast<size_t>(sums.numel())});
  return at::cat(c10::fmap(order, [&](int64_t key) { return keys[key]; }));
}

TEST_P(Jagged, StridedOrder) {
  const at::Tensor order = ints({2, 9, 0, 9, 1}, at::kInt).slice(0, 0, 5, 2);
  const Tensors results =
      run("permute_jagged", JaggedPlan{JaggedLayout::Segments},
          {order, Tensors{ints({1, 2, 1})}, Tensors{ints({10, 20, 21, 30})}, Tensors{}});
  EXPECT_TRUE(areSame(results, {ints({1, 1, 2}), ints({30, 10, 20, 21})}));
}

TEST_P(Jagged, DuplicatesDropsWeightsAndOffsets) {
  const std::vector<int64_t> order{3, 4, 0, 3, 1};
  const JaggedPlan plan{JaggedLayout::Keyed, 6,     /*flatLengths=*/true,
                        /*weighted=*/true,   false, ScanSpec{.castAfter = at::kLong}};
  for (const auto dtype : {at::kInt, at::kLong, at::kBFloat16}) {
    for (const int64_t batch : {0, 1, 17, isEmulated() ? 700 : 4000}) {
      const at::Tensor lengths =
          at::randint(batch > 17 && isEmulated() ? 3 : 18, {6, batch}, at::kInt);
      const at::Tensor values = at::randint(200, {lengths.sum().item<int64_t>()}).to(dtype);
      const at::Tensor weights = at::rand(values.sizes());
      const at::Tensor permuted = lengths.index_select(0, ints(order)).flatten();
      // Parts need not end where keys do.
      EXPECT_TRUE(areSame(
          run("permute_jagged", plan,
              {ints(order, at::kInt), lengths.unbind(), values.tensor_split(4), Tensors{weights}}),
          {permuted, splitAndCat(values, lengths, order), splitAndCat(weights, lengths, order),
           at::constant_pad_nd(permuted.cumsum(0), {1, 0})}));
      expectLaunches(2, {"aten::to"});
    }
  }
}

TEST_P(Jagged, SizeHintThatIsTooLargeIsFilledWithZeros) {
  const Tensors results = run("permute_jagged", JaggedPlan{},
                              {ints({1, 0}, at::kInt), Tensors{ints({1, 2}).view({2, 1})},
                               Tensors{ints({7, 8, 9})}, Tensors{}, 5});
  EXPECT_TRUE(areSame({results[1]}, {ints({8, 9, 7, 0, 0})}));
  expectLaunches(2);
}

TEST_P(Jagged, OffsetsOfEveryKindFollowRows) {
  const at::Tensor lengths = at::randint(4, {3, 5}, at::kLong);
  const at::Tensor values = at::arange(lengths.sum().item<int64_t>());
  for (const auto kind : {ScanKind::Complete, ScanKind::Exclusive, ScanKind::Inclusive}) {
    const ScanSpec scan{.kind = kind, .castBefore = at::kInt};
    const Tensors results =
        run("permute_jagged", JaggedPlan{.offsets = scan},
            {ints({2, 1}, at::kInt), Tensors{lengths}, Tensors{values}, Tensors{}});
    EXPECT_TRUE(areSame({results[2]}, {scanReference(scan, lengths.slice(0, 1).flip(0))}));
  }
}

TEST_P(Jagged, BadLengthsAreErrors) {
  if (isGpu()) GTEST_SKIP() << "a device assert would end the other tests' context";
  const auto permute = [&](const std::vector<int64_t>& order, const std::vector<int64_t>& lengths,
                           const IValue& size) {
    run("permute_jagged", JaggedPlan{JaggedLayout::Segments},
        {ints(order, at::kInt), Tensors{ints(lengths)}, Tensors{at::arange(5)}, Tensors{}, size});
  };
  EXPECT_ERROR(permute({1, 0}, {2, 3}, 3), "the lengths sum to 5");
  EXPECT_ERROR(permute({1, 0}, {2, 30}, {}), "the lengths");
  EXPECT_ERROR(permute({1, 0}, {-2, 3}, {}), "length");
  EXPECT_ERROR(permute({2, 0}, {2, 3}, {}), "the order names key 2");
}

// One slice at a time, which shares nothing with the op.
std::pair<at::Tensor, at::Tensor> sliceRanges(const at::Tensor& data, const at::Tensor& ranges,
                                              int64_t most) {
  Tensors slices{data.narrow(0, 0, 0)};
  std::vector<int64_t> lengths;
  for (const at::Tensor& row : ranges.unbind()) {
    lengths.push_back(0);
    for (const at::Tensor& range : row.unbind()) {
      const int64_t length = std::min(range[1].item<int64_t>(), most);
      if (length != 0) slices.push_back(data.narrow(0, range[0].item<int64_t>(), length));
      lengths.back() += length;
    }
  }
  return {at::cat(slices), ints(lengths)};
}

TEST_P(Jagged, EmptyRangeIsSkippedWhereverItStarts) {
  const at::Tensor ranges = ints({99, 0, 1, 2, -7, 0, INT64_MAX, 0}).view({2, 2, 2});
  EXPECT_TRUE(areSame(run("gather_ranges", RangesPlan{}, {at::arange(5), ranges}),
                      {ints({1, 2}), ints({2, 0})}));
  EXPECT_TRUE(
      areSame(run("gather_ranges", RangesPlan{}, {at::arange(5), ints({99, 3}).view({1, 1, 2}), 0}),
              {at::arange(0), ints({0})}));
}

TEST_P(Jagged, RangesEqualTheUnfusedChain) {
  const RangesPlan plan{at::kLong, ScanSpec{ScanKind::Complete, ScanRules::Fb, at::kLong}};
  for (const auto dtype : {at::kByte, at::kHalf, at::kInt, at::kLong}) {
    for (const int64_t rows : {0, 1, isEmulated() ? 700 : 300}) {
      const int64_t most = isEmulated() ? 2 : 20;
      const at::Tensor data = at::randint(200, {60}).to(dtype);
      const at::Tensor ranges = at::randint(31, {rows, 3, 2}, at::kInt);
      const auto [values, lengths] = sliceRanges(data, ranges, most);
      EXPECT_TRUE(
          areSame(run("gather_ranges", plan, {data, ranges, most}),
                  {values, lengths.to(at::kLong), at::constant_pad_nd(lengths.cumsum(0), {1, 0})}));
      expectLaunches(2, {"aten::to"});
    }
  }
}

TEST_P(Jagged, RangeOutsideTheDataIsAnError) {
  EXPECT_ERROR(run("gather_ranges", RangesPlan{}, {at::arange(5), ints({3, 3}).view({1, 1, 2})}),
               "3 values from 3 lies outside the 5 values");
  EXPECT_ERROR(run("gather_ranges", RangesPlan{}, {at::arange(5), ints({-1, 1}).view({1, 1, 2})}),
               "lies outside");
}

}  // namespace
}  // namespace recfuse::test
