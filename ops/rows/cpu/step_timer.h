#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "ops/export.h"

namespace recfuse::rows {

struct Schedule;
struct Step;

// The nanoseconds of each step of a schedule, on all threads.
using StepTimes = std::unordered_map<const Step*, std::atomic<int64_t>>;

// While it lives, the row programs that this thread calls time their steps.
class RECFUSE_API StepTimer {
 public:
  struct TimedStep {
    // As `explain --steps` prints it.
    std::string text;
    double microseconds = 0;
  };
  using TimedProgram = std::vector<TimedStep>;

  StepTimer();
  StepTimer(const StepTimer&) = delete;
  StepTimer& operator=(const StepTimer&) = delete;
  ~StepTimer();

  // In the order of their first calls. The times are those of all calls.
  std::vector<TimedProgram> programs() const;

  // Null unless one lives.
  static StepTimer* current();
  StepTimes& timesFor(const std::shared_ptr<const Schedule>& schedule);

 private:
  struct Seen {
    std::shared_ptr<const Schedule> schedule;
    StepTimes times;
  };

  std::list<Seen> seen_;
};

}  // namespace recfuse::rows
