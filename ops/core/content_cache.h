#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace recfuse {

// Values built once per distinct key, shared among threads. Requests choose some keys, so the
// cache starts over when it is full instead of growing.
template <class T>
class ContentCache {
 public:
  explicit ContentCache(size_t capacity) : capacity_(capacity) {}

  template <class Build>
  std::shared_ptr<const T> get(std::string_view key, const Build& build) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
    }
    std::shared_ptr<const T> value = build();
    const std::unique_lock lock(mutex_);
    if (entries_.size() >= capacity_) entries_.clear();
    return entries_.emplace(key, std::move(value)).first->second;
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  size_t capacity_;
  std::shared_mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const T>, Hash, std::equal_to<>> entries_;
};

}  // namespace recfuse
