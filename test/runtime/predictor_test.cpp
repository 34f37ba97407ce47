#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <torch/csrc/jit/ir/irparser.h>
#include <torch/csrc/jit/runtime/static/impl.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <thread>

#include "runtime/recfuse.h"

namespace recfuse::test {
namespace {

constexpr int64_t kRows = 50;

torch::jit::Module twoTowers() {
  torch::jit::Module module("Towers");
  module.register_attribute("training", c10::BoolType::get(), false);
  module.register_buffer("table", at::randn({kRows, 8}));
  module.define(R"(
    def forward(self, lengths: Tensor, ids: Tensor, dense: Tensor):
      offsets = torch.cat([lengths.new_zeros([1]), lengths.cumsum(0)])
      pooled = [torch.embedding_bag(self.table, ids, offsets, False, mode, False, None, True)[0] for mode in [0, 1]]
      user, item = torch.cat([pooled[0], dense[:, 1:5], pooled[1]], 1).split([10, 10], 1)
      return user * item
  )");
  return module;
}

Request requestOf(int64_t batch, c10::ScalarType dtype = at::kFloat) {
  const at::Tensor lengths = at::randint(4, {batch}, at::kLong);
  return {lengths, at::randint(kRows, {lengths.sum().item<int64_t>()}, at::kLong),
          at::randn({batch, 6}).to(dtype)};
}

int64_t residentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST(Predictor, RewritesAndSaysWhichEngine) {
  const Predictor predictor(twoTowers());
  EXPECT_EQ(predictor.engine(), Engine::StaticRuntime);
  EXPECT_EQ(predictor.report().fastPath.at("recfuse::pooled_lookup_2"), 1);
  EXPECT_EQ(Predictor(twoTowers(), {.engine = Engine::Interpreter}).engineNote(),
            "interpreter: as asked");
}

TEST(Predictor, FollowsAChangeOfDtype) {
  torch::jit::Module original = twoTowers();
  const Predictor predictor(original);
  for (const auto dtype : {at::kFloat, at::kDouble, at::kFloat}) {
    const Request request = requestOf(5, dtype);
    const at::Tensor expected = original.forward(request).toTensor();
    const at::Tensor answer = predictor(request).toTensor();
    EXPECT_EQ(answer.dtype(), expected.dtype());
    EXPECT_TRUE(answer.equal(expected));
  }
}

TEST(Predictor, UsesTheInterpreterPastStaticRuntimesLimit) {
  torch::jit::Module module("Wide");
  module.define(R"(
    def forward(self, x: Tensor):
      for _ in range(9):
        x = torch.cat(x.view(8000, 1).unbind()) + 1
      return x
  )");
  const Predictor predictor(module);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "Static Runtime takes 65535", predictor.engineNote());
  EXPECT_TRUE(predictor({at::arange(8000)}).toTensor().equal(at::arange(9, 8009)));
  EXPECT_THROW(Predictor(module, {.engine = Engine::StaticRuntime}), Error);
}

TEST(Predictor, OnAGpu) {
  if (!at::hasCUDA()) {
    EXPECT_THROW(Predictor(twoTowers(), {.device = c10::kCUDA}), Error);
    GTEST_SKIP() << "this machine has no GPU";
  }
  torch::jit::Module original = twoTowers();
  const Predictor predictor(original, {.device = c10::Device(c10::kCUDA, 0)});
  EXPECT_EQ(predictor.engine(), Engine::Interpreter);
  const Request request = requestOf(33);
  const at::Tensor answer = predictor(fitRequest(request, original, c10::kCUDA)).toTensor();
  EXPECT_TRUE(answer.cpu().allclose(original.forward(request).toTensor(), 1e-5, 1e-5));
}

TEST(OutVariants, RefuseATensorOffTheCpu) {
  const auto graph = std::make_shared<torch::jit::Graph>();
  torch::jit::parseIR(R"(
    graph(%x : Tensor):
      %plan : str = prim::Constant[value="v1 1 0 0 -1 -1"]()
      %lengths : Tensor[] = prim::ListConstruct(%x)
      %offsets : Tensor = recfuse::offsets_1(%plan, %lengths)
      return (%offsets))",
                      graph.get());
  torch::jit::StaticModule planned(graph);
  try {
    planned({at::empty({3}, at::dtype(at::kLong).device(at::kMeta))}, {});
    ADD_FAILURE() << "no error";
  } catch (const c10::Error& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "Static Runtime plans CPU memory only", error.msg());
  }
}

