// How the GPU kernels use memory and behave under capture, as the emulator sees it.
#include <fmt/format.h>

#include "ops/jagged/jagged_plan.h"
#include "ops/lookup/lookup_plan.h"
#include "ops/regroup/column_copier.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

RECFUSE_TEST_ON(Conduct, "emulator");

void expectCoalesced(const std::string& label, double leastOfWarps) {
  const auto& [ofWarps, ofInstructions] = emulator::sectors();
  fmt::print("sectors needed, {}: {:.0f}% by warp, {:.0f}% by instruction\n", label,
             100 * ofWarps.neededShare(), 100 * ofInstructions.neededShare());
  EXPECT_GE(ofWarps.neededShare(), leastOfWarps) << label;
  EXPECT_GE(ofInstructions.neededShare(), 0.75) << label;
}

// 2,080 columns of features, beside 13 dense ones or none.
TEST_P(Conduct, RegroupNeedsTheSectorsThatItTouches) {
  countsSectors = true;
  for (const int64_t width : {16, 52, 80}) {
    for (const auto& [from, to, dense] : {std::tuple(at::kFloat, at::kFloat, 0),
                                          {at::kFloat, at::kFloat, 13},
                                          {at::kFloat, at::kHalf, 13},
                                          {at::kHalf, at::kFloat, 0}}) {
      const int64_t features = 2080 / width;
      ColumnPlan plan{{{.width = 2080}, {.width = dense}}, {{{1, 0, dense}}}, to};
      if (dense == 0) plan.outputs[0].clear();
      for (int64_t i = 0; i < features; ++i)
        plan.outputs[0].push_back({0, i * 7 % features * width, width});
      run("regroup", plan,
          {Tensors{at::randn({8, 2080}).to(from), at::randn({8, dense}).to(from)}});
      expectCoalesced(fmt::format("regroup, width {}, {} to {}, {} columns", width,
                                  c10::toString(from), c10::toString(to), 2080 + dense),
                      0.9);
    }
  }
}

TEST_P(Conduct, LookupNeedsTheSectorsThatItTouches) {
  countsSectors = true;
  for (const int64_t width : {16, 48, 128}) {
    for (const auto& [dtype, perBag, dense] : {std::tuple(at::kFloat, 1, 0),
                                               {at::kFloat, 10, 0},
                                               {at::kHalf, 10, 0},
                                               {at::kFloat, 10, 13}}) {
      LookupPlan plan{{{.bounds = Bounds::Starts}},
                      {{}},
                      {{{.width = width}, {.width = dense}}, {{{0, 0, width}}}}};
      if (dense > 0) plan.columns.outputs[0].push_back({1, 0, dense});
      run("pooled_lookup", plan,
          {Tensors{at::randn({4000, width}).to(dtype)},
           Tensors{at::randperm(4000).narrow(0, 0, int64_t{64} * perBag), at::arange(64) * perBag,
                   at::randn({64, dense}).to(dtype)}});
      expectCoalesced(fmt::format("lookup, width {}, {}, {} ids a bag, {} columns", width,
                                  c10::toString(dtype), perBag, width + dense),
                      0.9);
    }
  }
}

TEST_P(Conduct, CapturedRegroupOutlivesItsPlan) {
  const at::Tensor input = at::randn({3, 8});
  const at::Tensor output = at::zeros({3, 8});
  const auto rotate = [&](int64_t by) {
    return ColumnCopier({{{.width = 8}}, {{{0, by, 8 - by}, {0, 0, by}}}});
  };
  const auto copy = [&](const ColumnCopier& copier) {
    copier.copy(matrixOf(input), matrixOf(output), 3, c10::kCPU);
  };
  {
    const ColumnCopier copier = rotate(3);
    grid->capturing = true;
    EXPECT_ERROR(copy(copier), "Run the request once before you capture it");
    grid->capturing = false;
    copy(copier);
    grid->capturing = true;
    copy(copier);
    grid->capturing = false;
  }
  // These tables would take the memory of the first.
  for (int i = 0; i < 20; ++i) copy(rotate(5));
  grid->launches.at(1).run();
  EXPECT_TRUE(output.equal(input.roll(-3, 1)));
}

TEST_P(Conduct, OpThatMustReadBackSaysSoUnderCapture) {
  grid->capturing = true;
  const auto permute = [&](const IValue& size) {
    run("permute_jagged", JaggedPlan{JaggedLayout::Segments},
        {ints({1, 0}, at::kInt), Tensors{ints({2, 3})}, Tensors{at::arange(5)}, Tensors{}, size});
  };
  permute(5);
  expectLaunches(2);
  EXPECT_ERROR(permute({}), "cannot be captured in a CUDA graph: with no size hint");
  EXPECT_ERROR(run("gather_ranges", RangesPlan{}, {at::arange(5), ints({1, 3}).view({1, 1, 2})}),
               "cannot be captured in a CUDA graph: gather_ranges reads the size");
}

}  // namespace
}  // namespace recfuse::test
