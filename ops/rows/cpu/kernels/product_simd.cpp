// Matrix products. A tile of the result stays in registers while a chunk of the depth goes by.
//
// Each sum has one order, whichever tile its row falls in, so the threads do not change its bits.
#include "ops/rows/cpu/kernels/product_tiles.h"
#include "ops/rows/cpu/kernels/sequence_jobs.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

// With small matrices, finding the rows one by one takes as long as the product.
RECFUSE_INLINE void pointInto(const float** to, const float* row, const int32_t* offsets,
                              int64_t count) {
  constexpr int kAddresses = kVectorBytes / 8;
  using Addresses = Vector<int64_t, kAddresses>;
  int64_t i = 0;
  for (; i + kAddresses <= count; i += kAddresses) {
    const auto own =
        __builtin_convertvector(load<Vector<int32_t, kAddresses>>(offsets + i), Addresses);
    store(static_cast<void*>(to + i), own * 4 + reinterpret_cast<int64_t>(row));
  }
  for (; i < count; ++i) to[i] = row + offsets[i];
}

RECFUSE_INLINE void pointAlong(float** to, float* first, int64_t stride, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) to[i] = first + i * stride;
}

template <int Rows, int Vectors>
__attribute__((noinline)) void multiplyTile(const RowBlock& block, int64_t first,
                                            const Chunk& chunk, Ahead ahead) {
  Floats sums[Rows][Vectors] = {};
  const float* in[Rows];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) in[r] = block.in[first + r] + chunk.start * block.inStride;
  const float* weights = chunk.weights;
  const int64_t stride = chunk.stride;
  const int64_t inStride = block.inStride;
  const int64_t end = chunk.depth * inStride;
  int64_t k = 0;
  do {  // NOLINT(cppcoreguidelines-avoid-do-while): GCC spills the sums if the loop may not run
    Floats columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = load<Floats>(weights + v * kLanes);
    fetchAndStep(ahead);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Floats value = all(in[r][k]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = addProduct(value, columns[v], sums[r][v]);
    }
    weights += stride;
    k += inStride;
  } while (k < end);
  storeTile<Rows, Vectors>(sums, block, first, chunk);
}

// Each turn has its own part of the chunk, since memory delivers four streams faster than one.
template <int Vectors>
__attribute__((noinline)) void multiplyAlone(const RowBlock& block, const Chunk& chunk) {
  Floats parts[kTurns][Vectors] = {};
  const float* in = block.in[0] + chunk.start;
  const auto add = [&](int turn, int64_t k) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      parts[turn][v] = addProduct(
          all(in[k]), load<Floats>(chunk.weights + k * chunk.stride + v * kLanes), parts[turn][v]);
    }
  };
  const int64_t share = chunk.depth / kTurns;
  for (int64_t k = 0; k < share; ++k) {
#pragma GCC unroll 4
    for (int turn = 0; turn < kTurns; ++turn) add(turn, turn * share + k);
  }
  for (int64_t k = share * kTurns; k < chunk.depth; ++k) add(kTurns - 1, k);
  storeTurns(parts, block, chunk);
}

template <int Vectors>
void multiplyChunk(const RowBlock& block, const Chunk& chunk, bool alone) {
  if (alone) return multiplyAlone<Vectors>(block, chunk);
  constexpr int kRows = Vectors == kPanelVectors ? 6 : 8;
  // Between them, the tiles fetch the next chunk, which lies right behind this one.
  const int64_t tiles = (block.rows + kRows - 1) / kRows;
  const int64_t step = (chunk.stride * 4 + tiles - 1) / tiles;
  Ahead next{reinterpret_cast<uintptr_t>(chunk.weights + chunk.depth * chunk.stride),
             static_cast<uintptr_t>(least(step, 64))};
  int64_t row = 0;
  const auto ahead = [&] {
    if (block.ahead != 0)
      return Ahead{
          reinterpret_cast<uintptr_t>(block.in[row]) + (block.ahead + chunk.start * kRows) * 4,
          uintptr_t{kRows} * 4};
    const Ahead own = next;
    next.address += chunk.depth * next.step;
    return own;
  };
  for (; block.rows - row >= int64_t{2} * kRows; row += kRows)
    multiplyTile<kRows, Vectors>(block, row, chunk, ahead());
  // The last two share the rest, since a tile of fewer than four rows takes as long as one of four.
  for (int64_t rows = 0; row < block.rows; row += rows) {
    const int64_t rest = block.rows - row;
    rows = rest > kRows ? (rest + 1) / 2 : rest;
    withCount<kRows>(rows,
                     [&]<int Rows> { multiplyTile<Rows, Vectors>(block, row, chunk, ahead()); });
  }
}

