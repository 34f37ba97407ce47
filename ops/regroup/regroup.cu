// Where every unit of a tile is aligned on both sides, it goes straight from a load to a store.
// Any other tile is put together in shared memory, so that loads and stores both stay coalesced.
#include "ops/cuda/device.h"
#include "ops/regroup/regroup_cuda.h"

namespace recfuse::cuda {
namespace {

constexpr int kRows = RegroupCall::kRowsPerWarp;

template <class Stored>
struct Copy {
  using Element = Stored;
  static constexpr int kWidth = kVectorBytes / sizeof(Element);

  template <int kCount>
  RECFUSE_DEVICE static Vector<Element, kCount> read(const char* from, Number, Number) {
    return load<Vector<Element, kCount>>(from);
  }
};

template <class Stored>
struct Cast {
  using Element = Stored;
  static constexpr int kWidth = RegroupCall::kCastWidth;

  RECFUSE_DEVICE static Element convert(float value, Number to) {
    if constexpr (sizeof(Element) == 4) {
      return bitCast<Element>(value);
    } else {
      return narrow(value, to);
    }
  }
  template <int kCount>
  RECFUSE_DEVICE static Vector<Element, kCount> read(const char* from, Number type, Number to) {
    Vector<Element, kCount> result;
    if (type == Number::F32) {
      const auto floats = load<Vector<float, kCount>>(from);
      RECFUSE_UNROLL
      for (int i = 0; i < kCount; ++i) result.items[i] = convert(floats.items[i], to);
    } else {
      const auto halves = load<Vector<uint16_t, kCount>>(from);
      RECFUSE_UNROLL
      for (int i = 0; i < kCount; ++i) result.items[i] = convert(widen(halves.items[i], type), to);
    }
    return result;
  }
};

RECFUSE_DEVICE int misalignmentOf(const char* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % kVectorBytes);
}

// `staged` is misaligned just as `to` is.
template <class Element>
RECFUSE_DEVICE void flushRow(char* to, const char* staged, int bytes) {
  const int head = lesser(bytes, -misalignmentOf(to) & (kVectorBytes - 1));
  const int body = (bytes - head) & -kVectorBytes;
  const int vector = head + laneIndex() * kVectorBytes;
  if (vector < head + body) store(to + vector, loadShared<uint4>(staged + vector));
  int element = laneIndex() * static_cast<int>(sizeof(Element));
  if (element >= head) element += body;
  if (element < bytes) store(to + element, loadShared<Element>(staged + element));
}

template <class Reader>
__global__ void RECFUSE_BOUNDS regroupColumns(const RegroupCall __grid_constant__ call) {
  using Element = typename Reader::Element;
  constexpr int kSize = sizeof(Element);
  constexpr int kWidth = Reader::kWidth;
  __shared__ uint4 staging[kBlockWarps][kRows][kWarpLanes + 1];

  const int64_t warp = int64_t{blockIdx.x} * kBlockWarps + warpIndex();
  const int64_t rowGroup = warp / call.tiles;
  const int64_t firstRow = rowGroup * kRows;
  if (firstRow >= call.rows) return;
  const auto rows = static_cast<int>(lesser<int64_t>(kRows, call.rows - firstRow));
  const RegroupUnit* tile = call.units + (warp - rowGroup * call.tiles) * kWarpLanes;
  const auto unit = load<RegroupUnit>(tile + laneIndex());
  const Matrix out = call.outputs[unit.destination];
  char* const tileStart = out.data + firstRow * out.rowStride + int64_t{unit.tileColumn} * kSize;
  const auto startOf = [&](const Matrix& in, int64_t column) {
    return in.data + firstRow * in.rowStride + column * in.elementSize;
  };

  const Matrix in = call.inputs[unit.source];
  const char* from = startOf(in, unit.sourceColumn);
  const bool isWhole =
      unit.width == kWidth && isAligned(from, in.rowStride, kWidth * in.elementSize);
  // All loads are issued before the first store waits for one.
  Vector<Element, kWidth> held[kRows] = {};
  RECFUSE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (isWhole && row < rows)
      held[row] = Reader::template read<kWidth>(from + row * in.rowStride, in.type, out.type);
  }
  char* to = tileStart + int64_t{unit.columnInTile} * kSize;
  if (__all_sync(kAllLanes,
                 unit.width == 0 || (isWhole && isAligned(to, out.rowStride, kWidth * kSize)))) {
    RECFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (isWhole && row < rows) store(to + row * out.rowStride, held[row]);
    }
    return;
  }

  const auto staged = [&](int row, int column) {
    return reinterpret_cast<char*>(staging[warpIndex()][row]) +
           (misalignmentOf(tileStart + row * out.rowStride) + column * kSize);
  };
  RECFUSE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (!isWhole || row >= rows) continue;
    RECFUSE_UNROLL
    for (int i = 0; i < kWidth; ++i)
      storeShared(staged(row, unit.columnInTile + i), held[row].items[i]);
  }
  // The warp loads the other units together, with neighbouring lanes on neighbouring elements.
  const unsigned others = __ballot_sync(kAllLanes, !isWhole && unit.width > 0);
  const int column = laneIndex() % kWidth;
  for (int owner = laneIndex() / kWidth; owner < kWarpLanes; owner += kWarpLanes / kWidth) {
    if ((others >> owner & 1) == 0) continue;
    const auto other = load<RegroupUnit>(tile + owner);
    if (column >= other.width) continue;
    const Matrix source = call.inputs[other.source];
    const char* first = startOf(source, int64_t{other.sourceColumn} + column);
    RECFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) continue;
      storeShared(staged(row, other.columnInTile + column),
                  Reader::template read<1>(first + row * source.rowStride, source.type, out.type));
    }
  }
  const int tileWidth = __shfl_sync(kAllLanes, unit.columnInTile + unit.width, kWarpLanes - 1);
  __syncwarp();
  for (int row = 0; row < rows; ++row)
    flushRow<Element>(tileStart + row * out.rowStride, staged(row, 0), tileWidth * kSize);
}

}  // namespace

RECFUSE_KERNEL(copyColumnsKernels[0], regroupColumns<Copy<uint8_t>>);
RECFUSE_KERNEL(copyColumnsKernels[1], regroupColumns<Copy<uint16_t>>);
RECFUSE_KERNEL(copyColumnsKernels[2], regroupColumns<Copy<uint32_t>>);
RECFUSE_KERNEL(copyColumnsKernels[3], regroupColumns<Copy<uint64_t>>);
RECFUSE_KERNEL(castColumnsKernels[1], regroupColumns<Cast<uint16_t>>);
RECFUSE_KERNEL(castColumnsKernels[2], regroupColumns<Cast<uint32_t>>);

}  // namespace recfuse::cuda
