#pragma once

#include <ATen/Parallel.h>

#include <algorithm>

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

}  // namespace recfuse::cpu