// As a call, it would wait for its copies of the chunk.
RECFUSE_INLINE void multiplyPanel(const RowBlock& block, Chunk panel, int64_t width, bool alone) {
  const int64_t vectors = (width + kLanes - 1) / kLanes;
  panel.lastLanes = width - (vectors - 1) * kLanes;
  while (panel.depth > 0) {
    Chunk chunk = panel;
    chunk.depth = chunkOf(panel.depth);
    if (chunk.depth < panel.depth) chunk.ending = nullptr;
    withVectors(vectors, [&]<int Vectors> { multiplyChunk<Vectors>(block, chunk, alone); });
    panel.weights += chunk.depth * panel.stride;
    panel.start += chunk.depth;
    panel.depth -= chunk.depth;
  }
}

// The lanes run along the depth here, so that one output wastes none.
template <int Rows>
void multiplyNarrow(const RowBlock& block, int64_t first, const RowJob& job,
                    const Weights& weights) {
  for (int64_t column = 0; column < job.width; ++column) {
    const float* factors = weights.packed + column * weights.depth;
    Floats sums[Rows] = {};
    const auto add = [&](const auto& read) __attribute__((always_inline)) {
      const Floats own = read(factors);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) sums[r] = addProduct(read(block.in[first + r]), own, sums[r]);
    };
    int64_t k = 0;
    for (; k + kLanes <= weights.depth; k += kLanes)
      add([&](const float* row) { return load<Floats>(row + k); });
    if (k < weights.depth)
      add([&](const float* row) { return loadFirst(row + k, weights.depth - k); });
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      float sum = sumOfLanes(sums[r]);
      if (weights.infinityIsNan) sum += sum * 0;
      for (int i = 0; i < block.addendCount; ++i) sum += block.addends[i][first + r][column];
      if (const float* own = weights.statistics)
        sum = (sum - own[column]) * own[job.width + column] + own[2 * job.width + column];
      block.out[first + r][column] = weights.relu && sum < 0 ? 0 : sum;
    }
  }
}

}  // namespace

void multiplyByPanel(const RowBlock& block, const Chunk& panel, int64_t width) {
  multiplyPanel(block, panel, width, false);
}

void multiplyBlock(const RowBlock& block, const RowJob& job, const Weights& weights) {
  if (job.width < kNarrowProduct) {
    int64_t row = 0;
    for (; row + 4 <= block.rows; row += 4) multiplyNarrow<4>(block, row, job, weights);
    for (; row < block.rows; ++row) multiplyNarrow<1>(block, row, job, weights);
    return;
  }
  if (weights.rounded != nullptr) return multiplyRounded(block, weights);
  if (isSparse(block, weights)) return multiplySparse(block, weights, true);
  const PanelShape shape = panelShape();
  const int64_t padded = shape.padded(job.width);
  for (int64_t k = 0; k < weights.depth; k += kDepthBlock) {
    const bool isLast = k + kDepthBlock >= weights.depth;
    const int64_t depth = isLast ? weights.depth - k : kDepthBlock;
    int64_t start = shape.startOf(weights.firstPanel, job.width);
    for (int64_t panel = weights.firstPanel; panel < weights.endPanel; ++panel) {
      const int64_t end = shape.startOf(panel + 1, job.width);
      multiplyPanel(block,
                    {weights.packed + k * padded + start * depth, end - start, k, depth, start, 0,
                     isLast ? &weights : nullptr},
                    least(end, job.width) - start, weights.alone);
      start = end;
    }
  }
}

namespace {

// By their bits. Unequal rows mostly differ in their first vector.
RECFUSE_INLINE bool areEqual(const float* a, const float* b, int64_t count) {
  using Words = Vector<uint64_t, 2>;
  if (a == b) return true;
  const Words first = (load<Words>(a) ^ load<Words>(b)) | (load<Words>(a + 4) ^ load<Words>(b + 4));
  return (first[0] | first[1]) == 0 && __builtin_memcmp(a, b, count * 4) == 0;
}

// A row that equals the one before it gets a copy of its result. Such are padding that no history
// covers, rows that a mask made zeros, and a user's features that come again for each item.
void multiplyDistinct(RowBlock& block, const RowJob& job, const Weights& weights) {
  constexpr int64_t kFewestWeights = 4096;
  if (weights.depth * job.width < kFewestWeights || least(weights.depth, job.width) < 8 ||
      block.inStride != 1)
    return multiplyBlock(block, job, weights);
  struct Copy {
    const float* from;
    float* to;
  } copies[kBlockRows];
  int64_t copied = 0;
  for (int64_t row = 1; row < block.rows; ++row) {
    const int64_t kept = row - copied;
    bool repeats = areEqual(block.in[row], block.in[kept - 1], weights.depth);
    for (int i = 0; repeats && i < block.addendCount; ++i)
      repeats = areEqual(block.addends[i][row], block.addends[i][kept - 1], job.width);
    if (repeats) {
      copies[copied++] = {block.out[kept - 1], block.out[row]};
    } else if (copied > 0) {
      block.in[kept] = block.in[row];
      block.out[kept] = block.out[row];
      for (int i = 0; i < block.addendCount; ++i) block.addends[i][kept] = block.addends[i][row];
    }
  }
  block.rows -= copied;
  multiplyBlock(block, job, weights);
  if (copied == 0) return;
  const int64_t start = Panel::kShape.startOf(weights.firstPanel, job.width);
  const int64_t end = least(Panel::kShape.startOf(weights.endPanel, job.width), job.width);
  for (int64_t i = 0; i < copied; ++i)
    __builtin_memcpy(copies[i].to + start, copies[i].from + start, (end - start) * 4);
}

}  // namespace

