// Checks and counts what the threads do to memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace recfuse::emulator {

enum class Access : uint8_t { Load, Store, SharedLoad, SharedStore };

// Stops the block at a misaligned access, a race on shared memory, or a read of shared memory that
// the block never wrote.
void observe(Access access, const void* address, size_t bytes);

// A GPU moves global memory in sectors of 32 bytes.
struct Traffic {
  int64_t neededBytes = 0;
  int64_t sectors = 0;

  double neededShare() const {
    return static_cast<double>(neededBytes) / static_cast<double>(sectors * 32);
  }
};

struct Sectors {
  // A sector counts once for each warp that touches it.
  Traffic ofWarps;
  // Once for each instruction of a warp, as if there were no cache.
  Traffic ofInstructions;
};

// Forgets all stores and traffic. Traffic is slow to count, and so only on request.
void clearLog(bool countsSectors);
void endBlock();
const Sectors& sectors();

// Empty if each of the bytes was stored exactly once since the log was cleared.
std::optional<std::string> findBadByte(const void* first, size_t bytes);

}  // namespace recfuse::emulator
