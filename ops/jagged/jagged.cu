#include "ops/cuda/block_scan.h"
#include "ops/jagged/jagged_cuda.h"

namespace recfuse::cuda {
namespace {

RECFUSE_DEVICE char* elementOf(const Parts& parts, int64_t i) {
  const int part = findSegment(parts.count, i, [&](int each) { return parts.starts[each]; });
  return parts.data[part] + (i - parts.starts[part]) * parts.elementSize;
}

// Fills one chunk of `starts`. lengthAt(i) is negative for a bad item.
template <class LengthAt>
RECFUSE_DEVICE void findStarts(const Starts& starts, int64_t chunk, const LengthAt& lengthAt) {
  const int64_t begin = chunk << starts.chunks.bits;
  const int64_t end = lesser(starts.items + 1, (chunk + 1) << starts.chunks.bits);
  bool isBad = false;
  const uint64_t sum = scanInBlock(
      begin, end, 0,
      [&](int64_t i) {
        const int64_t length = i == 0 ? 0 : lengthAt(i - 1);
        isBad |= length < 0 || length > INT32_MAX;
        return static_cast<uint64_t>(length);
      },
      [&](int64_t i, uint64_t start) { store(starts.inChunk + i, start); });
  isBad = __syncthreads_or(isBad) != 0;
  if (threadIdx.x == 0) store(starts.chunkSums + chunk, isBad ? ~uint64_t{0} : sum);
}

RECFUSE_DEVICE int64_t inputKeyOf(const KeyOrder& order, int64_t key) {
  const auto source = load<int32_t>(order.keys + key * order.stride);
  if (source < 0 || source >= order.inputKeys) fail("the order names key", source);
  return source;
}

__global__ void RECFUSE_BOUNDS permuteLengths(const PermuteLengths __grid_constant__ call) {
  const auto inputLength = [&](int64_t i) {
    return loadInteger({elementOf(call.lengths, i), call.permuted.wide}, 0);
  };
  const int64_t outputChunk = int64_t{blockIdx.x} - call.input.chunks.count;
  if (outputChunk < 0) return findStarts(call.input, blockIdx.x, inputLength);
  findStarts(call.output, outputChunk, [&](int64_t i) {
    const int64_t key = i / call.step;
    const int64_t length = inputLength(i + (inputKeyOf(call.order, key) - key) * call.step);
    storeInteger(call.permuted, i, length);
    return length;
  });
}

__global__ void RECFUSE_BOUNDS sumRanges(const SumRanges __grid_constant__ call) {
  findStarts(call.output, blockIdx.x, [&](int64_t i) -> int64_t {
    const int64_t start = loadInteger(call.ranges, 2 * i);
    const int64_t length = lesser(loadInteger(call.ranges, 2 * i + 1), call.maxLength);
    // An empty range is skipped wherever it starts.
    return length > 0 && (start < 0 || length > call.dataSize - start) ? -1 : length;
  });
}

// Reads finished Starts. All threads of the block must make it together.
class StartReader {
 public:
  RECFUSE_DEVICE StartReader(const Starts& starts, uint64_t (&sharedBases)[kMaxChunks])
      : inChunk_(starts.inChunk), bits_(starts.chunks.bits), bases_(sharedBases) {
    const int chunks = starts.chunks.count;
    if (static_cast<int>(threadIdx.x) < chunks && load<int64_t>(starts.chunkSums + threadIdx.x) < 0)
      fail("a length is negative or absurd, in chunk", threadIdx.x);
    if (chunks <= 1) return;
    scanInBlock(
        1, chunks, 0, [&](int64_t i) { return load<uint64_t>(starts.chunkSums + i - 1); },
        [&](int64_t i, uint64_t base) { storeShared(&sharedBases[i], base); });
    __syncthreads();
  }

