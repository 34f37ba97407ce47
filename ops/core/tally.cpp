#include "ops/core/tally.h"

#include <c10/util/Exception.h>

#include <cctype>
#include <utility>

namespace recfuse {
namespace {

struct ThreadCounts {
  // From 1, once it has counted.
  size_t number = 0;
  Tally* model = nullptr;
  Tally* host = nullptr;
  bool isMuted = false;
  // A request may miss several guards.
  bool hasMissed = false;
};

// Nothing in it needs to be made or destroyed, which each use would check for.
ThreadCounts& ofThisThread() {
  static constinit thread_local ThreadCounts counts;
  return counts;
}

// Returns whether it is the first of its kind.
bool countForBoth(Tally::Kind kind, std::string_view reason) {
  const ThreadCounts& counts = ofThisThread();
  if (counts.isMuted) return false;
  const bool isFirstOfHost = counts.host != nullptr && counts.host->add(kind, reason);
  const bool isFirstOfModel = counts.model != nullptr && counts.model->add(kind, reason);
  return counts.host != nullptr ? isFirstOfHost : isFirstOfModel;
}

}  // namespace

void Tally::addRequest() {
  static constinit std::atomic<size_t> threads = 0;
  size_t& number = ofThisThread().number;
  if (number == 0) number = ++threads;
  lines_[number % lines_.size()].requests.fetch_add(1, std::memory_order_relaxed);
}

void Tally::addUpdate(double heldSeconds) {
  const std::scoped_lock lock(mutex_);
  ++rare_.updates;
  rare_.heldSeconds += heldSeconds;
}

bool Tally::add(Kind kind, std::string_view reason) {
  constexpr size_t kMostReasons = 256;
  std::string key(reason);
  const std::scoped_lock lock(mutex_);
  Counters::ByReason& counts = rare_.*kind;
  if (counts.size() >= kMostReasons && !counts.contains(key)) key = "other reasons";
  return ++counts[key] == 1;
}

Counters Tally::read() const {
  const std::scoped_lock lock(mutex_);
  Counters counters = rare_;
  for (const Line& line : lines_) counters.requests += line.requests.load();
  return counters;
}

TallyScope::TallyScope(Tally* host) {
  ThreadCounts& counts = ofThisThread();
  counts.hasMissed = false;
  outerHost_ = std::exchange(counts.host, host);
  wasMuted_ = std::exchange(counts.isMuted, counts.isMuted || host == nullptr);
}

TallyScope::~TallyScope() {
  ThreadCounts& counts = ofThisThread();
  counts.host = outerHost_;
  counts.isMuted = wasMuted_;
}

std::string withoutNumbers(std::string_view error) {
  std::string text;
  bool inWord = false;
  bool inNumber = false;
  for (const unsigned char letter : error) {
    const bool isNumber = std::isdigit(letter) != 0 && !inWord;
    if (!isNumber || !inNumber) text += isNumber ? 'N' : static_cast<char>(letter);
    inNumber = isNumber;
    inWord = !isNumber && (std::isalnum(letter) != 0 || letter == '_');
  }
  return text;
}

void countRequest(const std::shared_ptr<Tally>& model) {
  ThreadCounts& counts = ofThisThread();
  counts.hasMissed = false;
  if (counts.model != model.get()) {
    static thread_local std::shared_ptr<Tally> keptAlive;
    counts.model = (keptAlive = model).get();
  }
  if (!counts.isMuted) model->addRequest();
}

void countError(std::string_view reason) {
  if (const ThreadCounts& counts = ofThisThread(); !counts.isMuted && counts.model != nullptr)
    counts.model->add(&Counters::errors, withoutNumbers(reason));
}

void countMiss(std::string_view reason, bool warns) {
  if (std::exchange(ofThisThread().hasMissed, true)) return;
  if (countForBoth(&Counters::misses, reason) && warns) {
    TORCH_WARN("recfuse: a request misses the fast path, and so is slower: ", reason,
               ". Later ones are only counted.");
  }
}

void countFallback(std::string_view reason) {
  if (countForBoth(&Counters::fallbacks, reason)) {
    TORCH_WARN("recfuse: a part of a request is left to torch, which is slower: ", reason,
               ". Later ones are only counted.");
  }
}

}  // namespace recfuse
