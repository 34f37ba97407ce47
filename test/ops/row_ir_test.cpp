// The IR of row programs by itself: its verifier, and what a model keeps of it.
#include <ATen/ops/randn.h>

#include "ops/rows/program_cache.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

using rows::Axis;
using rows::Operation;
namespace op = rows::op;

// Sums the first four columns of a matrix, times themselves.
rows::Program rightProgram() {
  const Axis batch{0, 0, true};
  rows::Program program{{.variables = {{}, {}}}};
  const rows::ValueId all = program.add({op::Input{0}, {}, Number::F32, {batch, {6}}});
  const rows::ValueId some = program.slice(all, {1, {0}}, {4});
  const rows::ValueId squares = program.map(Operation::Mul, {some, some});
  const rows::ValueId sums =
      program.add({op::Reduce{Operation::Add, {1}}, {squares}, Number::F32, {batch, {1}}});
  program.outputs.push_back({sums, c10::kFloat, {{0, 1}, {1, 1}}});
  return program;
}

void verifyAfter(const std::function<void(std::vector<rows::Value>&)>& change) {
  rows::Program program = rightProgram();
  change(program.values);
  rows::verify(program);
}

TEST(RowIr, VerifierNamesEachFault) {
  rows::verify(rightProgram());
  EXPECT_ERROR(verifyAfter([](auto& all) { all[2].inputs[1] = 3; }), "%2 reads a later value");
  EXPECT_ERROR(verifyAfter([](auto& all) { all[2].inputs[1] = 0; }), "%2 reads another axis");
  EXPECT_ERROR(verifyAfter([](auto& all) { all[2].inputs.pop_back(); }), "wrong number of inputs");
  EXPECT_ERROR(verifyAfter([](auto& all) { all[2].type = Number::I64; }), "%2 reads another type");
  EXPECT_ERROR(verifyAfter([](auto& all) { all[2].axes[0].variable = 1; }),
               "%2 reads another axis");
  EXPECT_ERROR(verifyAfter([](auto& all) { all[1].op = op::Slice{1, {3}}; }),
               "%1 reads past its input");
  EXPECT_ERROR(verifyAfter([](auto& all) { all[3].op = op::Reduce{Operation::Add, {0, 1}}; }),
               "%3 mixes the rows");
  EXPECT_ERROR(verifyAfter([](auto& all) { all[0].axes[1].history = 0; }),
               "%0 has an unknown history");
}

class RowCache : public testing::Test {
 protected:
  // A layer over x, times the sum of y, whose width is so laid out in the steps.
  static rows::RowsPlan makePlan() {
    using Kind = Operand::Kind;
    using Source = rows::Source::Kind;
    const auto entry = [](int64_t number) { return Operand{Kind::Entry, number}; };
    const Operand columns{.kind = Kind::List, .items = {{Kind::Int, 1}}};
    return {{{Source::PackedWeight}, {Source::Input}, {Source::Input, 1}},
            {{"aten::linear", "", {entry(1), entry(0), {}}},
             {"aten::sum", "dim_IntList", {entry(2), columns, {Kind::Bool, 1}, {}}},
             {"aten::mul", "Tensor", {entry(3), entry(4)}}},
            {5},
            /*cache=*/1};
  }

  std::shared_ptr<const rows::ReadyProgram> get(const at::Tensor& x, int64_t width) {
    const c10::IValue first = x;
    const c10::IValue second = at::randn({x.size(0), width});
    rows::Binding binding;
    return cache.get({&weights, &first, &second}, binding).ready;
  }

  c10::IValue weights = at::randn({9, 5});
  rows::ProgramCache cache{std::make_shared<rows::RowsPlan>(makePlan())};
};

TEST_F(RowCache, OneScheduleServesEveryBatch) {
  const auto first = get(at::randn({3, 5}), 7);
  ASSERT_NE(first, nullptr);
  for (const int64_t batch : {0, 1, 2, 5, 7, 300}) EXPECT_EQ(get(at::randn({batch, 5}), 7), first);
}

TEST_F(RowCache, ProgramsAndSchedulesSharePackedWeights) {
  const auto first = get(at::randn({3, 5}), 7);
  const auto wider = get(at::randn({3, 5}), 8);
  const auto strided = get(at::randn({5, 3}).t(), 7);
  EXPECT_NE(wider, first);
  EXPECT_EQ(wider->program, first->program);
  EXPECT_NE(strided->program, first->program);
  EXPECT_EQ(wider->packData, first->packData);
  EXPECT_EQ(strided->packData, first->packData);
}

TEST_F(RowCache, EvictsWhatWasUsedLongestAgo) {
  const at::Tensor x = at::randn({3, 5});
  const std::weak_ptr rare = get(x, 2);
  const std::weak_ptr usual = get(x, 3);
  for (int64_t width = 4; width < 100; ++width) {
    ASSERT_NE(get(x, width), nullptr);
    get(x, 3);
  }
  EXPECT_TRUE(rare.expired());
  EXPECT_FALSE(usual.expired());
}

}  // namespace
}  // namespace recfuse::test
