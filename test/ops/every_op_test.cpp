// Tests that walk the registry of ops. A damaged plan must be a clean error, or else a plan that
// runs within its tensors. The sanitized build is what checks the second half.
#include <map>
#include <random>

#include "ops/jagged/jagged_plan.h"
#include "ops/lookup/group_plan.h"
#include "ops/lookup/lookup_plan.h"
#include "ops/quantized/quantized_plan.h"
#include "ops/request/request_probe.h"
#include "ops/rows/import/rows_plan.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

std::string damage(std::string text, std::mt19937& random) {
  static const std::array<std::string_view, 14> kPieces{"0",
                                                        "1",
                                                        "2",
                                                        "3",
                                                        "7",
                                                        "-",
                                                        " ",
                                                        ":",
                                                        " 1",
                                                        "",
                                                        "2147483647",
                                                        "9223372036854775807",
                                                        "99999999999999999999",
                                                        "\xff"};
  for (auto edits = 1 + random() % 2; edits > 0; --edits) {
    const size_t at = random() % (text.size() + 1);
    text.replace(at, random() % 16 == 0 ? text.size() : random() % 2,
                 kPieces.at(random() % kPieces.size()));
  }
  return text;
}

void fuzz(const std::string& plan, const std::function<void(const std::string&)>& use) {
  constexpr int kTrials = 4000;
  use(plan);
  std::mt19937 random(0);
  int refused = 0;
  for (int trial = 0; trial < kTrials; ++trial)
    refused += errorOf([&] { use(damage(plan, random)); }) != "no error" ? 1 : 0;
  EXPECT_GT(refused, kTrials / 2);
  EXPECT_LT(refused, kTrials);
}

struct Example {
  std::string plan;
  torch::jit::Stack arguments;
};

// A table of each row type, wide enough for every vector.
Example quantizedExample() {
  constexpr int64_t kWidth = 252;
  constexpr int64_t kTableBytes = 4096;
  TableBatch batch{
      .weightParts = 1, .scan = ScanSpec{}, .check = BoundsCheck{.rows = {3, 3, 3, 3, 3}}};
  for (int64_t type = 0; type < std::ssize(kFbgemmRowTypes); ++type)
    batch.features.push_back({type * kTableBytes, kWidth, kFbgemmRowTypes[type]});
  // Bytes below 64 make no infinity.
  const at::Tensor rows = at::randint(64, {5 * kTableBytes}, at::kByte);
  return {encodePlan(QuantizedPlan{{batch}, {{{.width = 5 * kWidth}}, {{{0, 0, 5 * kWidth}}}}}),
          {Tensors{rows},
           Tensors{at::randint(3, {10}, at::kLong), at::full({5}, 2, at::kLong), at::rand({10})},
           Tensors{ints({0})},
           Tensors{},
           {},
           {},
           {}}};
}

// Lookups in a table that is wide enough for every vector, beside dense columns.
Example rowsExample() {
  using Kind = Operand::Kind;
  using rows::Source;
  const auto entry = [](int64_t number) { return Operand{Kind::Entry, number}; };
  const Operand no{Kind::Bool};
  const Operand one{Kind::Int, 1};
  const rows::RowsPlan plan{
      {{Source::Kind::Weight}, {Source::Kind::Request}, {Source::Kind::Input}},
      {{"aten::embedding", "", {entry(0), entry(1), one, no, no}},
       {"aten::flatten", "using_ints", {entry(3), one, {Kind::Int, 2}}},
       {"aten::cat", "", {{.kind = Kind::List, .items = {entry(4), entry(2)}}, one}},
       {"aten::mul", "Tensor", {entry(5), entry(5)}}},
      {6}};
  return {encodePlan(plan),
          {Tensors{at::randn({5, 37})},
           Tensors{at::randint(5, {3, 2}, at::kLong)},
           Tensors{at::randn({3, 4})},
           {}}};
}

