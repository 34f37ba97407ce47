// Sums and maxima within a row, and over the runs of a history.
#include "ops/rows/cpu/kernels/math_lanes.h"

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

template <class Item>
RECFUSE_INLINE auto sumInBlocks(int64_t first, int64_t end, const Item& item) {
  decltype(item(0)) total{};
  for (; end - first > kSummedBlock; first += kSummedBlock) {
    auto block = item(first);
    for (int64_t i = 1; i < kSummedBlock; ++i) block = block + item(first + i);
    total = total + block;
  }
  decltype(total) block{};
  for (; first < end; ++first) block = block + item(first);
  return total + block;
}

// So the rounding grows only with the logarithm of their number.
template <class Item>
__attribute__((noinline)) auto sumInHalves(int64_t first, int64_t end, const Item& item)
    -> decltype(item(0)) {
  if (end - first <= kSummedBlock * kSummedBlock) return sumInBlocks(first, end, item);
  const int64_t middle = (first + end) / 2;
  return sumInHalves(first, middle, item) + sumInHalves(middle, end, item);
}

template <class Item>
RECFUSE_INLINE auto sumItems(int64_t first, int64_t end, const Item& item) {
  return end - first > kSummedBlock * kSummedBlock ? sumInHalves(first, end, Item(item))
                                                   : sumInBlocks(first, end, item);
}

// Unless it sums, for at least one item.
template <Operation Kind, class Item>
RECFUSE_INLINE Floats combineItems(int64_t first, int64_t end, const Item& item) {
  if constexpr (Kind == Operation::Add) return sumItems(first, end, item);
  Floats total = Kind == Operation::AddInOrder ? Floats{} : item(first++);
  for (; first < end; ++first) total = combine<Kind>(total, item(first));
  return total;
}

// Unless it sums, for at least one.
template <Operation Kind>
RECFUSE_INLINE float combineAdjacent(const float* from, int64_t count) {
  const int64_t whole = count / kLanes;
  const int64_t rest = count % kLanes;
  Floats total = Kind == Operation::Add ? Floats{} : all(*from);
  if (rest > 0)
    total =
        laneNumbers() < static_cast<float>(rest) ? loadFirst(from + whole * kLanes, rest) : total;
  if (whole > 0) {
    const auto item = [=](int64_t i) { return load<Floats>(from + i * kLanes); };
    total = combine<Kind>(combineItems<Kind>(0, whole, item), total);
  }
  return acrossLanes(total, [](auto a, auto b) { return combine<Kind>(a, b); });
}

// The sum of a row's runs. `between` sums those from one to before another.
template <class Term, class Between>
RECFUSE_INLINE auto sumOfRuns(const RunCounts& runs, int64_t row, const Term& term,
                              const Between& between) {
  const int64_t first = runs.first[row];
  const int64_t last = runs.end[row] - 1;
  const auto start = term(first) * static_cast<float>(runs.counts[2 * row]);
  return first == last ? start
                       : between(first + 1, last) + start +
                             term(last) * static_cast<float>(runs.counts[2 * row + 1]);
}

// The lanes run along the history here.
template <Operation Kind>
void reduceOneColumn(const RowJob job, const RunCounts runs) {
  const float* column = rowOf(job.in[0], 0) + job.in[0].offsets[0];
  const auto between = [=](int64_t first, int64_t end) {
    return combineAdjacent<Kind>(column + first, end - first);
  };
  for (int64_t row = 0; row < job.rows; ++row) {
    *resultRow(job, row) = runs.first[row] == runs.end[row] ? 0
                           : Kind == Operation::Add
                               ? sumOfRuns(
                                     runs, row, [=](int64_t i) { return column[i]; }, between)
                               : between(runs.first[row], runs.end[row]);
  }
}

// For a row that has runs.
template <Operation Kind, class Term>
RECFUSE_INLINE Floats combineRuns(const RunCounts& runs, int64_t row, const Term& term) {
  const int64_t first = runs.first[row];
  const int64_t end = runs.end[row];
  const auto between = [&](int64_t from, int64_t to) __attribute__((always_inline)) {
    return combineItems<Kind>(from, to, term);
  };
  if constexpr (Kind == Operation::Add) return sumOfRuns(runs, row, term, between);
  if constexpr (Kind != Operation::AddInOrder) return between(first, end);
  Floats total{};
  for (int64_t i = first; i < end; ++i) {
    for (int32_t left = i == first     ? runs.counts[2 * row]
                        : i + 1 == end ? runs.counts[2 * row + 1]
                                       : 1;
         left > 0; --left)
      total += term(i);
  }
  return total;
}