  RECFUSE_DEVICE int64_t operator()(int64_t i) const {
    const int64_t chunk = i >> bits_;
    return load<int64_t>(inChunk_ + i) + (chunk == 0 ? 0 : loadShared<int64_t>(bases_ + chunk));
  }

 private:
  const int64_t* inChunk_;
  int bits_;
  const uint64_t* bases_;
};

template <class Element>
RECFUSE_DEVICE void moveElement(char* to, int64_t i, const Parts& from, int64_t position) {
  store(to + i * sizeof(Element),
        position < 0 ? Element{0} : load<Element>(elementOf(from, position)));
}

RECFUSE_DEVICE void moveValue(char* to, int64_t i, const Parts& from, int64_t position) {
  if (from.count == 0) return;
  if (position >= from.starts[from.count]) fail("the lengths reach value", position);
  if (from.elementSize == 8) return moveElement<uint64_t>(to, i, from, position);
  if (from.elementSize == 4) return moveElement<uint32_t>(to, i, from, position);
  if (from.elementSize == 2) return moveElement<uint16_t>(to, i, from, position);
  moveElement<uint8_t>(to, i, from, position);
}

RECFUSE_DEVICE void writeBounds(const GatherValues& call, const StartReader& starts, int64_t i) {
  const auto sumOfLengths = [&](int64_t begin, int64_t end) {
    return starts(end * call.itemsPerLength) - starts(begin * call.itemsPerLength);
  };
  if (call.lengths.data != nullptr && i < call.lengthCount)
    storeInteger(call.lengths, i, sumOfLengths(i, i + 1));
  const ScanJob& scan = call.offsets;
  const int64_t perRow = scan.length + (scan.kind == ScanKind::Complete ? 1 : 0);
  if (i >= scan.rows * perRow) return;
  const int64_t row = scan.rows == 1 ? 0 : i / perRow;
  const int64_t count = i - row * perRow + (scan.kind == ScanKind::Inclusive ? 1 : 0);
  const int64_t sum = sumOfLengths(row * scan.length, row * scan.length + count);
  storeInteger(scan.output, i, scan.wideSum ? sum : static_cast<int32_t>(sum));
}

// A thread for each value, so that long segments and short ones cost the same.
__global__ void RECFUSE_BOUNDS gatherValues(const GatherValues __grid_constant__ call) {
  __shared__ uint64_t outputBases[kMaxChunks];
  __shared__ uint64_t inputBases[kMaxChunks];
  const StartReader outputStarts(call.output, outputBases);
  const StartReader inputStarts(call.input, inputBases);
  const auto segmentStart = [&](int64_t segment) { return outputStarts(segment * call.step); };
  const int64_t total = segmentStart(call.segments);
  if (total > call.outputSize) fail("the lengths sum to", total);
  int64_t segmentEnd = 0;
  int64_t shift = 0;
  for (int k = 0; k < GatherValues::kPerThread; ++k) {
    const int64_t i =
        (int64_t{blockIdx.x} * GatherValues::kPerThread + k) * kBlockThreads + threadIdx.x;
    writeBounds(call, outputStarts, i);
    if (i >= segmentEnd && i < total) {
      const int64_t segment = findSegment(call.segments, i, segmentStart);
      segmentEnd = segmentStart(segment + 1);
      shift = call.ranges.data != nullptr
                  ? loadInteger(call.ranges, 2 * segment)
                  : inputStarts(inputKeyOf(call.order, segment) * call.step);
      shift -= segmentStart(segment);
    }
    if (i >= call.outputSize) continue;
    moveValue(call.to[0], i, call.from[0], i < total ? i + shift : -1);
    moveValue(call.to[1], i, call.from[1], i < total ? i + shift : -1);
  }
}

}  // namespace

RECFUSE_KERNEL(permuteLengthsKernel, permuteLengths);
RECFUSE_KERNEL(sumRangesKernel, sumRanges);
RECFUSE_KERNEL(gatherValuesKernel, gatherValues);

}  // namespace recfuse::cuda
