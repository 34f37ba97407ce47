// Finds the ids and bounds of each key among the inputs of recfuse::pooled_lookup.
#pragma once

#include "ops/core/tensors.h"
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
    // On a GPU, packed keys share all the ids. This entry of the key's bounds must be their number.
    int32_t totalAt;
  };

  BagReader(c10::Device device, bool onGrid, size_t expectedKeys)
      : device_(device), onGrid_(onGrid) {
    keys_.reserve(expectedKeys);
  }

  // Appends the source's keys. False unless they are regular: plain integers, and on the CPU also
  // bounds that start at 0, never go back, and end with the ids.
  bool read(const BagSource& source, TensorSpan inputs);
  // On a GPU, makes offsets of all the lengths.
  void scanLengths() const;

  const Key& key(size_t i) const { return keys_[i]; }

 private:
  bool readOffsets(Key key, const at::Tensor& offsets);
  bool readLengths(const BagSource& source, Key key, const at::Tensor& lengths,
                   const int64_t* sizes);
  // Where scanLengths() will put the offsets of each row.
  Integers scanLater(const at::Tensor& lengths, int64_t rows, int64_t count);
  void readLengthsOnGrid(const BagSource& source, Key key, const at::Tensor& lengths);

  c10::Device device_;
  bool onGrid_;
  std::vector<Key> keys_;
  std::vector<ScanJob> scans_;
  std::vector<at::Tensor> offsets_;
};

}  // namespace recfuse
