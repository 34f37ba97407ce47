// Serves a model's sample requests from several threads.
//
//   example_predictor MODEL.pt REQUESTS.pt
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <chrono>
#include <future>
#include <iostream>

#include "runtime/recfuse.h"

namespace {

constexpr int kThreads = 2;
constexpr int kRounds = 200;

void serve(const char* modelPath, const char* requestsPath) {
  at::set_num_threads(1);
  const recfuse::Predictor predictor(modelPath);
  const auto requests = recfuse::loadRequests(requestsPath, predictor.module());
  const auto simd =
      c10::Dispatcher::singleton().findSchemaOrThrow("recfuse::simd", "").typed<std::string()>();
  std::cout << "engine: " << predictor.engineNote() << "; kernels: " << simd.call() << '\n';

  const auto client = [&] {
    for (const recfuse::Request& sample : requests) {
      // A model may write to its request, so each client has its own.
      const recfuse::Request request = recfuse::fitRequest(sample, predictor.module(), c10::kCPU);
      for (int round = 0; round < kRounds; ++round) predictor(request);
    }
  };
  const auto start = std::chrono::steady_clock::now();
  std::array<std::future<void>, kThreads> clients;
  for (auto& each : clients) each = std::async(std::launch::async, client);
  for (auto& each : clients) each.get();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::cout << "served " << requests.size() * kThreads * kRounds << " requests on " << kThreads
            << " threads in " << seconds.count() << " s\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw recfuse::Error("usage: example_predictor MODEL.pt REQUESTS.pt");
    serve(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
