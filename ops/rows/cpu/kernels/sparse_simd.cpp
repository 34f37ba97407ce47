// Products that skip the inputs which are zero, as most of a trained ReLU's are.
//
// The other terms keep their order, so the sums keep their bits. Each row has a list of its terms,
// and several lists go by in step, to hide the latency of their sums.
#include "ops/rows/cpu/kernels/product_tiles.h"

// NOLINTBEGIN(portability-simd-intrinsics)
namespace recfuse::rows::RECFUSE_SIMD {
namespace {

constexpr int kListsInStep = kPanelVectors == 4 ? 2 : 4;
constexpr int64_t kMostLists = 48;
constexpr int64_t kListRoom = kLongestChunk + 9;

// The terms of one chunk. After its own, a list has zeros as far as those in step with it go.
struct List {
  float values[kListRoom];
  uint8_t places[kListRoom];
};

#ifdef __AVX2__
// For each set of eight lanes, their numbers in as many bytes.
struct LaneLists {
  constexpr LaneLists() {
    for (int set = 0; set < 256; ++set) {
      for (int lane = 7; lane >= 0; --lane)
        of[set] = (set >> lane & 1) != 0 ? of[set] << 8 | lane : of[set];
    }
  }
  uint64_t of[256] = {};
};
constexpr LaneLists kLaneLists;
#endif

// Returns the length of the list. A NaN is no zero.
RECFUSE_INLINE int64_t listTerms(const float* row, int64_t from, int64_t end, List& list) {
  int64_t count = 0;
#ifdef __AVX2__
  for (; from + 8 <= end; from += 8) {
    const __m256 values = _mm256_loadu_ps(row + from);
    const int set = _mm256_movemask_ps(_mm256_cmp_ps(values, __m256{}, _CMP_NEQ_UQ));
    const uint64_t& lanes = kLaneLists.of[set];
    store(list.values + count,
          _mm256_permutevar8x32_ps(values, _mm256_cvtepu8_epi32(_mm_loadu_si64(&lanes))));
    store(list.places + count, lanes + from * 0x0101010101010101);
    count += __builtin_popcount(set);
  }
#endif
  for (; from < end; ++from) {
    list.values[count] = row[from];
    list.places[count] = static_cast<uint8_t>(from);
    count += row[from] != 0 ? 1 : 0;
  }
  return count;
}

// Fills `count` lists through make(i, list), and returns the length that they then all have.
template <class Make>
RECFUSE_INLINE int64_t listInStep(List* lists, int64_t count, const Make& make) {
  int64_t lengths[kTurns];
  int64_t longest = 0;
  for (int64_t i = 0; i < count; ++i) {
    lengths[i] = make(i, lists[i]);
    longest = lengths[i] > longest ? lengths[i] : longest;
  }
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = lengths[i]; at < longest; at += 8) {
      store(lists[i].values + at, Vector<float, 8>{});
      store(lists[i].places + at, uint64_t{0});
    }
  }
  return longest;
}

template <int Lists, int Vectors>
RECFUSE_INLINE void addLists(Floats (&sums)[Lists][Vectors], const List* lists, int64_t length,
                             const float* weights) {
  for (int64_t at = 0; at < length; ++at) {
#pragma GCC unroll 4
    for (int i = 0; i < Lists; ++i) {
      const Floats value = all(lists[i].values[at]);
      const float* own = weights + lists[i].places[at] * (Vectors * kLanes);
      asm("" : "+r"(own));  // an indexed operand would cost each multiplication another slot
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[i][v] = addProduct(value, load<Floats>(own + v * kLanes), sums[i][v]);
    }
  }
}

template <int Rows, int Vectors>
__attribute__((noinline)) void multiplyLists(const RowBlock& block, int64_t first,
                                             const Chunk& chunk, const List* lists,
                                             int64_t length) {
  Floats sums[Rows][Vectors] = {};
  addLists(sums, lists, length, chunk.weights);
  storeTile(sums, block, first, chunk);
}

template <int Vectors>
__attribute__((noinline)) void multiplyTurns(const RowBlock& block, const Chunk& chunk,
                                             const List* lists, int64_t length) {
  Floats parts[kTurns][Vectors] = {};
  addLists(parts, lists, length, chunk.weights);
  storeTurns(parts, block, chunk);
}

