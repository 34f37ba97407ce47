// Products in which some columns are others times factors, as with an item and each click.
//
// Rows with the same factors share weights that have taken them in. Where those are too few to pay
// for that, their columns are written out. The rows of a history decide which, so threads do not.
#include "ops/rows/cpu/kernels/math_lanes.h"
#include "ops/rows/cpu/kernels/product_tiles.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

// Taking the factors in costs about as much as multiplying this many rows.
constexpr int64_t kRowsForWeights = 3;
// A larger one might overflow with a weight, where it does not with its column.
constexpr float kMostFactor = 1e12F;

class FactoredProduct {
 public:
  FactoredProduct(const RowJob& job, const Weights& weights)
      : job_(job), weights_(weights), plain_(weights.depth - weights.factors) {
    sharing_.addendCount = written_.addendCount = weights.addends;
  }

  void run() {
    for (int64_t first = 0, end = 0; first < job_.rows; first = end) {
      const float* factors = factorsOf(first);
      while (end < job_.rows && factorsOf(end) == factors) ++end;
      const bool shares =
          (end - first) * weights_.factors > kRowsForWeights * weights_.depth && areSmall(factors);
      for (int64_t row = first; row < end; ++row) {
        if (!add(row, shares ? sharing_ : written_)) continue;
        if (!shares) writeOut(factors);
        if (sharing_.rows == kBlockRows) multiplySharing(factors);
        if (written_.rows == kWrittenRows) multiplyWritten();
      }
      if (sharing_.rows > 0) multiplySharing(factors);
    }
    if (written_.rows > 0) multiplyWritten();
  }

 private:
  const float* operandOf(int operand, int64_t row) const {
    return rowOf(job_.in[operand], row) + job_.in[operand].offsets[0];
  }
  const float* factorsOf(int64_t row) const { return operandOf(weights_.addends + 1, row); }
  float* scratchRow(int64_t row) const {
    return reinterpret_cast<float*>(weights_.scratch) + row * roundedDepth(weights_.depth);
  }

  bool areSmall(const float* factors) const {
    uint32_t small = kAllLanes;
    forEachVector(weights_.factors, [&](int64_t at, int64_t count) {
      small &= lanesAtMost(magnitude(loadFirst(factors + at, count)), all(kMostFactor));
    });
    return small == kAllLanes;
  }

  // False if a mask hides it.
  RECFUSE_INLINE bool add(int64_t row, RowBlock& block) const {
    if (weights_.isMasked && (*operandOf(weights_.addends + 2, row) != 0) != weights_.neededIf) {
      if (weights_.firstPanel == 0) __builtin_memset(resultRow(job_, row), 0, job_.width * 4);
      return false;
    }
    block.in[block.rows] = operandOf(0, row);
    for (int i = 0; i < block.addendCount; ++i)
      block.addends[i][block.rows] = operandOf(i + 1, row);
    block.out[block.rows++] = resultRow(job_, row);
    return true;
  }

  void writeOut(const float* factors) {
    const float* from = written_.in[written_.rows - 1];
    float* to = scratchRow(written_.rows - 1);
    __builtin_memcpy(to, from, plain_ * 4);
    forEachVector(weights_.factors, [&](int64_t at, int64_t count) {
      storeFirst(to + plain_ + at, loadFirst(from + at, count) * loadFirst(factors + at, count),
                 count);
    });
    written_.in[written_.rows - 1] = to;
  }

  void multiplyWritten() {
    multiplyBlock(written_, job_, weights_);
    written_.rows = 0;
  }

  void multiplySharing(const float* factors) {
    float* own = scratchRow(kWrittenRows);
    const int64_t scaled = weights_.factors;
    for (int64_t number = weights_.firstPanel; number < weights_.endPanel; ++number) {
      const Panel panel(number, job_.width);
      const float* plain = weights_.packed + panel.column * weights_.depth;
      withVectors(panel.stride / kLanes, [&]<int Vectors> {
        const float* further = plain + plain_ * Vectors * kLanes;
        for (int64_t k = 0; k < scaled; ++k) {
          const Floats factor = all(factors[k]);
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v) {
            const int64_t at = (k * Vectors + v) * kLanes;
            store(own + at,
                  addProduct(factor, load<Floats>(further + at), load<Floats>(plain + at)));
          }
        }
      });
      __builtin_memcpy(own + scaled * panel.stride, plain + scaled * panel.stride,
                       (plain_ - scaled) * panel.stride * 4);
      multiplyByPanel(sharing_, {own, panel.stride, 0, plain_, panel.column, 0, &weights_},
                      panel.stride - kLanes + panel.lastLanes);
    }
    sharing_.rows = 0;
  }

  const RowJob job_;
  const Weights& weights_;
  int64_t plain_;
  RowBlock sharing_;
  RowBlock written_;
};

}  // namespace

void multiplyWithFactors(const RowJob& job, const Weights& weights) {
  FactoredProduct(job, weights).run();
}

}  // namespace recfuse::rows::RECFUSE_SIMD
