#include "ops/rows/cpu/sequences/recurrence.h"

namespace recfuse::rows {

void recur(const step::Recur& own, const float* packed, const float* bias, std::span<Recurring> all,
           bool alone) {
  static constexpr int32_t kFirst = 0;
  const int64_t stateWidth = own.depth * (own.isLstm ? 2 : 1);
  const int64_t gateWidth = own.depth * (own.isLstm ? 4 : 3);
  std::ranges::sort(all, std::greater(), &Recurring::positions);
  Scratch scratch;
  auto* states = scratch.take<float>(std::ssize(all) * stateWidth);
  auto* products = scratch.take<float>(std::ssize(all) * gateWidth);
  for (int64_t i = 0; i < std::ssize(all); ++i)
    std::copy_n(all[i].start, stateWidth, states + i * stateWidth);

  RowJob job{
      reinterpret_cast<char*>(products), gateWidth * 4, std::ssize(all), 1, gateWidth, Number::F32};
  job.in[0] = {reinterpret_cast<const char*>(states), stateWidth * 4, nullptr, &kFirst};
  job.in[1] = {reinterpret_cast<const char*>(bias), 0, nullptr, &kFirst};
  const Weights weights{.packed = packed,
                        .depth = own.depth,
                        .inStride = 1,
                        .endPanel = panelShape().countFor(gateWidth),
                        .width = gateWidth,
                        .addends = 1,
                        .alone = alone};
  for (int64_t done = 0;; ++done) {
    while (job.rows > 0 && all[job.rows - 1].positions <= done) --job.rows;
    if (job.rows == 0) return;
    multiplyPacked(job, weights);
    for (int64_t i = 0; i < job.rows; ++i) {
      const CellJob cell{reinterpret_cast<const float*>(all[i].gates + done * all[i].gateStride),
                         products + i * gateWidth, states + i * stateWidth,
                         reinterpret_cast<float*>(all[i].out + done * all[i].outStride), own.depth};
      own.isLstm ? advanceLstm(cell) : advanceGru(cell);
    }
  }
}

}  // namespace recfuse::rows
