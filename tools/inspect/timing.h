#pragma once

#include <chrono>

#include "runtime/predictor.h"

namespace recfuse {

// Microseconds on a steady clock, once the device has finished its work.
double microsecondsOn(c10::Device device);
// For how long this thread has run.
double microsecondsOnCore();

// The time of each of `calls` calls.
std::vector<double> timeCalls(const Predictor& predictor, const Request& request, int64_t calls,
                              c10::Device device);

double percentile(std::vector<double> samples, double fraction);

struct Allocations {
  int64_t count = 0;
  int64_t bytes = 0;
  int64_t peakBytes = 0;
};

// Of tensor memory, on this thread, during one call.
Allocations countAllocations(const Predictor& predictor, const Request& request);

}  // namespace recfuse
