// Runs a block of GPU threads on one CPU thread. Each is a fibre that runs until it must wait for
// others, and the next to run is drawn at random from a fixed seed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace recfuse::emulator {

struct Index {
  unsigned x;
};
inline Index thisThread;
inline Index thisBlock;

// Calls `body` on each thread. Returns why the block stopped, unless all its threads finished.
std::optional<std::string> runBlock(unsigned block, const std::function<void()>& body);

// The rest is for the threads.
[[noreturn]] void stop(std::string why);
uint64_t shuffle(unsigned mask, uint64_t value, int sourceLane);
unsigned ballot(unsigned mask, bool vote);
void syncWarp(unsigned mask);
// Returns whether any thread voted.
bool syncBlock(bool vote);

// Counts waits. What happens between two of them has one time.
uint64_t now();
// When the calling thread last met others of its warp in any way.
uint64_t lastMeeting();
// Whether a barrier puts what `thread` did at `time` before what the calling thread does now.
bool isOrderedBefore(unsigned thread, uint64_t time);

}  // namespace recfuse::emulator
