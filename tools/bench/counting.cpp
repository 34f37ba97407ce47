// Prints the nanoseconds that Predictor and its module spend on counting a request, with one thread
// and with eight.
#include <cstdio>
#include <ctime>
#include <future>
#include <vector>

#include "ops/core/tally.h"

namespace {

double nanosecondsOnCore() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) * 1e9 + static_cast<double>(time.tv_nsec);
}

double costWith(int threads) {
  constexpr int kRequests = 5'000'000;
  recfuse::Tally host;
  const auto model = std::make_shared<recfuse::Tally>();
  std::vector<std::future<double>> costs(threads);
  for (auto& cost : costs) {
    cost = std::async(std::launch::async, [&] {
      const double start = nanosecondsOnCore();
      for (int i = 0; i < kRequests; ++i) {
        const recfuse::TallyScope counted(&host);
        host.addRequest();
        recfuse::countRequest(model);
      }
      return (nanosecondsOnCore() - start) / kRequests;
    });
  }
  double sum = 0;
  for (auto& cost : costs) sum += cost.get();
  return sum / threads;
}

}  // namespace

int main() { std::printf("%.1f %.1f\n", costWith(1), costWith(8)); }
