// Computes the nodes of an expression for one block of dot products, with the kernels of the maps.
#pragma once

#include "ops/rows/cpu/sequences/tracks.h"

namespace recfuse::rows {

class BlockRunner {
 public:
  // A node is held without its repeats.
  struct Plane {
    const char* data;
    int64_t rowStride;
    bool splat;

    FloatRows floats() const { return {reinterpret_cast<const float*>(data), rowStride / 4}; }
  };

  // A block has up to `capacity` elements, and if it has a softmax, with its columns padded.
  BlockRunner(const Expression& nodes, const Binding& binding, int64_t capacity, Scratch& scratch);

  void startBlock(int64_t rows, int64_t columns) {
    rows_ = rows;
    columns_ = columns;
  }
  // For a node whose elements the caller writes, row after row.
  template <class T = float>
  T* fill(int node) {
    return reinterpret_cast<T*>(place(node, rows_, columns_));
  }
  // For an operand. The strides are in bytes.
  void load(int node, const char* data, int64_t rowStride, int64_t columnStride);
  // For a map, a cast or a lookup.
  Obstacle compute(int node);
  // Returns the least of the rows' maxima.
  float softmax(int node);
  // For the best of several: the first time, it takes its input.
  void keepLarger(int node, bool isFirst);

  // For floats, which must also be finite.
  bool isPositive(int node) const;

  const Plane& operator[](int node) const { return planes_[node]; }

 private:
  char* place(int node, int64_t rows, int64_t columns);
  RowJob jobFor(int node, c10::ArrayRef<Plane> inputs, Number type, bool isWhole);

  const Expression& nodes_;
  const Binding& binding_;
  c10::SmallVector<char*, 32> rooms_;
  c10::SmallVector<Plane, 32> planes_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

// Copies `count` elements of that size. The strides are in bytes.
void copyStrided(const char* from, int64_t fromStride, char* to, int64_t toStride, int64_t count,
                 int64_t size);

}  // namespace recfuse::rows
