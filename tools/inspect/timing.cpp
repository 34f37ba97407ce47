#include "tools/inspect/timing.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <ctime>

namespace recfuse {
namespace {

class AllocationCounter final : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* /*pointer*/, int64_t bytes, size_t /*allocated*/,
                         size_t /*reserved*/, c10::Device /*device*/) override {
    live_ += bytes;
    if (bytes <= 0) return;
    counted_ = {counted_.count + 1, counted_.bytes + bytes, std::max(counted_.peakBytes, live_)};
  }
  bool memoryProfilingEnabled() const override { return true; }
  Allocations counted() const { return counted_; }

 private:
  Allocations counted_;
  int64_t live_ = 0;
};

}  // namespace

double microsecondsOn(c10::Device device) {
  if (!device.is_cpu())
    c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
  return std::chrono::duration<double, std::micro>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

double microsecondsOnCore() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) / 1e3;
}

std::vector<double> timeCalls(const Predictor& predictor, const Request& request, int64_t calls,
                              c10::Device device) {
  std::vector<double> times;
  for (int64_t i = 0; i < calls; ++i) {
    const double start = microsecondsOn(device);
    predictor(request);
    times.push_back(microsecondsOn(device) - start);
  }
  return times;
}

double percentile(std::vector<double> samples, double fraction) {
  const auto at = samples.begin() + std::lround(fraction * static_cast<double>(samples.size() - 1));
  std::ranges::nth_element(samples, at);
  return *at;
}

Allocations countAllocations(const Predictor& predictor, const Request& request) {
  const auto counter = std::make_shared<AllocationCounter>();
  const c10::DebugInfoGuard reporting(c10::DebugInfoKind::PROFILER_STATE, counter);
  predictor(request);
  return counter->counted();
}

}  // namespace recfuse
