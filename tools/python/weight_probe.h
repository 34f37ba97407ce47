#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>
#include <vector>

namespace recfuse {

// Notices most writes that torch does not count, as through `.data`, by a few elements of each
// tensor.
class WeightProbe {
 public:
  // Their memory must stay where it is.
  explicit WeightProbe(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {
    constexpr int64_t kPlaces = 16;
    for (const at::Tensor& tensor : tensors_) {
      const int64_t count = tensor.is_non_overlapping_and_dense() ? tensor.numel() : 0;
      const int64_t places = std::min(count, kPlaces);
      // An odd step reaches other columns too.
      for (int64_t i = 0; i < places; ++i) {
        const char* place = static_cast<const char*>(tensor.const_data_ptr()) +
                            i * (count / places | 1) % count * tensor.element_size();
        places_.push_back({place, tensor.element_size(), 0});
      }
    }
    hasChanged();
  }

  // Since the last call.
  bool hasChanged() {
    bool changed = false;
    for (auto& [place, size, seen] : places_) {
      uint32_t now = 0;
      size >= 4   ? std::memcpy(&now, place, 4)
      : size == 2 ? std::memcpy(&now, place, 2)
                  : std::memcpy(&now, place, 1);
      changed |= std::exchange(seen, now) != now;
    }
    return changed;
  }

 private:
  struct Place {
    const char* address;
    int64_t size;
    uint32_t seen;
  };

  std::vector<at::Tensor> tensors_;
  std::vector<Place> places_;
};

}  // namespace recfuse
