#pragma once

#include "ops/cuda/threads.h"
#include "ops/regroup/copy_job.h"

namespace recfuse::cuda {

#ifdef __CUDACC__
using Bytes16 = uint4;
#else
struct alignas(16) Bytes16 {
  uint32_t words[4];
};
#endif

// A thread copies one unit, a run cut to at most 16 output bytes, in a few rows. Neighbouring
// threads take neighbouring units, so a warp stays busy however narrow the features are.
struct RegroupKernel {
  // So many fit in the 4 KB of kernel arguments.
  static constexpr int kMaxInputs = 96;
  static constexpr int kMaxOutputs = 64;
  static constexpr int kUnitBytes = 16;
  static constexpr int kRowsPerThread = 4;

  const CopyRun* units;  // on the device
  int64_t unitCount;
  int64_t rows;
  Matrix inputs[kMaxInputs];
  Matrix outputs[kMaxOutputs];

  RECFUSE_EVERYWHERE int64_t workItems() const {
    return unitCount * ((rows + kRowsPerThread - 1) / kRowsPerThread);
  }

  template <class Memory>
  RECFUSE_EVERYWHERE void run(int64_t item) const {
    const int64_t group = item / unitCount;
    const CopyRun unit = units[item - group * unitCount];
    const int64_t row = group * kRowsPerThread;
    const int64_t count = rows - row < kRowsPerThread ? rows - row : kRowsPerThread;
    const Matrix in = inputs[unit.source];
    const Matrix out = outputs[unit.destination];
    const char* from = in.data + row * in.rowStride + int64_t{unit.sourceColumn} * in.elementSize;
    char* to = out.data + row * out.rowStride + int64_t{unit.destinationColumn} * out.elementSize;

    const uint64_t addressBits = reinterpret_cast<uint64_t>(from) | reinterpret_cast<uint64_t>(to) |
                                 static_cast<uint64_t>(in.rowStride | out.rowStride);
    if (in.type == out.type && unit.width * out.elementSize == kUnitBytes &&
        addressBits % kUnitBytes == 0) {
      // All loads are issued before the first store waits for one.
      Bytes16 held[kRowsPerThread];
      RECFUSE_UNROLL
      for (int i = 0; i < kRowsPerThread; ++i) {
        if (i < count) held[i] = read<Bytes16>(from + i * in.rowStride);
      }
      RECFUSE_UNROLL
      for (int i = 0; i < kRowsPerThread; ++i) {
        if (i < count) Memory::store(to + i * out.rowStride, held[i]);
      }
      return;
    }
    for (int64_t i = 0; i < count; ++i, from += in.rowStride, to += out.rowStride) {
      for (int64_t column = 0; column < unit.width; ++column) {
        const char* element = from + column * in.elementSize;
        if (in.type == out.type) {
          copyElement<Memory>(to + column * out.elementSize, element, out.elementSize);
        } else {
          storeFloat<Memory>(to + column * out.elementSize, out.type, readFloat(element, in.type));
        }
      }
    }
  }
};

}  // namespace recfuse::cuda
