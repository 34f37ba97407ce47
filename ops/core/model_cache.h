// What ops keep for one model. It hangs on an empty tensor among the model's weights, and so goes
// when the model does, and is in no file.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

namespace recfuse {

class ModelCache {
 public:
  class Part {
   public:
    virtual ~Part() = default;
    // What still holds of it, once these of the model's weights have changed.
    virtual std::shared_ptr<Part> after(const std::vector<bool>& changed) = 0;
    // Makes again what after() had to drop, so that no request waits for that.
    virtual void restore(const std::vector<at::Tensor>& weights) = 0;
  };

  // An empty tensor on the CPU, with a new cache.
  static at::Tensor makeTensor(c10::ScalarType dtype);
  // Null for any other tensor.
  static ModelCache* of(const at::Tensor& tensor);

  // An owner always asks for the same type, which is made from `argument` the first time.
  template <class T, class Argument>
  T& partFor(uint64_t owner, const Argument& argument) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = parts_.find(owner); found != parts_.end())
        return static_cast<T&>(*found->second);
    }
    const std::scoped_lock lock(mutex_);
    return static_cast<T&>(*parts_.try_emplace(owner, std::make_shared<T>(argument)).first->second);
  }

  // These two are for a cache that no request has seen.
  void inherit(ModelCache& old, const std::vector<bool>& changed);
  void restore(const std::vector<at::Tensor>& weights);

 private:
  std::shared_mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Part>> parts_;
};

}  // namespace recfuse
