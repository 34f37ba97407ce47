// The scan loops.
#include <utility>

#include "ops/cpu/lanes.h"
#include "ops/offsets/scan_job.h"

namespace recfuse::RECFUSE_SIMD {
namespace {

// Lane i of the result is lane Pick(i) of `value`, or zero if that is negative.
template <auto Pick, class V, int... Lane>
RECFUSE_INLINE V pickLanes(V value, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int kZero = sizeof...(Lane);
#ifdef __clang__
  return __builtin_shufflevector(value, V{}, (Pick(Lane) < 0 ? kZero : Pick(Lane))...);
#else
  return __builtin_shuffle(value, V{}, V{(Pick(Lane) < 0 ? kZero : Pick(Lane))...});
#endif
}

template <class To, class From>
RECFUSE_INLINE To widen(From items) {
#ifdef __AVX2__
  // GCC would do this in two halves.
  if constexpr (sizeof(From) == 16 && sizeof(To) == 32)
    return __builtin_bit_cast(To, _mm256_cvtepi32_epi64(__builtin_bit_cast(__m128i, items)));
#endif
  return __builtin_convertvector(items, To);
}

// Each step adds the last lane of every even block to the block after it.
template <int N, int Block = 1, class V>
RECFUSE_INLINE V scanLanes(V value) {
  if constexpr (Block >= N) {
    return value;
#ifdef __AVX2__
  } else if constexpr (sizeof(V) == 32 && N == 4) {
    // The same two steps, with shuffles that are cheaper than those that GCC picks.
    const auto lanes = __builtin_bit_cast(__m256i, value);
    const __m256i pairs = _mm256_add_epi64(lanes, _mm256_slli_si256(lanes, 8));
    const __m256i tops = _mm256_unpackhi_epi64(pairs, pairs);
    return __builtin_bit_cast(V,
                              _mm256_add_epi64(pairs, _mm256_permute2x128_si256(tops, tops, 0x08)));
#endif
  } else {
    constexpr auto kPick = [](int lane) { return lane & Block ? lane / Block * Block - 1 : -1; };
    return scanLanes<N, Block * 2>(value +
                                   pickLanes<kPick>(value, std::make_integer_sequence<int, N>{}));
  }
}

// Sum is unsigned so that it may wrap; Signed is the same type with a sign.
template <class In, class Sum, class Signed, class Out>
void scanInclusive(const char* from, char* to, int64_t count) {
  constexpr int N = kVectorBytes / sizeof(Sum);
  using Sums = Vector<Sum, N>;
  Sums carry{};
  int64_t i = 0;
  for (; i + N <= count; i += N) {
    const auto items = load<Vector<In, N>>(from + i * sizeof(In));
    const Sums sums = scanLanes<N>(widen<Sums>(items));
    const auto totals = __builtin_bit_cast(Vector<Signed, N>, sums + carry);
    store(to + i * sizeof(Out), __builtin_convertvector(totals, Vector<Out, N>));
    carry += pickLanes<[](int) { return N - 1; }>(sums, std::make_integer_sequence<int, N>{});
  }
  for (Sum total = carry[0]; i < count; ++i) {
    total += static_cast<Sum>(load<In>(from + i * sizeof(In)));
    store(to + i * sizeof(Out), static_cast<Out>(static_cast<Signed>(total)));
  }
}

template <class In, class Out>
void scanRowAs(const ScanJob& job, int64_t row) {
  const int64_t outputLength = job.length + (job.kind == ScanKind::Complete ? 1 : 0);
  if (outputLength == 0) return;
  const char* from = job.input.data + row * job.length * sizeof(In);
  char* to = job.output.data + row * outputLength * sizeof(Out);
  int64_t count = outputLength;
  if (job.kind != ScanKind::Inclusive) {
    store(to, Out{0});
    to += sizeof(Out);
    --count;
  }
  if (job.wideSum && sizeof(Out) == 8)
    return scanInclusive<In, uint64_t, int64_t, Out>(from, to, count);
  scanInclusive<In, uint32_t, int32_t, Out>(from, to, count);
}

template <class Unsigned>
int64_t sumLengthsAs(const char* lengths, int64_t count) {
  uint64_t total = 0;
  Unsigned bits = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto length = load<Unsigned>(lengths + i * sizeof(Unsigned));
    total += length;
    bits |= length;
  }
  return bits >> 31 == 0 ? static_cast<int64_t>(total) : -1;
}

}  // namespace

void scanRow(const ScanJob& job, int64_t row) {
  if (job.input.wide) {
    job.output.wide ? scanRowAs<int64_t, int64_t>(job, row) : scanRowAs<int64_t, int32_t>(job, row);
  } else {
    job.output.wide ? scanRowAs<int32_t, int64_t>(job, row) : scanRowAs<int32_t, int32_t>(job, row);
  }
}

int64_t sumLengths(Integers lengths, int64_t count) {
  return lengths.wide ? sumLengthsAs<uint64_t>(lengths.data, count)
                      : sumLengthsAs<uint32_t>(lengths.data, count);
}

}  // namespace recfuse::RECFUSE_SIMD
