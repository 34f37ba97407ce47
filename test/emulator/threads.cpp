#include "test/emulator/threads.h"

#include <fmt/format.h>
#include <ucontext.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <array>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "ops/cuda/kernel.h"

namespace recfuse::emulator {
namespace {

using cuda::kBlockThreads;
using cuda::kWarpLanes;

enum class State : uint8_t { Running, AtShuffle, AtBallot, AtWarpBarrier, AtBlockBarrier, Done };

struct Thread {
  static constexpr size_t kStackBytes = size_t{64} << 10;

  Thread() { getcontext(&context); }

  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  State state = State::Done;
  unsigned mask = 0;
  uint64_t offered = 0;
  int sourceLane = 0;
  uint64_t received = 0;
  uint64_t lastMeeting = 0;
  std::array<uint64_t, kWarpLanes> lastBarrierWith{};
};

struct Block {
  std::array<Thread, kBlockThreads> threads;
  std::vector<unsigned> ready;
  std::minstd_rand random;
  ucontext_t host{};
  const std::function<void()>* body = nullptr;
  std::optional<std::string> failure;
  uint64_t time = 0;
  uint64_t lastBarrier = 0;
  int atBarrier = 0;
  bool anyVoted = false;
};

Block& block() {
  static Block only;
  return only;
}

Thread& self() { return block().threads[thisThread.x]; }

bool names(unsigned mask, unsigned lane) { return lane < kWarpLanes && (mask >> lane & 1) != 0; }

// Returns once some thread draws the caller again.
void runNext(ucontext_t& caller) {
  Block& all = block();
  ucontext_t* next = &all.host;
  if (!all.ready.empty()) {
    std::swap(all.ready[all.random() % all.ready.size()], all.ready.back());
    thisThread.x = all.ready.back();
    all.ready.pop_back();
    next = &self().context;
  }
  if (next != &caller) swapcontext(&caller, next);
}

void runThread() {
  (*block().body)();
  self().state = State::Done;
  runNext(self().context);
}

void release(Thread& thread) {
  thread.state = State::Running;
  thread.lastMeeting = block().time;
  block().ready.push_back(static_cast<unsigned>(&thread - block().threads.data()));
}

void releaseLanes(std::span<Thread> warp, unsigned mask, State state) {
  const uint64_t time = ++block().time;
  uint64_t votes = 0;
  for (unsigned lane = 0; lane < kWarpLanes; ++lane)
    votes |= names(mask, lane) && warp[lane].offered != 0 ? 1U << lane : 0;
  for (unsigned lane = 0; lane < kWarpLanes; ++lane) {
    if (!names(mask, lane)) continue;
    Thread& thread = warp[lane];
    thread.received = state == State::AtShuffle ? warp[thread.sourceLane].offered : votes;
    // A shuffle or a vote orders no memory.
    for (unsigned other = 0; state == State::AtWarpBarrier && other < kWarpLanes; ++other) {
      if (names(mask, other)) thread.lastBarrierWith[other] = time;
    }
    release(thread);
  }
}

uint64_t meetLanes(State state, unsigned mask, uint64_t value) {
  const unsigned own = thisThread.x % kWarpLanes;
  if (!names(mask, own)) stop(fmt::format("the mask {:#x} leaves out its own lane {}", mask, own));
  Thread& thread = self();
  thread.state = state;
  thread.mask = mask;
  thread.offered = value;
  const std::span warp(&thread - own, kWarpLanes);
  bool allCame = true;
  for (unsigned lane = 0; allCame && lane < kWarpLanes; ++lane)
    allCame = !names(mask, lane) || (warp[lane].state == state && warp[lane].mask == mask);
  if (allCame) releaseLanes(warp, mask, state);
  runNext(thread.context);
  return thread.received;
}

std::optional<std::string> describeDeadlock() {
  for (const Thread& thread : block().threads) {
    if (thread.state != State::Done && thread.state != State::AtBlockBarrier)
      return fmt::format("the mask {:#x} names a lane that never comes with it", thread.mask);
  }
  if (block().atBarrier > 0) return "some threads never come to a barrier";
  return std::nullopt;
}

}  // namespace

std::optional<std::string> runBlock(unsigned index, const std::function<void()>& body) {
  Block& all = block();
  thisBlock.x = index;
  all.body = &body;
  all.failure.reset();
  all.atBarrier = 0;
  all.anyVoted = false;
  all.random.seed(index + 1);
  all.lastBarrier = ++all.time;
  for (Thread& thread : all.threads) {
#ifdef __SANITIZE_ADDRESS__
    // The fibre before it never returned from its frames.
    ASAN_UNPOISON_MEMORY_REGION(thread.stack.get(), Thread::kStackBytes);
#endif
    thread.context.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = Thread::kStackBytes};
    makecontext(&thread.context, runThread, 0);
    release(thread);
  }
  runNext(all.host);
  return all.failure ? all.failure : describeDeadlock();
}

void stop(std::string why) {
  block().failure.emplace(std::move(why));
  block().ready.clear();
  runNext(self().context);
  std::abort();
}

uint64_t shuffle(unsigned mask, uint64_t value, int sourceLane) {
  if (names(mask, thisThread.x % kWarpLanes) && !names(mask, sourceLane))
    stop(fmt::format("the mask {:#x} leaves out lane {}, which a shuffle reads", mask, sourceLane));
  self().sourceLane = sourceLane;
  return meetLanes(State::AtShuffle, mask, value);
}

unsigned ballot(unsigned mask, bool vote) {
  return static_cast<unsigned>(meetLanes(State::AtBallot, mask, vote ? 1 : 0));
}

void syncWarp(unsigned mask) { meetLanes(State::AtWarpBarrier, mask, 0); }

bool syncBlock(bool vote) {
  Block& all = block();
  Thread& thread = self();
  thread.state = State::AtBlockBarrier;
  all.anyVoted |= vote;
  if (++all.atBarrier == kBlockThreads) {
    all.lastBarrier = ++all.time;
    for (Thread& each : all.threads) {
      each.received = all.anyVoted ? 1 : 0;
      release(each);
    }
    all.atBarrier = 0;
    all.anyVoted = false;
  }
  runNext(thread.context);
  return thread.received != 0;
}

uint64_t now() { return block().time; }

uint64_t lastMeeting() { return self().lastMeeting; }

bool isOrderedBefore(unsigned thread, uint64_t time) {
  return thread == thisThread.x || time < block().lastBarrier ||
         (thread / kWarpLanes == thisThread.x / kWarpLanes &&
          time < self().lastBarrierWith[thread % kWarpLanes]);
}

}  // namespace recfuse::emulator
