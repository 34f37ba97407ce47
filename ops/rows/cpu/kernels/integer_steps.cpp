// Casts, and arithmetic on ids and lengths. There is too little of it to need vectors.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <type_traits>

#include "ops/rows/cpu/kernels/row_jobs.h"
#include "ops/rows/ir/element_types.h"

namespace recfuse::rows {
namespace {

template <class T>
const T* elementsOf(const Stream& stream, int64_t row) {
  return reinterpret_cast<const T*>(
      stream.data + (stream.rowIndex != nullptr ? stream.rowIndex[row] : row) * stream.rowStride);
}

// Calls visit(row, group, element) until it returns false. Most features are one column, for which
// an inner loop would cost more than the work.
template <class T, class Visit>
bool allElements(const RowJob& job, const Visit& visit) {
  const Stream in = job.in[0];
  const int64_t rows = job.rows;
  const int64_t groups = job.groups;
  if (groups == 1) {
    const T* first = reinterpret_cast<const T*>(in.data) + in.offsets[0];
    const int64_t stride = in.rowStride / static_cast<int64_t>(sizeof(T));
    for (int64_t row = 0; row < rows; ++row) {
      if (!visit(row, 0, first[(in.rowIndex != nullptr ? in.rowIndex[row] : row) * stride]))
        return false;
    }
    return true;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const T* own = elementsOf<T>(in, row);
    for (int64_t group = 0; group < groups; ++group) {
      if (!visit(row, group, own[in.offsets[group]])) return false;
    }
  }
  return true;
}

template <class From, class To>
bool convertOne(From value, To& to) {
  if constexpr (std::is_class_v<From>) return convertOne(static_cast<float>(value), to);
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    constexpr auto kLimit = static_cast<From>(uint64_t{1} << (sizeof(To) * 8 - 1));
    if (!(std::abs(value) < kLimit)) return false;
  }
  to = static_cast<To>(value);
  return true;
}

template <class From, class To>
bool convertEach(const RowJob& job, const int32_t* targets) {
  const auto resultRow = [out = job.out, stride = job.outStride](int64_t row) {
    return reinterpret_cast<To*>(out + row * stride);
  };
  if (job.width == 1 && targets == nullptr) {
    return allElements<From>(job, [=](int64_t row, int64_t group, From value) {
      return convertOne(value, resultRow(row)[group]);
    });
  }
  return allElements<From>(
      job, [=, width = job.width](int64_t row, int64_t group, const From& first) {
        To* to = resultRow(row) + (targets != nullptr ? targets[group] : group * width);
        for (int64_t i = 0; i < width; ++i) {
          if (!convertOne((&first)[i], to[i])) return false;
        }
        return true;
      });
}

template <int Last = 1, class Function>
void mapEach(const RowJob job, const Function& function) {
  if (job.groups == 1 && job.width == 1) {
    const auto columnOf = [](const Stream& in) {
      return [first = reinterpret_cast<const int64_t*>(in.data) + in.offsets[0],
              index = in.rowIndex, stride = in.rowStride / 8](int64_t row) {
        return first[(index != nullptr ? index[row] : row) * stride];
      };
    };
    const auto a = columnOf(job.in[0]);
    const auto b = columnOf(job.in[1]);
    const auto c = columnOf(job.in[Last]);
    for (int64_t row = 0; row < job.rows; ++row)
      *reinterpret_cast<int64_t*>(job.out + row * job.outStride) = function(a(row), b(row), c(row));
    return;
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    auto* to = reinterpret_cast<int64_t*>(job.out + row * job.outStride);
    for (int64_t group = 0; group < job.groups; ++group) {
      const auto operand = [&](const Stream& in) {
        return [from = elementsOf<int64_t>(in, row) + in.offsets[group],
                step = in.splat ? 0 : 1](int64_t i) { return from[i * step]; };
      };
      const auto a = operand(job.in[0]);
      const auto b = operand(job.in[1]);
      const auto c = operand(job.in[Last]);
      for (int64_t i = 0; i < job.width; ++i) *to++ = function(a(i), b(i), c(i));
    }
  }
}

// It probes as torch does, so a table that is not sorted gives the same too. Many keys go in step
// and without a branch, so that their misses of the cache overlap.
template <class Entry, class Key, bool PassesEqual>
void searchEach(const RowJob& job, const TableRows& table) {
  constexpr int64_t kTogether = 16;
  const auto* entries = reinterpret_cast<const Entry*>(table.data);
  std::array<Key, kTogether> keys{};
  std::array<int64_t*, kTogether> results{};
  int64_t count = 0;
  const auto search = [&, size = table.count] {
    const auto passes = [&](int64_t place, Key key) -> int64_t {
      const auto entry = static_cast<Key>(entries[place]);
      return -static_cast<int64_t>(!(PassesEqual ? entry > key : entry >= key));
    };
    std::array<int64_t, kTogether> starts{};
    std::array<int64_t, kTogether> lengths{};
    lengths.fill(size);
    for (int64_t shortest = size; shortest > 0; shortest = (shortest - 1) / 2) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kTogether; ++i) {
        const int64_t half = lengths[i] >> 1;
        const int64_t onward = passes(starts[i] + half, keys[i]);
        starts[i] += (half + 1) & onward;
        lengths[i] = (lengths[i] + onward) >> 1;
      }
    }
    // Each has at most one entry left.
    for (int64_t i = 0; i < count; ++i)
      *results[i] = starts[i] + (lengths[i] & passes(std::min(starts[i], size - 1), keys[i]));
    count = 0;
  };
  allElements<Key>(job, [&](int64_t row, int64_t group, Key key) {
    keys[count] = key;
    results[count] = reinterpret_cast<int64_t*>(job.out + row * job.outStride) + group;
    if (++count == kTogether) search();
    return true;
  });
  search();
}

