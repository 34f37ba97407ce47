// Finds many keys in one walk through a dict.
#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <unordered_map>

namespace recfuse {

class DictReader {
 public:
  // The keys are distinct.
  explicit DictReader(std::vector<std::string> keys)
      : keys_(std::move(keys)), guesses_(keys_.size() * kMostEntriesPerKey) {
    for (const std::string& key : keys_) numbers_.emplace(key, numbers_.size());
  }

  const std::vector<std::string>& keys() const { return keys_; }

  // Calls found(i, value) for each key i that the dict has.
  template <class Found>
  void read(const c10::IValue& dict, const Found& found) const {
    // c10::Dict would copy each value that it hands out.
    const auto& entries = static_cast<const c10::detail::DictImpl*>(dict.internalToPointer())->dict;
    if (entries.size() > guesses_.size()) {
      for (size_t i = 0; i < keys_.size(); ++i) {
        if (const auto entry = entries.find(keys_[i]); entry != entries.end())
          found(i, entry->second);
      }
      return;
    }
    auto guess = guesses_.begin();
    for (const auto& [key, value] : entries) {
      if (!key.isString()) return;
      size_t i = guess->load(std::memory_order_relaxed);
      if (keys_[i] != key.toStringRef()) {
        const auto known = numbers_.find(key.toStringRef());
        i = known != numbers_.end() ? known->second : keys_.size();
        if (i < keys_.size()) guess->store(i, std::memory_order_relaxed);
      }
      if (i < keys_.size()) found(i, value);
      ++guess;
    }
  }

 private:
  static constexpr size_t kMostEntriesPerKey = 4;

  std::vector<std::string> keys_;
  std::unordered_map<std::string, size_t> numbers_;
  // Requests mostly keep their order, so the key that an entry last had saves hashing it.
  mutable std::vector<std::atomic<size_t>> guesses_;
};

}  // namespace recfuse
