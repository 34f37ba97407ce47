// Products that skip the inputs which are zero, as most of a trained ReLU's are.
//
// The other terms keep their order, so the sums keep their bits. Each row has a list of its terms,
// and several lists go by in step, to hide the latency of their sums.
#include "ops/rows/cpu/kernels/product_tiles.h"

// NOLINTBEGIN(portability-simd-intrinsics)
namespace recfuse::rows::RECFUSE_SIMD {
namespace {

constexpr int kListsInStep = 2;
constexpr int64_t kMostLists = 48;
constexpr int64_t kListRoom = kLongestChunk + 9;

// The terms of one chunk. After its own, a list has zeros as far as those in step with it go.
struct List {
  float values[kListRoom];
  uint8_t places[kListRoom];
  int64_t length;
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

// A NaN is no zero.
RECFUSE_INLINE void listTerms(const float* row, int64_t from, int64_t end, List& list) {
  int64_t count = 0;
#ifdef __AVX2__
  for (; from + 8 <= end; from += 8) {
    const __m256 values = _mm256_loadu_ps(row + from);
    const int set = _mm256_movemask_ps(_mm256_cmp_ps(values, __m256{}, _CMP_NEQ_UQ));
    const uint64_t& lanes = kLaneLists.of[set];
    store(list.values + count,
          _mm256_permutevar8x32_ps(values, _mm256_cvtepu8_epi32(_mm_loadu_si64(&lanes))));
    store(list.places + count, lanes + static_cast<uint64_t>(from) * 0x0101010101010101U);
    count += __builtin_popcount(set);
  }
#endif
  for (; from < end; ++from) {
    list.values[count] = row[from];
    list.places[count] = static_cast<uint8_t>(from);
    count += row[from] != 0 ? 1 : 0;
  }
  list.length = count;
}

// Lists that go by in step, and so must have one length.
struct Group {
  List* lists[kTurns];
  int64_t length;
};

RECFUSE_INLINE void padLists(Group& group, int64_t count) {
  group.length = 0;
  for (int64_t i = 0; i < count; ++i)
    group.length = group.lists[i]->length > group.length ? group.lists[i]->length : group.length;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = group.lists[i]->length; at < group.length; at += 8) {
      store(group.lists[i]->values + at, Vector<float, 8>{});
      store(group.lists[i]->places + at, uint64_t{0});
    }
  }
}

// The weights of a panel lie `apart` floats after those of the one before it.
template <int Panels, int Lists, int Vectors>
RECFUSE_INLINE void addLists(Floats (&sums)[Panels][Lists][Vectors], List* const* lists,
                             int64_t length, const float* weights, int64_t apart) {
  for (int64_t at = 0; at < length; ++at) {
#pragma GCC unroll 4
    for (int i = 0; i < Lists; ++i) {
      const Floats value = all(lists[i]->values[at]);
#pragma GCC unroll 2
      for (int p = 0; p < Panels; ++p) {
        const float* own = weights + p * apart + lists[i]->places[at] * (Vectors * kLanes);
        asm("" : "+r"(own));  // an indexed operand would cost each multiplication another slot
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          sums[p][i][v] = addProduct(value, load<Floats>(own + v * kLanes), sums[p][i][v]);
      }
    }
  }
}

template <int Panels, int Rows, int Vectors>
__attribute__((noinline)) void multiplyLists(const RowBlock& block, int64_t first,
                                             const Chunk* chunks, List* const* lists,
                                             int64_t length) {
  Floats sums[Panels][Rows][Vectors] = {};
  addLists(sums, lists, length, chunks[0].weights, chunks[Panels - 1].weights - chunks[0].weights);
#pragma GCC unroll 2
  for (int p = 0; p < Panels; ++p) storeTile(sums[p], block, first, chunks[p]);
}

template <int Vectors>
__attribute__((noinline)) void multiplyTurns(const RowBlock& block, const Chunk& chunk,
                                             const Group& group) {
  Floats parts[1][kTurns][Vectors] = {};
  addLists(parts, group.lists, group.length, chunk.weights, 0);
  storeTurns(parts[0], block, chunk);
}

// The lists of some rows for one chunk, which then meet each panel.
class Terms {
 public:
  Terms(const RowBlock& block, int64_t first, int64_t start, int64_t depth, bool alone)
      : alone_(alone) {
    sorted_.rows = least(block.rows - first, kMostLists);
    sorted_.addendCount = block.addendCount;
    if (alone) {
      const int64_t share = depth / kTurns;
      for (int64_t turn = 0; turn < kTurns; ++turn) {
        listTerms(block.in[0] + start, turn * share, turn + 1 < kTurns ? (turn + 1) * share : depth,
                  lists_[turn]);
        groups_[0].lists[turn] = lists_ + turn;
      }
      padLists(groups_[0], kTurns);
      takeRow(block, 0, 0);
      isEmpty_ = groups_[0].length == 0;
      return;
    }
    // Rows differ much in how many zeros they have, so those with about as many go together.
    constexpr int64_t kBucket = 4;
    uint8_t before[kLongestChunk / kBucket + 2] = {};
    for (int64_t row = 0; row < sorted_.rows; ++row) {
      listTerms(block.in[first + row] + start, 0, depth, lists_[row]);
      ++before[lists_[row].length / kBucket + 1];
      isEmpty_ = isEmpty_ && lists_[row].length == 0;
    }
    for (size_t i = 1; i < sizeof(before); ++i) before[i] += before[i - 1];
    for (int64_t row = 0; row < sorted_.rows; ++row) {
      const int64_t place = before[lists_[row].length / kBucket]++;
      groups_[place / kListsInStep].lists[place % kListsInStep] = lists_ + row;
      takeRow(block, first + row, place);
    }
    for (int64_t row = 0; row < sorted_.rows; row += kListsInStep)
      padLists(groups_[row / kListsInStep], least(sorted_.rows - row, kListsInStep));
  }