std::map<std::string, Example> examples() {
  const at::Tensor lengths = ints({1, 2, 0, 1}).view({2, 2});
  const at::Tensor ids = ints({0, 1, 2, 1});
  const ColumnPlan columns{{{.width = 3}, {.width = 3}, {.width = 2}},
                           {{{1, 1, 2}, {0, 0, 3}}, {{2, 0, 2}}}};
  std::map<std::string, Example> all;
  all["regroup"] = {encodePlan(columns),
                    {Tensors{at::randn({2, 3}), at::randn({2, 3}), at::randn({2, 2})}, {}}};
  all["offsets"] = {encodePlan(OffsetsPlan{{{}, {.castBefore = at::kInt}}}),
                    {Tensors{lengths, ids}}};
  all["permute_jagged"] = {
      encodePlan(JaggedPlan{JaggedLayout::Keyed, 2, true, false, false, ScanSpec{}}),
      {ints({1, 0}, at::kInt), Tensors{lengths}, Tensors{ids}, Tensors{}, {}}};
  all["gather_ranges"] = {encodePlan(RangesPlan{at::kInt, ScanSpec{}}),
                          {ids, lengths.view({1, 2, 2}), 2}};
  all["pooled_lookup"] = {
      encodePlan(LookupPlan{{{.packedKeys = 2, .sized = true}},
                            {{0, 0, 0, false, false, "a"}, {0, 1, 1, true, false, "b"}},
                            columns}),
      {Tensors{at::randn({3, 3}), at::randn({3, 3})},
       Tensors{ids, lengths, ints({3, 1}), at::randn({2, 2})},
       {}}};
  all["grouped_lookups"] = {
      encodePlan(LookupGroupPlan{{{.castsIds = true}, {Pooling::Max, 0, false, true, false, 2}}}),
      {Tensors{at::randn({3, 3})}, Tensors{lengths.to(at::kFloat), ids, ints({0, 1, 4})}}};
  all["quantized_lookup"] = quantizedExample();
  all["row_program"] = rowsExample();
  return all;
}

TEST(PlanFuzz, EveryFusedOp) {
  const auto all = examples();
  for (const OpFamily* family : OpFamily::all()) {
    SCOPED_TRACE(family->spec().name);
    ASSERT_TRUE(all.contains(family->spec().name)) << "give this op an example";
    const Example& example = all.at(family->spec().name);
    fuzz(example.plan, [&](const std::string& text) {
      family->spec().parse(text)->runToList(Arguments(example.arguments));
    });
    EXPECT_ERROR(family->kernel("v999" + example.plan.substr(2)), "written by a newer recfuse");
  }
}

TEST(EveryFusedOp, GivesTheSameBitsWithEachInstructionSet) {
  const cpu::Simd chosen = cpu::simd();
  for (const auto& [name, example] : examples()) {
    SCOPED_TRACE(name);
    const auto kernel = OpFamily::named(name).kernel(example.plan);
    const Tensors expected = kernel->runToList(Arguments(example.arguments));
    for (const cpu::Simd set :
         {cpu::Simd::Portable, cpu::Simd::Wide, cpu::findSimd("avx2").value_or(chosen)}) {
      cpu::useSimd(set);
      const Tensors actual = kernel->runToList(Arguments(example.arguments));
      for (size_t i = 0; i < actual.size(); ++i)
        EXPECT_TRUE(actual[i].equal(expected[i])) << cpu::nameOf(set);
    }
    cpu::useSimd(chosen);
  }
}

TEST(PlanFuzz, RequestGuard) {
  const RequestPlan plan{DeviceRule::Cpu,
                         {{}, {}, {.parent = 1, .key = "x", .contiguous = true}},
                         {{Measure::Kind::Size, 2, 1},
                          {Measure::Kind::Quotient, 0, 2, {{0, {{0, 1}}}}},
                          {Measure::Kind::Product, 0, 0, {{0, {{0, 1}}}, {1, {{1, 1}}}}}},
                         {{{-1, {{1, 1}}}, Relation::Positive}}};
  c10::Dict<std::string, at::Tensor> request;
  request.insert("x", at::zeros({1, 4}));
  const IValue arguments = c10::ivalue::Tuple::create(request);
  EXPECT_TRUE(RequestMatcher(plan).matches(c10::kCPU, arguments));
  fuzz(encodePlan(plan), [&](const std::string& text) {
    RequestMatcher(decodePlan<RequestPlan>(text)).matches(c10::kCPU, arguments);
  });
}

}  // namespace
}  // namespace recfuse::test