// In version v every weight is v, so an answer of one version is the same throughout.
TEST(Predictor, EachRequestSeesOneVersionOfTheWeights) {
  constexpr int kThreads = 8;
  constexpr int kUpdates = 1000;
  torch::jit::Module module("Scorer");
  module.register_attribute("training", c10::BoolType::get(), false);
  module.register_buffer("table", at::ones({kRows, 8}));
  module.register_buffer("items", at::ones({kRows, 8}));
  module.define(R"(
    def forward(self, ids: Tensor):
      user = torch.embedding_bag(self.table, ids, torch.arange(len(ids)))[0]
      return torch.cat([user, self.items.neg().index_select(0, ids).neg()], 1)
  )");
  Predictor predictor(module);
  ASSERT_FALSE(predictor.report().fastPath.contains("aten::embedding_bag"));
  ASSERT_EQ(predictor.report().fastPath.at("aten::neg"), 1);

  const at::Tensor ids = at::arange(kRows);
  std::atomic<int> version = 1;
  std::atomic<int64_t> answers = 0;
  std::atomic<int64_t> wrong = 0;
  const auto client = [&] {
    at::init_num_threads();
    for (int before = 1; (before = version) <= kUpdates; ++answers) {
      const at::Tensor answer = predictor({ids}).toTensor();
      const auto seen = answer.max().item<int>();
      wrong += answer.min().item<int>() != seen || seen < before ? 1 : 0;
    }
  };
  std::vector<std::future<void>> clients(kThreads);
  for (auto& each : clients) each = std::async(std::launch::async, client);
  for (; version <= kUpdates; ++version) {
    const at::Tensor next = at::full({kRows, 8}, version + 1.0);
    predictor.update({{"table", next}, {"items", next, ids.flip(0)}});
    for (const int64_t served = answers; answers == served;) std::this_thread::yield();
  }
  for (auto& each : clients) each.get();
  EXPECT_EQ(wrong, 0);
  EXPECT_GE(answers, kUpdates);
}

// RECFUSE_LOAD_REQUESTS sets the number of right answers.
TEST(Predictor, UnderLoad) {
  constexpr int kThreads = 8;
  const char* asked = std::getenv("RECFUSE_LOAD_REQUESTS");  // NOLINT(concurrency-mt-unsafe)
  const int64_t total = asked != nullptr ? std::stoll(asked) : 40'000;
  torch::jit::Module original = twoTowers();
  const Predictor predictor(original);
  std::vector<std::pair<Request, at::Tensor>> good;
  for (const int64_t batch : {1, 200, 0, 7, 32, 2, 64}) {
    const Request request = requestOf(batch, batch == 7 ? at::kHalf : at::kFloat);
    good.emplace_back(request, original.forward(request).toTensor());
  }
  std::vector<Request> bad(2, good[4].first);
  bad[0][1] = bad[0][1].toTensor().add(kRows);
  bad[1][2] = at::randn({3, 6});

  std::atomic<int64_t> right = 0;
  std::atomic<int64_t> refused = 0;
  const auto client = [&](size_t first, int64_t count) {
    at::init_num_threads();
    for (size_t i = first; i < first + static_cast<size_t>(count); ++i) {
      const auto& [request, expected] = good[i % good.size()];
      right += predictor(request).toTensor().equal(expected) ? 1 : 0;
      try {
        if (i % 50 == 0) predictor(bad[i / 50 % bad.size()]);
      } catch (const std::exception&) {
        ++refused;
      }
    }
  };
  const auto serve = [&](int64_t count) {
    std::vector<std::future<void>> clients(kThreads);
    for (size_t i = 0; i < clients.size(); ++i)
      clients[i] = std::async(std::launch::async, client, i * 50, count / kThreads);
    for (auto& each : clients) each.get();
    return residentBytes();
  };
  const int64_t warm = serve(total / 10);
  const int64_t last = serve(total - total / 10);
  std::cout << right << " right answers, " << refused << " refusals; resident MB " << (warm >> 20)
            << " then " << (last >> 20) << '\n';
  EXPECT_EQ(right, total);
  EXPECT_EQ(refused, total / 50);
#ifndef __SANITIZE_ADDRESS__  // which holds on to freed memory
  EXPECT_LT(last - warm, int64_t{16} << 20);
#endif
}

}  // namespace
}  // namespace recfuse::test
