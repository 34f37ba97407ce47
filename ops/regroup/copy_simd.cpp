// The regroup loop.
#include <cstddef>

#include "ops/cpu/lanes.h"
#include "ops/regroup/copy_job.h"

namespace recfuse::RECFUSE_SIMD {
namespace {

struct Strip {
  const char* from;
  char* to;
  int64_t fromStride;
  int64_t toStride;
  int64_t rows;
  int64_t ahead;  // from each address read to the one to prefetch
};

// Needs bytes >= Step. The last move overlaps its neighbour, so that no tail is left.
template <int Step>
RECFUSE_INLINE void copyInSteps(Strip strip, int64_t bytes) {
  using Block = Vector<char, (Step < kVectorBytes ? Step : kVectorBytes)>;
  const auto move = [&](int64_t row, int64_t at) __attribute__((always_inline)) {
    const char* from = strip.from + row * strip.fromStride + at;
    __builtin_prefetch(from + strip.ahead);
    for (int part = 0; part < Step; part += sizeof(Block))
      store(strip.to + row * strip.toStride + at + part, load<Block>(from + part));
  };
  // Where a run is one move, loops would cost more than the copy.
  const auto moveRows = [&](int64_t rows) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < rows; ++row) move(row, 0);
  };
  if (bytes == Step && strip.rows == 8) return moveRows(8);
  if (bytes == Step && strip.rows == 4) return moveRows(4);
  const int64_t last = bytes - Step;
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int64_t at = 0; at < last; at += Step) move(row, at);
    move(row, last);
  }
}

RECFUSE_INLINE void copyStrip(Strip strip, int64_t bytes) {
  if (bytes >= 64) return copyInSteps<64>(strip, bytes);
  if (bytes >= 32) return copyInSteps<32>(strip, bytes);
  if (bytes >= 16) return copyInSteps<16>(strip, bytes);
  if (bytes >= 4) return copyInSteps<4>(strip, bytes);
  copyInSteps<1>(strip, bytes);
}

template <Number From, Number To, int N = kFloatLanes>
void convertStrip(Strip strip, int64_t width) {
  if constexpr (N > 1) {
    if (width < N) return convertStrip<From, To, (N > 4 ? N / 2 : 1)>(strip, width);
  }
  for (int64_t row = 0; row < strip.rows; ++row) {
    const char* from = strip.from + row * strip.fromStride;
    char* to = strip.to + row * strip.toStride;
    for (int64_t next = 0; next < width; next += N) {
      const int64_t at = next + N <= width ? next : width - N;
      storeFloats<To, N>(to + at * sizeOf(To), loadFloats<From, N>(from + at * sizeOf(From)));
    }
  }
}

}  // namespace

void copyColumns(const CopyRun* runs, const int32_t* aheadColumns, size_t runCount,
                 const Matrix* inputs, const Matrix* outputs, int64_t firstRow, int64_t endRow,
                 int64_t rowTile) {
  for (int64_t row = firstRow; row < endRow; row += rowTile) {
    const int64_t rows = endRow - row < rowTile ? endRow - row : rowTile;
    for (size_t i = 0; i < runCount; ++i) {
      const CopyRun run = runs[i];
      const Matrix& in = inputs[run.source];
      const Matrix& out = outputs[run.destination];
      const Strip strip{
          in.data + row * in.rowStride + int64_t{run.sourceColumn} * in.elementSize,
          out.data + row * out.rowStride + int64_t{run.destinationColumn} * out.elementSize,
          in.rowStride,
          out.rowStride,
          rows,
          rowTile * in.rowStride + int64_t{aheadColumns[i] - run.sourceColumn} * in.elementSize};
      if (in.type == out.type) {
        copyStrip(strip, int64_t{run.width} * out.elementSize);
        continue;
      }
      withFloatType(in.type, [&]<Number From>(FloatTag<From>) {
        withFloatType(out.type, [&]<Number To>(FloatTag<To>) {
          if constexpr (From != To) convertStrip<From, To>(strip, run.width);
        });
      });
    }
  }
}

}  // namespace recfuse::RECFUSE_SIMD