PanelShape panelShape() { return Panel::kShape; }

void multiplyPacked(const RowJob& shared, const Weights& weights) {
  const RowJob job = shared;  // a copy that the stores cannot alias
  const int addends = weights.addends;
  RowBlock block;
  block.addendCount = addends;
  block.inStride = weights.inStride;
  int64_t filled = 0;
  const auto multiplyFilled = [&] {
    block.rows = filled;
    multiplyDistinct(block, shared, weights);
    filled = 0;
  };
  const auto add = [&](int64_t row, int64_t group, int64_t count) __attribute__((always_inline)) {
    const auto point = [&](const float** to, const Stream& in) __attribute__((always_inline)) {
      pointInto(to + filled, rowOf(in, row), in.offsets + group, count);
    };
    point(block.in, job.in[0]);
    if (addends > 0) point(block.addends[0], job.in[1]);
    if (addends > 1) point(block.addends[1], job.in[2]);
    pointAlong(block.out + filled, resultRow(job, row) + group * job.width, job.width, count);
    filled += count;
    if (filled == kBlockRows) multiplyFilled();
  };
  for (int64_t row = 0; row < job.rows; ++row) {
    const Stream& needed = job.in[addends + 1];
    if (weights.isMasked && (rowOf(needed, row)[needed.offsets[0]] != 0) != weights.neededIf) {
      if (weights.firstPanel == 0)
        __builtin_memset(resultRow(job, row), 0, job.groups * job.width * 4);
    } else if (job.groups == 1) {
      add(row, 0, 1);
    } else {
      for (int64_t group = 0, count = 0; group < job.groups; group += count) {
        count = least(job.groups - group, kBlockRows - filled);
        add(row, group, count);
      }
    }
  }
  if (filled > 0) multiplyFilled();
}

void multiplyMatrices(const MatrixJob& job) {
  constexpr int64_t kPanelWidth = kPanelVectors * kLanes;
  constexpr int64_t kRowsAhead = 48;
  RowBlock block;
  block.ahead = job.streams ? kRowsAhead * job.left.stride : 0;
  for (int64_t first = 0; first < job.rows; first += kBlockRows) {
    block.rows = least(job.rows - first, kBlockRows);
    for (int64_t row = 0; row < block.rows; ++row)
      block.in[row] = job.left.data + (first + row) * job.left.stride;
    pointAlong(block.out, job.out + first * job.outStride, job.outStride, block.rows);
    for (int64_t column = 0; column < job.width; column += kPanelWidth) {
      multiplyPanel(block, {job.right.data + column, job.right.stride, 0, job.depth, column},
                    least(job.width - column, kPanelWidth), false);
    }
  }
}

void multiplyWithinRows(const RowJob& job, int64_t matrices, int64_t depth, int64_t stride,
                        int64_t inStride) {
  constexpr int64_t kPanelWidth = kPanelVectors * kLanes;
  const int64_t height = job.groups / matrices;
  RowBlock block;
  block.inStride = inStride;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t matrix = 0, group = 0; matrix < matrices; ++matrix) {
      const float* right = rowOf(job.in[1], row) + job.in[1].offsets[matrix];
      for (int64_t left = height; left > 0; left -= block.rows) {
        block.rows = least(left, kBlockRows);
        pointInto(block.in, rowOf(job.in[0], row), job.in[0].offsets + group, block.rows);
        pointAlong(block.out, resultRow(job, row) + group * job.width, job.width, block.rows);
        group += block.rows;
        for (int64_t column = 0; column < job.width; column += kPanelWidth) {
          multiplyPanel(block, {right + column, stride, 0, depth, column},
                        least(job.width - column, kPanelWidth), false);
        }
      }
    }
  }
}

}  // namespace recfuse::rows::RECFUSE_SIMD
