#pragma once

#include <mutex>
#include <shared_mutex>

namespace recfuse {

// Requests share it, and an update has it alone. A plain shared mutex lets new readers pass a
// waiting writer, so under load an update would never get its turn.
class UpdateLock {
 public:
  std::shared_lock<std::shared_mutex> forRequest() {
    const std::scoped_lock queue(turnstile_);
    return std::shared_lock(weights_);
  }
  std::unique_lock<std::shared_mutex> forUpdate() {
    const std::scoped_lock queue(turnstile_);
    return std::unique_lock(weights_);
  }

 private:
  std::mutex turnstile_;
  std::shared_mutex weights_;
};

}  // namespace recfuse
