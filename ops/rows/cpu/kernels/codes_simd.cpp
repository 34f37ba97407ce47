// Bounds on the scores of items, from a quarter of their bytes.
#include "ops/rows/cpu/kernels/math_lanes.h"
#include "ops/rows/cpu/kernels/sequence_jobs.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

// A level of an item is stored with this added.
constexpr int32_t kZeroLevel = 128;

}  // namespace

void encodeItem(const float* row, int64_t depth, char* codes, int64_t item) {
  // Between these, no square or product leaves the range of a float.
  constexpr float kSmallest = 1e-12F;
  constexpr float kLargest = 1e12F;
  constexpr float kRounder = 0x1.8p23F;
  const int64_t quads = (depth + 3) / 4;
  char* place = codes + item / kLanes * kLanes * bytesOfCodes(depth) + item % kLanes * 4;
  Floats highest = all(kSmallest);
  for (int64_t at = 0; at < depth; at += kLanes)
    highest = larger(highest, magnitude(loadFirst(row + at, lanesLeft(depth - at))));
  const float most = acrossLanes(highest, [](auto a, auto b) { return larger(a, b); });
  const float scale = most <= kLargest ? most / 127 : __builtin_nanf("");
  Floats squares{};
  Floats errors{};
  for (int64_t at = 0; at < depth; at += kLanes) {
    const Floats own =
        most <= kLargest ? loadFirst(row + at, lanesLeft(depth - at)) / scale : Floats{};
    const Floats levels = own + kRounder - kRounder;
    squares += levels * levels;
    errors += (own - levels) * (own - levels);
    const auto bytes = __builtin_convertvector(__builtin_convertvector(levels, Bits) + kZeroLevel,
                                               Vector<uint8_t, kFloatLanes>);
    for (int64_t quad = 0; quad < kLanes / 4 && at / 4 + quad < quads; ++quad)
      __builtin_memcpy(place + (at / 4 + quad) * kVectorBytes,
                       reinterpret_cast<const char*>(&bytes) + quad * 4, 4);
  }
  place += quads * kVectorBytes;
  store(place, scale);
  store(place + kVectorBytes, scale * __builtin_sqrtf(sumOfLanes(squares)));
  store(place + 2 * int64_t{kVectorBytes}, scale * __builtin_sqrtf(sumOfLanes(errors)));
}

// q x = q' x' + (q - q') x' + q (x - x'), and the last two terms are at most products of norms.
void boundDots(const QueryCode& shared, const char* codes, int64_t count, int64_t depth,
               float* bounds) {
  constexpr int64_t kBytesAhead = 4096;
  const QueryCode query = shared;
  const int64_t quads = (depth + 3) / 4;
  for (int64_t first = 0; first < count; first += kLanes) {
    Bits sums = Bits{} - kZeroLevel * query.levelSum;
#pragma GCC unroll 4
    for (int64_t quad = 0; quad < quads; ++quad, codes += kVectorBytes) {
      prefetchBytes<64>(codes, kBytesAhead);
      sums += multiplyBytes(load<Bits>(codes), Bits{} + load<int32_t>(query.levels + quad * 4));
    }
    prefetchBytes<int64_t{3} * kVectorBytes>(codes, kBytesAhead);
    const auto next = [&] {
      codes += kVectorBytes;
      return load<Floats>(codes - kVectorBytes);
    };
    const Floats near = __builtin_convertvector(sums, Floats) * (next() * query.scale);
    const Floats withQuerysError = addProduct(next(), all(query.error), near);
    store(bounds + first, addProduct(next(), all(query.norm), withQuerysError));
  }
}

}  // namespace recfuse::rows::RECFUSE_SIMD