template <class Entry>
bool mapEachId(const RowJob& job, const TableRows& table, IdMap kind) {
  if (kind == IdMap::At) {
    return allElements<uint64_t>(job, [=](int64_t row, int64_t group, uint64_t id) {
      if (id >= static_cast<uint64_t>(table.count)) return false;
      reinterpret_cast<int64_t*>(job.out + row * job.outStride)[group] =
          static_cast<int64_t>(reinterpret_cast<const Entry*>(table.data)[id]);
      return true;
    });
  }
  const auto search = [&]<class Key>(Key) {
    kind == IdMap::FirstGreater ? searchEach<Entry, Key, true>(job, table)
                                : searchEach<Entry, Key, false>(job, table);
  };
  job.in[0].type == Number::F32 ? search(float{}) : search(int64_t{});
  return true;
}

}  // namespace

bool mapIds(const RowJob& job, const TableRows& table, IdMap kind) {
  return table.type == Number::I64   ? mapEachId<int64_t>(job, table, kind)
         : table.type == Number::I32 ? mapEachId<int32_t>(job, table, kind)
                                     : mapEachId<float>(job, table, kind);
}

bool convertElements(const RowJob& job, const int32_t* targets) {
  return withElementType(job.in[0].type, [&]<class From>(From) {
    return withElementType(job.type, [&]<class To>(To) {
      // Halves are only read, and moved.
      if constexpr (!std::is_class_v<To> || std::is_same_v<From, To>)
        return convertEach<From, To>(job, targets);
      return false;
    });
  });
}

bool findRows(const RowJob& job, const TableRows& table, const char** rows, int64_t stride) {
  return allElements<uint64_t>(job, [=](int64_t row, int64_t group, uint64_t id) {
    if (id >= static_cast<uint64_t>(table.count)) return false;
    rows[row * stride + group] = table.data + id * table.stride;
    return true;
  });
}

bool hasNoZero(const RowJob& job) {
  const int64_t width = job.in[0].splat ? 1 : job.width;
  return allElements<int64_t>(job, [=](int64_t, int64_t, const int64_t& first) {
    return std::find(&first, &first + width, 0) == &first + width;
  });
}

void unpackBest(const RowJob& job) {
  for (int64_t row = 0; row < job.rows; ++row) {
    const int64_t* from = elementsOf<int64_t>(job.in[0], row) + job.in[0].offsets[0];
    char* to = job.out + row * job.outStride;
    if (job.type == Number::F32) {
      std::transform(from, from + job.width, reinterpret_cast<float*>(to), [](int64_t both) {
        return std::bit_cast<float>(static_cast<int32_t>(both >> 32));
      });
    } else {
      std::transform(from, from + job.width, reinterpret_cast<int64_t*>(to),
                     [](int64_t both) { return both & INT32_MAX; });
    }
  }
}

void mapIntegers(const RowJob& job, Operation operation) {
  using I = int64_t;
  using Wrapping = uint64_t;
  switch (operation) {
    case Operation::Add: return mapEach(job, [](Wrapping a, Wrapping b, I) { return a + b; });
    case Operation::Sub: return mapEach(job, [](Wrapping a, Wrapping b, I) { return a - b; });
    case Operation::Mul: return mapEach(job, [](Wrapping a, Wrapping b, I) { return a * b; });
    // The divisor is positive.
    case Operation::Remainder:
      return mapEach(job, [](I a, I b, I) { return a % b < 0 ? a % b + b : a % b; });
    case Operation::FloorDiv:
      return mapEach(job, [](I a, I b, I) { return a / b - (a % b < 0 ? 1 : 0); });
    case Operation::BitAnd: return mapEach(job, [](I a, I b, I) { return a & b; });
    case Operation::BitOr: return mapEach(job, [](I a, I b, I) { return a | b; });
    case Operation::BitXor: return mapEach(job, [](I a, I b, I) { return a ^ b; });
    case Operation::Max: return mapEach(job, [](I a, I b, I) { return std::max(a, b); });
    case Operation::Min: return mapEach(job, [](I a, I b, I) { return std::min(a, b); });
    case Operation::Less: return mapEach(job, [](I a, I b, I) { return a < b; });
    case Operation::AtMost: return mapEach(job, [](I a, I b, I) { return a <= b; });
    case Operation::Equal: return mapEach(job, [](I a, I b, I) { return a == b; });
    case Operation::Unequal: return mapEach(job, [](I a, I b, I) { return a != b; });
    case Operation::Where:
      return mapEach<2>(job, [](I test, I a, I b) { return test != 0 ? a : b; });
    default: __builtin_trap();
  }
}

}  // namespace recfuse::rows
