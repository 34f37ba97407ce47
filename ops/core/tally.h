// Counts for a model, and for the host that serves it. An op finds both through its thread.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>

#include "ops/counters.h"
#include "ops/export.h"

namespace recfuse {

class RECFUSE_API Tally {
 public:
  using Kind = Counters::ByReason Counters::*;

  void addRequest();
  void addUpdate(double heldSeconds);
  // Returns whether it is the first of its kind.
  bool add(Kind kind, std::string_view reason);
  Counters read() const;

 private:
  // Threads that counted on one line would wait for each other.
  struct alignas(64) Line {
    std::atomic<int64_t> requests = 0;
  };

  std::array<Line, 64> lines_;
  mutable std::mutex mutex_;
  Counters rare_;
};

// While it lives, the misses and fallbacks on this thread also count for `host`. With null, nothing
// is counted or warned of.
class RECFUSE_API TallyScope {
 public:
  explicit TallyScope(Tally* host);
  TallyScope(const TallyScope&) = delete;
  TallyScope& operator=(const TallyScope&) = delete;
  ~TallyScope();

 private:
  Tally* outerHost_;
  bool wasMuted_;
};

// An error may quote an id or a size, which become N. The digits of a name such as "user0" stay.
RECFUSE_API std::string withoutNumbers(std::string_view error);

// What follows on this thread counts for `model`.
RECFUSE_API void countRequest(const std::shared_ptr<Tally>& model);
void countError(std::string_view reason);
// These two warn of the model's first of each reason.
void countMiss(std::string_view reason, bool warns = true);
RECFUSE_API void countFallback(std::string_view reason);

}  // namespace recfuse