// Several vectors of columns, which share the branches on the number of runs.
template <int Count>
struct Strip {
  Floats vectors[Count];

  template <class Make>
  static RECFUSE_INLINE Strip of(const Make& make) {
    Strip strip;
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) strip.vectors[v] = make(v);
    return strip;
  }
  RECFUSE_INLINE Strip operator+(const Strip& other) const {
    return of([&](int v) { return vectors[v] + other.vectors[v]; });
  }
  RECFUSE_INLINE Strip operator*(float factor) const {
    return of([&](int v) { return vectors[v] * factor; });
  }
};

// Sums whole strips from the column `at` on. Returns the first column that is left.
template <int Count, bool Multiplies>
int64_t sumStrips(const RowJob& job, const RunCounts& runs, int64_t group, int64_t at) {
  // If it multiplies, the factor is one number for each run.
  const bool isFactorFirst = Multiplies && job.in[0].splat;
  const Stream terms = job.in[isFactorFirst ? 1 : 0];
  const Stream factors = job.in[Multiplies && !isFactorFirst ? 1 : 0];
  if (terms.splat || (Multiplies && !factors.splat)) return at;
  for (; at + Count * kLanes <= job.width; at += Count * kLanes) {
    const auto term = [terms, factors, column = terms.offsets[group] + at,
                       place = factors.offsets[group]](int64_t i) __attribute__((always_inline)) {
      const float* from = rowOf(terms, i) + column;
      const auto own = Strip<Count>::of([=](int v) { return load<Floats>(from + v * kLanes); });
      return Multiplies ? own * rowOf(factors, i)[place] : own;
    };
    const auto between = [&](int64_t from, int64_t to)
                             __attribute__((always_inline)) { return sumItems(from, to, term); };
    for (int64_t row = 0; row < job.rows; ++row) {
      const Strip<Count> sum =
          runs.first[row] < runs.end[row] ? sumOfRuns(runs, row, term, between) : Strip<Count>{};
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v)
        store(resultRow(job, row) + group * job.width + at + v * kLanes, sum.vectors[v]);
    }
  }
  return at;
}

