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
  // An empty tensor on the CPU, with a new cache.
  static at::Tensor makeTensor(c10::ScalarType dtype);
  // Null for any other tensor.
  static ModelCache* of(const at::Tensor& tensor);

  // An owner always asks for the same type.
  template <class T>
  T& partFor(uint64_t owner) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = parts_.find(owner); found != parts_.end())
        return *static_cast<T*>(found->second.get());
    }
    const std::scoped_lock lock(mutex_);
    return *static_cast<T*>(parts_.try_emplace(owner, std::make_shared<T>()).first->second.get());
  }

 private:
  std::shared_mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<void>> parts_;
};

}  // namespace recfuse
