// Finds the ids and bounds of each key among the inputs of recfuse::pooled_lookup.
#pragma once

#include "ops/core/tensors.h"
#include "ops/cuda/grid.h"
#include "ops/lookup/lookup_plan.h"

namespace recfuse {

inline bool areKeySizes(const at::Tensor& sizes, const BagSource& source) {
  return isPlain(sizes, c10::kCPU) && sizes.scalar_type() == c10::kLong && sizes.is_contiguous() &&
         sizes.dim() == 1 && sizes.numel() == static_cast<int64_t>(source.packedKeys);
}

class BagReader {
 public:
  struct Key {
    Integers ids;
    Integers bounds;
    const char* weights;
    c10::ScalarType weightsType;
    Bounds boundsKind;
    int64_t idStep;
    int64_t idCount;
    int64_t bags;
  };

  BagReader(c10::Device device, const cuda::Grid* grid, size_t expectedKeys)
      : device_(device), grid_(grid) {
    keys_.reserve(expectedKeys);
  }

  // Appends the source's keys. False unless they are regular: plain integers, and on the CPU also
  // bounds that start at 0, never go back, and end with the ids.
  bool read(const BagSource& source, TensorSpan inputs);
  // On a grid, makes offsets of all the lengths. False if packed lengths do not sum to their ids.
  bool finish();

  const Key& key(size_t i) const { return keys_[i]; }

 private:
  bool readOffsets(Key key, const at::Tensor& offsets);
  bool readLengths(const BagSource& source, Key key, const at::Tensor& lengths,
                   const int64_t* sizes);
  // Where finish() will put the offsets of each row.
  Integers scanLater(const at::Tensor& lengths, int64_t rows, int64_t count);
  void readLengthsOnGrid(const BagSource& source, Key key, const at::Tensor& lengths);

  c10::Device device_;
  const cuda::Grid* grid_;
  std::vector<Key> keys_;
  std::vector<ScanJob> scans_;
  std::vector<at::Tensor> offsets_;
  std::vector<std::pair<at::Tensor, int64_t>> expectedTotals_;
};

}  // namespace recfuse