template <Operation Kind, bool Multiplies>
void reduceEachColumn(const RowJob job, const RunCounts runs) {
  for (int64_t group = 0; group < job.groups; ++group) {
    int64_t at = 0;
    if constexpr (Kind == Operation::Add)
      at =
          sumStrips<2, Multiplies>(job, runs, group, sumStrips<4, Multiplies>(job, runs, group, 0));
    for (; at < job.width; at += kLanes) {
      const int64_t count = lanesLeft(job.width - at);
      const auto reader = [&](const Stream& in) {
        return [data = in.data + (in.offsets[group] + (in.splat ? 0 : at)) * 4, index = in.rowIndex,
                stride = in.rowStride, splat = in.splat,
                count](int64_t i) __attribute__((always_inline)) {
          const auto* from =
              reinterpret_cast<const float*>(data + (index != nullptr ? index[i] : i) * stride);
          return splat ? all(*from) : loadFirst(from, count);
        };
      };
      const auto term =
          [a = reader(job.in[0]), b = reader(job.in[Multiplies ? 1 : 0])](int64_t i)
              __attribute__((always_inline)) { return Multiplies ? a(i) * b(i) : a(i); };
      for (int64_t row = 0; row < job.rows; ++row) {
        const bool hasRuns = runs.first[row] < runs.end[row];
        storeFirst(resultRow(job, row) + group * job.width + at,
                   hasRuns ? combineRuns<Kind>(runs, row, term) : Floats{}, count);
      }
    }
  }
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

void reduceGroups(const RowJob& shared, Operation operation, int64_t depth) {
  const RowJob job = shared;
  withReduction(operation, [&]<Operation Kind>() {
    for (int64_t row = 0; row < job.rows; ++row) {
      float* to = resultRow(job, row);
      for (int64_t group = 0; group < job.groups; ++group, to += job.width) {
        const int32_t* offsets = job.in[0].offsets + group * depth;
        for (int64_t at = 0; at < job.width; at += kLanes) {
          const float* from = rowOf(job.in[0], row) + at;
          const int64_t count = lanesLeft(job.width - at);
          const auto item = [=](int64_t i) { return loadFirst(from + offsets[i], count); };
          storeFirst(to + at, combineItems<Kind>(0, depth, item), count);
        }
      }
    }
  });
}

void reduceAdjacent(const RowJob& shared, Operation operation, int64_t depth) {
  const RowJob job = shared;
  withReduction(operation, [&]<Operation Kind>() {
    for (int64_t row = 0; row < job.rows; ++row) {
      float* to = resultRow(job, row);
      for (int64_t group = 0; group < job.groups; ++group)
        to[group] = combineAdjacent<Kind>(rowOf(job.in[0], row) + job.in[0].offsets[group], depth);
    }
  });
}

// The second mean takes out the rounding of the first, which a small spread would magnify.
void normalizeGroups(const RowJob& shared, float epsilon) {
  const RowJob job = shared;
  const int64_t width = job.width;
  const int64_t vectors = (width + kLanes - 1) / kLanes;
  const int64_t rest = width - (vectors - 1) * kLanes;
  const Floats isReal = laneNumbers() < static_cast<float>(rest) ? all(1) : Floats{};
  const float share = 1 / static_cast<float>(width);
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t group = 0; group < job.groups; ++group) {
      const float* from = rowOf(job.in[0], row) + job.in[0].offsets[group];
      const Floats last = loadFirst(from + width - rest, rest);
      const auto meanOf = [&](const auto& term) __attribute__((always_inline)) {
        const auto item = [&](int64_t i) { return term(load<Floats>(from + i * kLanes)); };
        const Floats tail = isReal != 0 ? term(last) : Floats{};
        return sumOfLanes(combineItems<Operation::Add>(0, vectors - 1, item) + tail) * share;
      };
      const float nearly = meanOf([](Floats x) { return x; });
      const float error = meanOf([&](Floats x) { return x - nearly; });
      const auto centred = [&](Floats x) { return x - nearly - error; };
      const float variance = meanOf([&](Floats x) { return centred(x) * centred(x); });
      // An overflow must show, and not give zeros.
      const float scale =
          __builtin_isinf(variance) ? __builtin_nanf("") : 1 / __builtin_sqrtf(variance + epsilon);
      float* to = resultRow(job, row) + group * width;
      for (int64_t at = 0; at < width - rest; at += kLanes)
        store(to + at, centred(load<Floats>(from + at)) * scale);
      storeFirst(to + width - rest, centred(last) * scale, rest);
    }
  }
}

int64_t findRowOver(const RowJob& job, float limit, int64_t row) {
  const int64_t width = job.in[0].splat ? 1 : job.width;
  for (; row < job.rows; ++row) {
    uint32_t fits = kAllLanes;
    for (int64_t group = 0; group < job.groups; ++group) {
      const float* from = rowOf(job.in[0], row) + job.in[0].offsets[group];
      for (int64_t at = 0; at < width; at += kLanes)
        fits &= lanesAtMost(magnitude(loadFirst(from + at, lanesLeft(width - at))), all(limit));
    }
    if (fits != kAllLanes) break;
  }
  return row;
}

void reduceRuns(const RowJob& job, Operation operation, const RunCounts& runs) {
  const Stream& in = job.in[0];
  const bool isOneColumn =
      job.groups * job.width == 1 && in.rowIndex == nullptr && in.rowStride == 4;
  if (runs.multiplies) return reduceEachColumn<Operation::Add, true>(job, runs);
  withReduction(operation, [&]<Operation Kind>() {
    constexpr bool kAnyOrder = Kind != Operation::AddInOrder && Kind != Operation::FirstMax;
    kAnyOrder&& isOneColumn ? reduceOneColumn<Kind>(job, runs)
                            : reduceEachColumn<Kind, false>(job, runs);
  });
}

}  // namespace recfuse::rows::RECFUSE_SIMD
