#include "ops/rows/cpu/step_timer.h"

#include "ops/rows/cpu/schedule/schedule.h"

namespace recfuse::rows {
namespace {

thread_local StepTimer* living = nullptr;

}  // namespace

StepTimer::StepTimer() { living = this; }
StepTimer::~StepTimer() { living = nullptr; }

StepTimer* StepTimer::current() { return living; }

StepTimes& StepTimer::timesFor(const std::shared_ptr<const Schedule>& schedule) {
  auto seen = std::ranges::find(seen_, schedule, &Seen::schedule);
  if (seen == seen_.end()) {
    seen = seen_.emplace(seen, schedule);
    for (const Stage& stage : schedule->stages)
      stage.forEachStep([&](const Step& step) { seen->times[&step] = 0; });
  }
  return seen->times;
}

std::vector<StepTimer::TimedProgram> StepTimer::programs() const {
  std::vector<TimedProgram> programs;
  for (const Seen& seen : seen_) {
    TimedProgram& steps = programs.emplace_back();
    for (const Stage& stage : seen.schedule->stages) {
      int64_t joined = 0;
      stage.forEachStep([&](const Step& step) {
        if (--joined > 0) return;
        const auto* lookup = step.as<step::Lookup>();
        joined = lookup != nullptr ? lookup->alongside : 0;
        steps.push_back({toText(*seen.schedule, step) +
                             (joined > 1 ? c10::str(", and ", joined - 1, " more lookups") : ""),
                         static_cast<double>(seen.times.at(&step)) / 1e3});
      });
    }
  }
  return programs;
}

}  // namespace recfuse::rows
