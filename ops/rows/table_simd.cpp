// Copies and pools the rows of a table.
#include "ops/rows/row_lanes.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

constexpr int64_t kIdsAhead = 12;

RECFUSE_INLINE void prefetchRow(const TableRows& table, uint64_t id) {
  prefetchBytes<64>(table.data, id * table.stride);
  prefetchBytes<64>(table.data, (id + 1) * table.stride - 1);
}

// `count` columns from `at` on. A quantized row ends with its scale and its bias.
template <TableType Type>
RECFUSE_INLINE Floats columnsOf(const char* row, int64_t at, int64_t count, int64_t width) {
  if constexpr (Type == TableType::F32)
    return loadFirst(reinterpret_cast<const float*>(row) + at, count);
  if constexpr (Type == TableType::F16 || Type == TableType::BF16) {
    constexpr Number kNumber = Type == TableType::F16 ? Number::F16 : Number::BF16;
    if (count == kLanes) return loadFloats<kNumber, kFloatLanes>(row + at * 2);
    char rest[kLanes * 2] = {};
    __builtin_memcpy(rest, row + at * 2, count * 2);
    return loadFloats<kNumber, kFloatLanes>(rest);
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(row);
  Vector<int32_t, kFloatLanes> levels{};
  if (Type == TableType::Byte && count == kLanes) {
    levels =
        __builtin_convertvector(load<Vector<uint8_t, kFloatLanes>>(row + at), decltype(levels));
  } else {
    for (int64_t i = 0; i < count; ++i)
      levels[i] =
          Type == TableType::Byte ? bytes[at + i] : (bytes[(at + i) / 2] >> (i % 2 * 4)) & 15;
  }
  const auto parameter = [&](int64_t i) {
    return all(Type == TableType::Byte ? load<float>(row + width + i * 4)
                                       : loadFloats<Number::F16, 1>(row + width / 2 + i * 2)[0]);
  };
  return addProduct(__builtin_convertvector(levels, Floats), parameter(0), parameter(1));
}

template <class Body>
bool withTableType(TableType type, const Body& body) {
  switch (type) {
    case TableType::F32: return body.template operator()<TableType::F32>();
    case TableType::F16: return body.template operator()<TableType::F16>();
    case TableType::BF16: return body.template operator()<TableType::BF16>();
    case TableType::Byte: return body.template operator()<TableType::Byte>();
    default: return body.template operator()<TableType::Nibble>();
  }
}

template <TableType Type>
RECFUSE_INLINE void copyRow(const char* row, float* to, int64_t width) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) {
    store(to + at, Type == TableType::F32 ? load<Floats>(row + at * 4)
                                          : columnsOf<Type>(row, at, kLanes, width));
  }
  if (at < width) storeFirst(to + at, columnsOf<Type>(row, at, width - at, width), width - at);
}

template <TableType Type>
bool lookUpEach(const RowJob job, const TableRows table, const float* padding) {
  const Stream& ids = job.in[0];
  for (int64_t group = 0; group < job.groups; ++group) {
    const int64_t offset = ids.offsets[group];
    const auto idOf = [&](int64_t row) { return rowOf<uint64_t>(ids, row)[offset]; };
    for (int64_t row = 0; row < job.rows; ++row) {
      const uint64_t id = idOf(row);
      if (row + kIdsAhead < job.rows) prefetchRow(table, idOf(row + kIdsAhead));
      float* to = resultRow(job, row) + group * job.width;
      if (id >= static_cast<uint64_t>(table.count)) {
        if (padding == nullptr) return false;
        for (int64_t at = 0; at < job.width; ++at) to[at] = *padding;
      } else if (Type == TableType::F32 && job.width == 1) {
        *to = load<float>(table.data + id * table.stride);
      } else {
        copyRow<Type>(table.data + id * table.stride, to, job.width);
      }
    }
  }
  return true;
}

template <TableType Type>
bool poolEach(const RowJob job, const TableRows table, const Bags bags) {
  const auto idAt = [&](int64_t i) {
    return bags.ids.data != nullptr ? integerAt(bags.ids, i) : i;
  };
  const int64_t lastItem = bags.starts[job.rows];
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t at = 0; at < job.width; at += kLanes) {
      const int64_t count = lanesLeft(job.width - at);
      Floats total{};
      int64_t pooled = 0;
      for (int64_t i = bags.starts[row]; i < bags.starts[row + 1]; ++i) {
        const int64_t id = idAt(i);
        if (id < 0 || id >= table.count) return false;
        if (at == 0 && i + kIdsAhead < lastItem) prefetchRow(table, idAt(i + kIdsAhead));
        if (id == bags.paddingId) continue;
        const Floats values = columnsOf<Type>(table.data + id * table.stride, at, count, job.width);
        if (bags.weights != nullptr) {
          total = addProduct(values, all(bags.weights[i]), total);
        } else if (job.operation == Operation::AddInOrder) {
          total += values;
        } else if (pooled == 0) {
          total = values;
        } else {
          total = job.operation == Operation::Max ? larger(total, values)
                  : values > total                ? values
                                                  : total;
        }
        ++pooled;
      }
      if (bags.mean && pooled > 1) total /= static_cast<float>(pooled);
      storeFirst(resultRow(job, row) + at, pooled > 0 ? total : all(bags.ifEmpty), count);
    }
  }
  return true;
}

}  // namespace

bool lookUpRows(const RowJob& job, const TableRows& table, const float* padding) {
  return withTableType(table.type,
                       [&]<TableType Type>() { return lookUpEach<Type>(job, table, padding); });
}

void copyTableRows(const RowJob* jobs, int64_t jobCount, const char* const* rows) {
  for (int64_t row = 0; row < jobs[0].rows; ++row) {
    for (const RowJob* job = jobs; job < jobs + jobCount; ++job) {
      float* to = resultRow(*job, row);
      const int64_t width = job->width;
      const auto each = [&](const auto& copy) __attribute__((always_inline)) {
        for (int64_t left = job->groups; left > 0; --left, ++rows, to += width) {
          __builtin_prefetch(rows[kRowsAhead]);
          copy();
        }
      };
      // A row of one cache line takes fewer instructions to copy than a loop does to start.
      if (width == 1) {
        each([&] { *to = load<float>(*rows); });
      } else if (width == 16) {
        each([&] { copyRow<TableType::F32>(*rows, to, 16); });
      } else {
        each([&] { copyRow<TableType::F32>(*rows, to, width); });
      }
    }
  }
}

bool poolRows(const RowJob& job, const TableRows& table, const Bags& bags) {
  return withTableType(table.type,
                       [&]<TableType Type>() { return poolEach<Type>(job, table, bags); });
}

}  // namespace recfuse::rows::RECFUSE_SIMD
