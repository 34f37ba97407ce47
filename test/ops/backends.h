// Each test of an op runs on every back end: each instruction set, the simulated grid, and a GPU.
#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "ops/core/op_family.h"
#include "ops/cpu/simd.h"
#include "test/ops/simulated_grid.h"

namespace recfuse::test {

using c10::IValue;
using Tensors = std::vector<at::Tensor>;

inline at::Tensor ints(const std::vector<int64_t>& values, c10::ScalarType dtype = at::kLong) {
  return at::tensor(values, at::kLong).to(dtype);
}

inline testing::AssertionResult areSame(const Tensors& actual, const Tensors& expected) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << "got " << actual.size() << " results";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i].dtype() != expected[i].dtype() || !actual[i].cpu().equal(expected[i].cpu())) {
      return testing::AssertionFailure() << "result " << i << " of shape " << actual[i].sizes()
                                         << " and dtype " << actual[i].dtype() << " differs";
    }
  }
  return testing::AssertionSuccess();
}

// The message of the error that `body` raises.
template <class Body>
std::string errorOf(const Body& body) {
  try {
    body();
  } catch (const c10::Error& error) {
    return error.msg();
  }
  return "no error";
}

#define EXPECT_ERROR(statement, text) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, text, errorOf([&] { statement; }))

class OnBackend : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    static const SimulatedGrid kGrid(cuda::kMaxBlocks);
    static const SimulatedGrid kSmallGrid(3);
    const std::string name = GetParam();
    at::manual_seed(0);
    if (name == "cuda") {
      if (!at::hasCUDA()) GTEST_SKIP() << "this machine has no GPU";
    } else if (isSimulated()) {
      cuda::installGrid(c10::kCPU, name == "grid" ? &kGrid : &kSmallGrid);
    } else if (const auto set = name == "wide" ? cpu::Simd::Wide : cpu::findSimd(name)) {
      cpu::useSimd(*set);
    } else {
      GTEST_SKIP() << "this processor lacks " << name;
    }
  }
  void TearDown() override { cuda::installGrid(c10::kCPU, nullptr); }

  static bool isSimulated() { return std::string_view(GetParam()).ends_with("grid"); }
  static bool isGpu() { return std::string_view(GetParam()) == "cuda"; }
  static c10::Device device() { return isGpu() ? c10::Device(c10::kCUDA, 0) : c10::kCPU; }

  // With its strides and offset.
  static at::Tensor place(const at::Tensor& tensor) {
    if (!isGpu()) return tensor;
    const at::Tensor storage = at::empty({0}, tensor.options()).set_(tensor.storage()).to(device());
    return storage.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  }

  // Runs the op through the dispatcher, and again as an out variant: into the middle of larger
  // buffers, whose other bytes must stay as they are. `fast` says whether the kernels must take it.
  template <class Plan>
  static Tensors run(const std::string& name, const Plan& plan, std::vector<IValue> values,
                     bool fast = true) {
    for (IValue& value : values) {
      if (value.isTensor()) value = place(value.toTensor());
      if (value.isTensorList()) value = c10::fmap(value.toTensorVector(), place);
    }
    const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(("recfuse::" + name).c_str(), "");
    values.insert(values.begin(), encodePlan(plan));
    values.resize(op.schema().arguments().size());
    torch::jit::Stack stack = values;
    op.callBoxed(stack);
    Tensors results = stack[0].toTensorVector();

    constexpr int64_t kMargin = 64;
    Tensors buffers;
    std::vector<IValue> slots;
    for (const at::Tensor& result : results) {
      buffers.push_back(at::ones({result.numel() + 2 * kMargin}, result.options()));
      slots.emplace_back(buffers.back().narrow(0, kMargin, result.numel()));
    }
    LoggedMemory::stores().clear();
    SimulatedGrid::launches() = 0;
    Outputs outputs(slots.data());
    const bool ranFast = OpFamily::named(name)
                             .kernel(values[0].toStringRef())
                             ->runFast(Arguments(c10::ArrayRef(values).slice(1)), outputs);
    EXPECT_EQ(ranFast, fast);
    for (size_t i = 0; ranFast && i < results.size(); ++i) {
      const at::Tensor margin = at::ones({kMargin}, results[i].options());
      EXPECT_TRUE(areSame({buffers[i]}, {at::cat({margin, results[i].flatten(), margin})}));
      // Torch's own kernels make the lengths of ranges, and scans of floats.
      const bool byTorch = (name == "gather_ranges" && i == 1) ||
                           (name == "offsets" && !isIndexType(results[i].scalar_type()));
      EXPECT_TRUE(!isSimulated() || byTorch || LoggedMemory::wroteEachByteOnce(slots[i].toTensor()))
          << "output " << i;
    }
    return results;
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define RECFUSE_TEST_ON_EACH_BACKEND(Suite)                                                \
  using Suite = OnBackend;                                                                 \
  INSTANTIATE_TEST_SUITE_P(                                                                \
      On, Suite,                                                                           \
      testing::Values("portable", "avx2", "avx512", "wide", "grid", "small_grid", "cuda"), \
      [](const auto& backend) { return std::string(backend.param); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace recfuse::test
