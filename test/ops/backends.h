// Each test of an op runs on every back end: each instruction set, the emulator, and a GPU.
#pragma once

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <gtest/gtest.h>

#include <set>

#include "ops/core/op_family.h"
#include "ops/cpu/simd.h"
#include "test/emulator/emulated_grid.h"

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

// While it lives, this lists torch's ops that would launch a kernel or read a tensor back.
class TorchWork {
 public:
  TorchWork() : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(note))) {
    names().clear();
  }
  TorchWork(const TorchWork&) = delete;
  TorchWork& operator=(const TorchWork&) = delete;
  ~TorchWork() { at::removeCallback(callback_); }

  static std::vector<std::string>& names() {
    static std::vector<std::string> all;
    return all;
  }

 private:
  static std::unique_ptr<at::ObserverContext> note(const at::RecordFunction& call) {
    static const std::set<std::string_view> kFree{"aten::empty",      "aten::new_empty",
                                                  "aten::narrow",     "aten::slice",
                                                  "aten::as_strided", "aten::flatten"};
    if (!kFree.contains(call.name())) names().emplace_back(call.name());
    return nullptr;
  }

  at::CallbackHandle callback_;
};

class OnBackend : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const std::string name = GetParam();
    at::manual_seed(0);
    if (name == "cuda") {
      if (!at::hasCUDA()) GTEST_SKIP() << "this machine has no GPU";
    } else if (isEmulated()) {
      grid.emplace();
    } else if (const auto set = name == "wide" ? cpu::Simd::Wide : cpu::findSimd(name)) {
      cpu::useSimd(*set);
    } else {
      GTEST_SKIP() << "this processor lacks " << name;
    }
  }

  static bool isEmulated() { return std::string_view(GetParam()) == "emulator"; }
  static bool isGpu() { return std::string_view(GetParam()) == "cuda"; }
  static c10::Device device() { return isGpu() ? c10::Device(c10::kCUDA, 0) : c10::kCPU; }

  // In the emulator: the last run() took so many launches, and left no work to torch.
  void expectLaunches(size_t count, const std::vector<std::string>& byTorch = {}) const {
    if (!grid) return;
    EXPECT_EQ(grid->launches.size(), count);
    EXPECT_EQ(TorchWork::names(), byTorch);
  }

  // With its strides and offset.
  static at::Tensor place(const at::Tensor& tensor) {
    if (!isGpu()) return tensor;
    const at::Tensor storage = at::empty({0}, tensor.options()).set_(tensor.storage()).to(device());
    return storage.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  }

  // Runs the op through the dispatcher, and again as an out variant: into the middle of larger
  // buffers, whose other bytes must stay as they are. `fast` says whether the kernels must take it.
  template <class Plan>
  Tensors run(const std::string& name, const Plan& plan, std::vector<IValue> values,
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
    emulator::clearLog(countsSectors);
    if (grid) grid->launches.clear();
    Outputs outputs(slots.data());
    const auto kernel = OpFamily::named(name).kernel(values[0].toStringRef());
    const bool ranFast = [&] {
      const TorchWork work;
      return kernel->runFast(Arguments(c10::ArrayRef(values).slice(1)), outputs);
    }();
    EXPECT_EQ(ranFast, fast);
    for (size_t i = 0; ranFast && i < results.size(); ++i) {
      const at::Tensor margin = at::ones({kMargin}, results[i].options());
      EXPECT_TRUE(areSame({buffers[i]}, {at::cat({margin, results[i].flatten(), margin})}));
      if (!grid) continue;
      EXPECT_EQ(emulator::findBadByte(slots[i].toTensor().const_data_ptr(), results[i].nbytes()),
                std::nullopt)
          << "output " << i;
    }
    return results;
  }

  std::optional<emulator::EmulatedGrid> grid;
  bool countsSectors = false;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define RECFUSE_TEST_ON(Suite, ...)                                 \
  using Suite = OnBackend;                                          \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(__VA_ARGS__), \
                           [](const auto& backend) { return std::string(backend.param); })
// NOLINTEND(bugprone-macro-parentheses)
#define RECFUSE_TEST_ON_EACH_BACKEND(Suite) \
  RECFUSE_TEST_ON(Suite, "portable", "avx2", "avx512", "wide", "emulator", "cuda")

}  // namespace recfuse::test