// The lists of some rows for one chunk, which then meet each panel.
class Terms {
 public:
  Terms(const RowBlock& block, int64_t first, int64_t start, int64_t depth, bool alone)
      : block_(block), first_(first), rows_(least(block.rows - first, kMostLists)), alone_(alone) {
    if (alone) {
      const int64_t share = depth / kTurns;
      lengths_[0] = listInStep(lists_, kTurns, [&](int64_t turn, List& list) {
        return listTerms(block.in[0] + start, turn * share,
                         turn + 1 < kTurns ? (turn + 1) * share : depth, list);
      });
      isEmpty_ = lengths_[0] == 0;
      return;
    }
    for (int64_t row = 0; row < rows_; row += kListsInStep) {
      const int64_t length =
          listInStep(lists_ + row, least(rows_ - row, kListsInStep), [&](int64_t i, List& list) {
            return listTerms(block.in[first + row + i] + start, 0, depth, list);
          });
      lengths_[row / kListsInStep] = length;
      isEmpty_ = isEmpty_ && length == 0;
    }
  }

  bool isEmpty() const { return isEmpty_; }

  // Meanwhile it fetches as many weights from `next` on.
  template <int Vectors>
  void multiply(const Chunk& chunk, const float* next) const {
    if (alone_) return multiplyTurns<Vectors>(block_, chunk, lists_, lengths_[0]);
    const int64_t lines =
        (chunk.depth * Vectors * kVectorBytes / 64) * kListsInStep / kMostLists + 1;
    Ahead ahead{reinterpret_cast<uintptr_t>(next), 64};
    int64_t row = 0;
    for (; row + kListsInStep <= rows_; row += kListsInStep) {
      for (int64_t line = 0; line < lines; ++line) fetchAndStep(ahead);
      multiplyLists<kListsInStep, Vectors>(block_, first_ + row, chunk, lists_ + row,
                                           lengths_[row / kListsInStep]);
    }
    for (; row < rows_; ++row)
      multiplyLists<1, Vectors>(block_, first_ + row, chunk, lists_ + row,
                                lengths_[row / kListsInStep]);
  }

 private:
  const RowBlock& block_;
  int64_t first_;
  int64_t rows_;
  bool alone_;
  bool isEmpty_ = true;
  int64_t lengths_[kMostLists / kListsInStep];
  List lists_[kMostLists];
};

}  // namespace

bool isSparse(const RowBlock& block, const Weights& weights) {
  constexpr int64_t kFewestColumns = 64;
  constexpr int64_t kSampledRows = 4;
  // Listing the terms costs the same at any width.
  const int64_t mostPercent = block.rows == 1 ? 40 : weights.width < 256 ? 28 : 36;
  if (weights.width < kFewestColumns || weights.depth < kFewestColumns || block.inStride != 1)
    return false;
  const int64_t depth = weights.depth / kLanes * kLanes;
  const int64_t rows = least(block.rows, kSampledRows);
  Vector<int32_t, kFloatLanes> counts{};
  for (int64_t i = 0; i < rows; ++i) {
    const float* row = block.in[block.rows * i / kSampledRows];
    for (int64_t k = 0; k < depth; k += kLanes) counts -= load<Floats>(row + k) != 0;
  }
  return sumOfLanes(__builtin_convertvector(counts, Floats)) * 100 <=
             static_cast<float>(rows * depth * mostPercent) &&
         weights.packed[Panel::kShape.padded(weights.width) * weights.depth] == 0;
}

void multiplySparse(const RowBlock& block, const Weights& weights, bool ends) {
  const int64_t padded = Panel::kShape.padded(weights.width);
  for (int64_t start = 0, depth = 0; start < weights.depth; start += depth) {
    const int64_t before = start / kDepthBlock * kDepthBlock;
    const int64_t blockDepth = least(weights.depth - before, kDepthBlock);
    depth = chunkOf(before + blockDepth - start);
    const Weights* ending = ends && start + depth == weights.depth ? &weights : nullptr;
    for (int64_t first = 0; first < block.rows; first += kMostLists) {
      const Terms terms(block, first, start, depth, weights.alone);
      const bool adds = start > 0 || !ends;
      if (terms.isEmpty() && adds && ending == nullptr) continue;
      for (int64_t number = weights.firstPanel; number < weights.endPanel; ++number) {
        const Panel panel(number, weights.width);
        const float* own = weights.packed + before * padded + panel.column * blockDepth +
                           (start - before) * panel.stride;
        const Chunk chunk{own,          panel.stride,    adds ? 1 : 0, depth,
                          panel.column, panel.lastLanes, ending};
        withVectors(panel.stride / kLanes, [&]<int Vectors> {
          terms.multiply<Vectors>(chunk, own + panel.stride * blockDepth);
        });
      }
    }
  }
}

}  // namespace recfuse::rows::RECFUSE_SIMD
// NOLINTEND(portability-simd-intrinsics)