  bool isEmpty() const { return isEmpty_; }

  // Meanwhile it fetches the chunks that lie `ahead` floats further on.
  template <int Panels, int Vectors>
  void multiply(const Chunk* chunks, int64_t ahead) const {
    for (int p = 0; alone_ && p < Panels; ++p)
      multiplyTurns<Vectors>(sorted_, chunks[p], groups_[0]);
    if (alone_) return;
    const int64_t lines =
        (chunks[0].depth * Vectors * kVectorBytes / 64) * kListsInStep / kMostLists + 1;
    Ahead next[Panels];
    for (int p = 0; p < Panels; ++p)
      next[p] = {reinterpret_cast<uintptr_t>(chunks[p].weights) + ahead * 4, 64};
    const Group* group = groups_;
    int64_t row = 0;
    for (; row + kListsInStep <= sorted_.rows; row += kListsInStep, ++group) {
      for (int64_t line = 0; line < lines * Panels; ++line) fetchAndStep(next[line % Panels]);
      multiplyLists<Panels, kListsInStep, Vectors>(sorted_, row, chunks, group->lists,
                                                   group->length);
    }
    for (int64_t i = 0; row + i < sorted_.rows; ++i)
      multiplyLists<Panels, 1, Vectors>(sorted_, row + i, chunks, group->lists + i, group->length);
  }

 private:
  void takeRow(const RowBlock& block, int64_t row, int64_t place) {
    sorted_.out[place] = block.out[row];
    for (int i = 0; i < block.addendCount; ++i) sorted_.addends[i][place] = block.addends[i][row];
  }

  bool alone_;
  bool isEmpty_ = true;
  RowBlock sorted_;
  Group groups_[kMostLists / kListsInStep];
  List lists_[kMostLists];
};

}  // namespace

bool isSparse(const RowBlock& block, const Weights& weights) {
  constexpr int64_t kFewestColumns = 64;
  constexpr int64_t kSampledRows = 8;
  // Listing the terms costs the same at any width. A few rows wait for weights that they would
  // otherwise stream, but one row reads only those that it needs.
  const int64_t mostPercent = block.rows > 1 && block.rows < 12 ? 25
                              : weights.width < 256             ? 34
                                                                : 44;
  if (weights.width < kFewestColumns || weights.depth < kFewestColumns || block.inStride != 1)
    return false;
  const int64_t depth = weights.depth / kLanes * kLanes;
  const int64_t rows = least((block.rows + 3) / 4, kSampledRows);
  Vector<int32_t, kFloatLanes> counts{};
  for (int64_t i = 0; i < rows; ++i) {
    const float* row = block.in[block.rows * i / rows];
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
      const auto chunkIn = [&](int64_t number) {
        const Panel panel(number, weights.width);
        const float* own = weights.packed + before * padded + panel.column * blockDepth +
                           (start - before) * panel.stride;
        return Chunk{own, panel.stride, adds ? 1 : 0, depth, panel.column, panel.lastLanes, ending};
      };
      for (int64_t number = weights.firstPanel; number < weights.endPanel; ++number) {
        Chunk chunks[2] = {chunkIn(number)};
        const int64_t apart = chunks[0].stride * blockDepth;
        // Narrow panels go in twos, which share the loads of the terms.
        if constexpr (kPanelVectors == 2) {
          if (number + 1 < weights.endPanel) chunks[1] = chunkIn(number + 1);
          if (chunks[0].stride + chunks[1].stride == 4 * kLanes) {
            terms.multiply<2, 2>(chunks, 2 * apart);
            ++number;
            continue;
          }
        }
        withVectors(chunks[0].stride / kLanes,
                    [&]<int Vectors> { terms.multiply<1, Vectors>(chunks, apart); });
      }
    }
  }
}

}  // namespace recfuse::rows::RECFUSE_SIMD
// NOLINTEND(portability-simd-intrinsics)
