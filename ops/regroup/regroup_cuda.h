// What the GPU kernels of a regrouping take.
#pragma once

#include "ops/core/kernel_types.h"
#include "ops/cuda/kernel.h"

namespace recfuse::cuda {

// Columns that one thread loads: a run, cut at the source's multiples of the kernel's unit width.
// A tile is a unit for each lane of a warp, side by side in one output. Spare lanes have no width.
struct alignas(16) RegroupUnit {
  int32_t sourceColumn;
  int32_t tileColumn;  // where the tile starts in the output
  uint16_t source;
  uint16_t destination;
  uint16_t columnInTile;
  uint16_t width;
};

// A warp copies one tile in a few rows, so it stays busy however narrow the features are.
struct RegroupCall {
  // So many fit in 4 KB of arguments.
  static constexpr int kMaxInputs = 96;
  static constexpr int kMaxOutputs = 64;
  static constexpr int kRowsPerWarp = 4;
  // The unit width of a call that casts. Otherwise a unit has 16 bytes.
  static constexpr int kCastWidth = 4;

  const RegroupUnit* units;  // on the device
  int64_t tiles;
  int64_t rows;
  Matrix inputs[kMaxInputs];
  Matrix outputs[kMaxOutputs];
};

// By the binary logarithm of the outputs' element size.
inline Kernel<RegroupCall> copyColumnsKernels[4];
inline Kernel<RegroupCall> castColumnsKernels[4];

}  // namespace recfuse::cuda
