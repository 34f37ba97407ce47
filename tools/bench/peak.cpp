// Nothing but independent multiply-adds. dense.py builds it for the kernels' instruction set.
#include <cstdint>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kSums = 12;

using Floats = float __attribute__((vector_size(kLanes * 4)));

}  // namespace

// Returns how many operations it made.
extern "C" int64_t multiplyAndAdd(int64_t rounds, float factor, float* result) {
  Floats sums[kSums];
  for (int i = 0; i < kSums; ++i) sums[i] = Floats{} + static_cast<float>(i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  for (int i = 0; i < kLanes; ++i) *result += sums[0][i];
  return rounds * kSums * kLanes * 2;
}

#ifdef __AVX2__
// The same in int8, by the instructions of the kernel that this processor takes.
extern "C" int64_t multiplyBytes(int64_t rounds, bool hasVnni) {
  Floats sums[kSums] = {};
  const Floats any{};
  for (int64_t round = 0; round < rounds && hasVnni; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) {
      if constexpr (kLanes == 16) {
        asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(any));
      } else {
        asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(any));
      }
    }
  }
  for (int64_t round = 0; round < rounds && !hasVnni; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) {
      Floats pairs;
      asm volatile("vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
                   : "+v"(sum), "=&v"(pairs)
                   : "v"(any));
    }
  }
  return rounds * kSums * kLanes * 8;
}
#endif
