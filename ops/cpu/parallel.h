#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

namespace recfuse::cpu {

// A thread that moves fewer bytes than this costs more to wake than it saves.
inline constexpr int64_t kGrainBytes = int64_t{128} << 10;

inline int64_t threadsFor(int64_t bytes) {
  const int64_t tasks = bytes / kGrainBytes;
  return tasks < 2 ? 1 : std::min<int64_t>(tasks, at::get_num_threads());
}

// Runs body(begin, end) over `items` that move `bytes` in all, on as many threads as that pays for.
template <class Body>
void parallelOver(int64_t items, int64_t bytes, const Body& body) {
  const int64_t tasks = bytes / kGrainBytes;
  if (tasks < 2 || items < 2) return body(int64_t{0}, items);
  at::parallel_for(0, items, std::max<int64_t>(items / tasks, 1), body);
}

// Runs jobs that each pool one feature, whose table then stays in the cache. If they are too few to
// share out evenly, each is first cut into a piece for each thread: cut(job, pieces) takes the
// first of that many off the job. Returns whether run(job) held for all.
template <class Job, class Cut, class Run>
bool runJobs(std::vector<Job> jobs, int64_t bytes, const Cut& cut, const Run& run) {
  constexpr int64_t kJobsPerThread = 4;
  const int64_t threads = threadsFor(bytes);
  if (threads > 1 && std::ssize(jobs) < threads * kJobsPerThread) {
    for (Job& job : std::exchange(jobs, {})) {
      for (int64_t pieces = threads; pieces > 1; --pieces) {
        if (const std::optional<Job> front = cut(job, pieces)) jobs.push_back(*front);
      }
      jobs.push_back(job);
    }
  }
  std::atomic<bool> valid = true;
  parallelOver(std::ssize(jobs), bytes, [&](int64_t begin, int64_t end) {
    if (!std::all_of(jobs.begin() + begin, jobs.begin() + end, run)) valid = false;
  });
  return valid;
}

}  // namespace recfuse::cpu
