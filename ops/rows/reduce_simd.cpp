// Sums and maxima within a row, and over the steps of a history.
#include "ops/rows/row_lanes.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

constexpr int64_t kSummedBlock = 16;

template <Operation Kind, class V>
RECFUSE_INLINE V combine(V a, V b) {
  if constexpr (Kind == Operation::Max) return larger(a, b);
  if constexpr (Kind == Operation::Min) return smaller(a, b);
  if constexpr (Kind == Operation::FirstMax) return b > a ? b : a;
  return a + b;
}

// For at least one item.
template <Operation Kind, class Item>
RECFUSE_INLINE Floats combineItems(int64_t first, int64_t end, const Item& item) {
  constexpr bool kSums = Kind == Operation::Add || Kind == Operation::AddInOrder;
  Floats total = kSums ? Floats{} : item(first++);
  for (; Kind == Operation::Add && end - first > kSummedBlock; first += kSummedBlock) {
    Floats block = item(first);
    for (int64_t i = 1; i < kSummedBlock; ++i) block += item(first + i);
    total += block;
  }
  if constexpr (Kind == Operation::Add) {
    Floats block{};
    for (; first < end; ++first) block += item(first);
    return total + block;
  }
  for (; first < end; ++first) total = combine<Kind>(total, item(first));
  return total;
}

template <class Body>
void withReduction(Operation kind, const Body& body) {
  switch (kind) {
    case Operation::Add: return body.template operator()<Operation::Add>();
    case Operation::AddInOrder: return body.template operator()<Operation::AddInOrder>();
    case Operation::Max: return body.template operator()<Operation::Max>();
    case Operation::Min: return body.template operator()<Operation::Min>();
    default: return body.template operator()<Operation::FirstMax>();
  }
}

}  // namespace

void reduceGroups(const RowJob& shared) {
  const RowJob job = shared;
  withReduction(job.operation, [&]<Operation Kind>() {
    for (int64_t row = 0; row < job.rows; ++row) {
      float* to = resultRow(job, row);
      for (int64_t group = 0; group < job.groups; ++group, to += job.width) {
        const int32_t* offsets = job.in[0].offsets + group * job.depth;
        for (int64_t at = 0; at < job.width; at += kLanes) {
          const float* from = rowOf(job.in[0], row) + at;
          const int64_t count = lanesLeft(job.width - at);
          const auto item = [&](int64_t i) { return loadFirst(from + offsets[i], count); };
          storeFirst(to + at, combineItems<Kind>(0, job.depth, item), count);
        }
      }
    }
  });
}

void reduceAdjacent(const RowJob& shared) {
  const RowJob job = shared;
  const int64_t whole = job.depth / kLanes;
  const int64_t rest = job.depth % kLanes;
  Floats lane{};
  for (int i = 0; i < kLanes; ++i) lane[i] = static_cast<float>(i);
  withReduction(job.operation, [&]<Operation Kind>() {
    for (int64_t row = 0; row < job.rows; ++row) {
      float* to = resultRow(job, row);
      for (int64_t group = 0; group < job.groups; ++group) {
        const float* from = rowOf(job.in[0], row) + job.in[0].offsets[group];
        Floats total = Kind == Operation::Add ? Floats{} : all(*from);
        if (rest > 0)
          total = lane < static_cast<float>(rest) ? loadFirst(from + whole * kLanes, rest) : total;
        if (whole > 0) {
          const auto item = [&](int64_t i) { return load<Floats>(from + i * kLanes); };
          total = combine<Kind>(combineItems<Kind>(0, whole, item), total);
        }
        to[group] = acrossLanes(total, [](auto a, auto b) { return combine<Kind>(a, b); });
      }
    }
  });
}

void reduceRows(const RowJob& shared, const int32_t* first, const float* counts) {
  const RowJob job = shared;
  withReduction(job.operation, [&]<Operation Kind>() {
    for (int64_t row = 0; row < job.rows; ++row) {
      for (int64_t at = 0; at < job.width; at += kLanes) {
        const int64_t count = lanesLeft(job.width - at);
        const int64_t offset = job.in[0].offsets[0] + at;
        const auto item = [&](int64_t i) {
          const Floats values = loadFirst(rowOf(job.in[0], i) + offset, count);
          return Kind == Operation::Add ? values * counts[i] : values;
        };
        storeFirst(resultRow(job, row) + at, combineItems<Kind>(first[row], first[row + 1], item),
                   count);
      }
    }
  });
}

}  // namespace recfuse::rows::RECFUSE_SIMD
