#include "ops/offsets/scan_cuda.h"
#include "ops/offsets/scan_plan.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

RECFUSE_TEST_ON_EACH_BACKEND(Offsets);

at::Tensor castAndCumsum(const ScanSpec& spec, const at::Tensor& lengths) {
  const at::Tensor items = castIfAsked(lengths, spec.castBefore);
  const at::Tensor sums = items.cumsum(-1).to(items.scalar_type());
  if (spec.kind == ScanKind::Inclusive) return castIfAsked(sums, spec.castAfter);
  const at::Tensor complete = at::constant_pad_nd(sums, {1, 0});
  return castIfAsked(spec.kind == ScanKind::Complete ? complete : complete.slice(-1, 0, -1),
                     spec.castAfter);
}

TEST_P(Offsets, OfNothing) {
  const Tensors lengths{ints({}), at::empty({2, 0}, at::kLong)};
  EXPECT_TRUE(areSame(run("offsets", OffsetsPlan{{{}, {}}}, {lengths}),
                      {ints({0}), ints({0, 0}).view({2, 1})}));
}

TEST_P(Offsets, EveryKindAndCastWrapsAsTheChainDoes) {
  for (const int64_t length : {0, 1, 7, 8, 33, 2047, 2048, 4100}) {
    OffsetsPlan plan;
    Tensors lengths;
    Tensors expected;
    for (const auto kind : {ScanKind::Complete, ScanKind::Exclusive, ScanKind::Inclusive}) {
      for (int bits = 0; bits < 8; ++bits) {
        const auto dtype = [&](int bit) { return (bits & bit) != 0 ? at::kLong : at::kInt; };
        plan.scans.push_back({kind, ScanRules::Fbgemm, dtype(1), dtype(2)});
        lengths.push_back(
            at::randint(-(int64_t{1} << 33), int64_t{1} << 34, {length}, at::kLong).to(dtype(4)));
        expected.push_back(castAndCumsum(plan.scans.back(), lengths.back()));
      }
    }
    EXPECT_TRUE(areSame(run("offsets", plan, {lengths}), expected)) << length;
    expectLaunches(length < 2048 ? 1 : 2);
  }
}

TEST_P(Offsets, ManyRowsAndManyScans) {
  Tensors lengths(60, at::randint(9, {2, 13}, at::kInt));
  lengths.push_back(at::randint(9, {isEmulated() ? 30 : 3000, 30}, at::kInt));
  lengths.push_back(at::randint(9, {3, 5000}, at::kInt));
  const OffsetsPlan plan{std::vector<ScanSpec>(lengths.size(), {.castBefore = at::kLong})};
  EXPECT_TRUE(
      areSame(run("offsets", plan, {lengths}), c10::fmap(lengths, [&](const at::Tensor& each) {
                return castAndCumsum(plan.scans[0], each);
              })));
  expectLaunches(2);
}

TEST_P(Offsets, SoLongThatTheChunksGrow) {
  const at::Tensor lengths = at::randint(9, {256 * 2048 + 5}, at::kInt);
  const cuda::Chunks chunks = cuda::Chunks::of(lengths.numel());
  EXPECT_EQ(chunks.bits, 12);
  EXPECT_EQ(chunks.count, 129);
  if (isEmulated()) GTEST_SKIP() << "the emulator would take a minute";
  EXPECT_TRUE(
      areSame(run("offsets", OffsetsPlan{{{}}}, {Tensors{lengths}}), {castAndCumsum({}, lengths)}));
}

TEST_P(Offsets, RefusesWhatFbgemmRefuses) {
  EXPECT_ERROR(run("offsets", OffsetsPlan{{{}}}, {Tensors{at::ones({2, 2, 2}, at::kInt)}}),
               "1-D or 2-D");
  EXPECT_ERROR(run("offsets", OffsetsPlan{{{}}}, {Tensors{at::ones({2}, at::kBool)}}),
               "dtype bool");
}

}  // namespace
}  // namespace recfuse::test
