#include "test/emulator/memory.h"

#include <fmt/format.h>

#include <bit>
#include <map>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "ops/cuda/kernel.h"
#include "test/emulator/threads.h"

namespace recfuse::emulator {
namespace {

struct Event {
  unsigned thread;
  uint64_t time;
};

struct SharedByte {
  std::optional<Event> write;
  std::vector<Event> readsSince;
};

// An instruction is known by its code, and by how often the lane ran it since the lanes last met.
using Instruction = std::tuple<const void*, uint64_t, int>;
// For each sector that a warp touches, a bit for each byte that it needs.
using Touches = std::map<std::tuple<unsigned, Instruction, uintptr_t>, uint32_t>;

struct Log {
  std::vector<std::pair<uintptr_t, size_t>> stores;
  bool countsSectors = false;
  Sectors sectors;
  // Of the current block.
  std::unordered_map<uintptr_t, SharedByte> shared;
  std::map<std::tuple<unsigned, const void*, uint64_t>, int> runs;
  Touches byWarp;
  Touches byInstruction;
};

Log& theLog() {
  static Log log;
  return log;
}

void requireOrder(const Event& earlier) {
  if (!isOrderedBefore(earlier.thread, earlier.time)) {
    stop(fmt::format("a barrier is missing: threads {} and {} race for shared memory",
                     earlier.thread, thisThread.x));
  }
}

void checkShared(SharedByte& byte, bool writes) {
  if (!writes && !byte.write) stop("a barrier is missing, or shared memory is read unwritten");
  if (byte.write) requireOrder(*byte.write);
  if (!writes) return byte.readsSince.push_back({thisThread.x, now()});
  for (const Event& read : byte.readsSince) requireOrder(read);
  byte.readsSince.clear();
  byte.write = {thisThread.x, now()};
}

void addUp(Touches& touches, Traffic& traffic) {
  for (const auto& [sector, needed] : touches) traffic.neededBytes += std::popcount(needed);
  traffic.sectors += std::ssize(touches);
  touches.clear();
}

}  // namespace

void observe(Access access, const void* pointer, size_t bytes) {
  Log& log = theLog();
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address % bytes != 0) stop(fmt::format("a misaligned access of {} bytes", bytes));
  if (access == Access::SharedLoad || access == Access::SharedStore) {
    for (size_t i = 0; i < bytes; ++i)
      checkShared(log.shared[address + i], access == Access::SharedStore);
    return;
  }
  if (access == Access::Store) log.stores.emplace_back(address, bytes);
  if (!log.countsSectors) return;
  const void* code = __builtin_return_address(0);
  const Instruction instruction{code, lastMeeting(),
                                log.runs[{thisThread.x, code, lastMeeting()}]++};
  const unsigned warp = thisThread.x / cuda::kWarpLanes;
  const uint32_t needed = ((uint32_t{1} << bytes) - 1) << address % 32;
  log.byWarp[{warp, {}, address / 32}] |= needed;
  log.byInstruction[{warp, instruction, address / 32}] |= needed;
}

void clearLog(bool countsSectors) { theLog() = {.countsSectors = countsSectors}; }

void endBlock() {
  Log& log = theLog();
  addUp(log.byWarp, log.sectors.ofWarps);
  addUp(log.byInstruction, log.sectors.ofInstructions);
  log.shared.clear();
  log.runs.clear();
}

const Sectors& sectors() { return theLog().sectors; }

std::optional<std::string> findBadByte(const void* first, size_t bytes) {
  std::vector<int> writes(bytes);
  for (const auto& [address, size] : theLog().stores) {
    const uintptr_t offset = address - reinterpret_cast<uintptr_t>(first);
    for (size_t i = 0; offset < bytes && i < size; ++i) ++writes.at(offset + i);
  }
  for (size_t i = 0; i < bytes; ++i) {
    if (writes[i] != 1) return fmt::format("byte {} is written {} times", i, writes[i]);
  }
  return std::nullopt;
}

}  // namespace recfuse::emulator
