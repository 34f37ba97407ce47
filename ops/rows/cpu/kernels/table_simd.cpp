// Copies the rows of a table, and sums those of torch.ao.
#include "ops/rows/cpu/kernels/row_lanes.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

constexpr int64_t kIdsAhead = 12;

RECFUSE_INLINE void prefetchRow(const TableRows& table, uint64_t id) {
  prefetchBytes<64>(table.data, id * table.stride);
  prefetchBytes<64>(table.data, (id + 1) * table.stride - 1);
}

// `count` columns from `at` on. A quantized row ends with its scale and its bias.
template <Number Type>
RECFUSE_INLINE Floats columnsOf(const char* row, int64_t at, int64_t count, int64_t width) {
  if constexpr (Type == Number::F32)
    return loadFirst(reinterpret_cast<const float*>(row) + at, count);
  if constexpr (Type == Number::F16 || Type == Number::BF16) {
    if (count == kLanes) return loadFloats<Type, kFloatLanes>(row + at * 2);
    char rest[kLanes * 2] = {};
    __builtin_memcpy(rest, row + at * 2, count * 2);
    return loadFloats<Type, kFloatLanes>(rest);
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(row);
  Vector<int32_t, kFloatLanes> levels{};
  if (Type == Number::Int8 && count == kLanes) {
    levels =
        __builtin_convertvector(load<Vector<uint8_t, kFloatLanes>>(row + at), decltype(levels));
  } else {
    for (int64_t i = 0; i < count; ++i)
      levels[i] = Type == Number::Int8 ? bytes[at + i] : (bytes[(at + i) / 2] >> (i % 2 * 4)) & 15;
  }
  const auto parameter = [&](int64_t i) {
    return all(Type == Number::Int8 ? load<float>(row + width + i * 4)
                                    : loadFloats<Number::F16, 1>(row + width / 2 + i * 2)[0]);
  };
  return addProduct(__builtin_convertvector(levels, Floats), parameter(0), parameter(1));
}

template <class Body>
bool withTableType(Number type, const Body& body) {
  switch (type) {
    case Number::F32: return body.template operator()<Number::F32>();
    case Number::F16: return body.template operator()<Number::F16>();
    case Number::BF16: return body.template operator()<Number::BF16>();
    case Number::Int8: return body.template operator()<Number::Int8>();
    default: return body.template operator()<Number::Int4>();
  }
}

template <Number Type>
RECFUSE_INLINE void copyRow(const char* row, float* to, int64_t width) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) {
    store(to + at, Type == Number::F32 ? load<Floats>(row + at * 4)
                                       : columnsOf<Type>(row, at, kLanes, width));
  }
  if (at < width) storeFirst(to + at, columnsOf<Type>(row, at, width - at, width), width - at);
}

template <Number Type>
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
      } else if (Type == Number::F32 && job.width == 1) {
        *to = load<float>(table.data + id * table.stride);
      } else {
        copyRow<Type>(table.data + id * table.stride, to, job.width);
      }
    }
  }
  return true;
}

template <Number Type>
bool sumEach(const PoolJob job) {
  const TableRows table{job.table.data, job.tableRows, job.table.rowStride};
  for (int64_t bag = 0; bag < job.bags; ++bag) {
    for (int64_t at = 0; at < job.width; at += kLanes) {
      const int64_t count = lanesLeft(job.width - at);
      Floats total{};
      for (int64_t i = integerAt(job.bounds, bag); i < integerAt(job.bounds, bag + 1); ++i) {
        const int64_t id = integerAt(job.ids, i);
        if (id < 0 || id >= table.count) return false;
        if (at == 0 && i + kIdsAhead < job.idCount)
          prefetchRow(table, integerAt(job.ids, i + kIdsAhead));
        const Floats values = columnsOf<Type>(table.data + id * table.stride, at, count, job.width);
        total = addProduct(
            values, all(job.weights != nullptr ? load<float>(job.weights + i * 4) : 1), total);
      }
      storeFirst(reinterpret_cast<float*>(job.output.data + bag * job.output.rowStride) + at, total,
                 count);
    }
  }
  return true;
}

}  // namespace

bool lookUpRows(const RowJob& job, const TableRows& table, const float* padding) {
  return withTableType(table.type,
                       [&]<Number Type>() { return lookUpEach<Type>(job, table, padding); });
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
        each([&] { copyRow<Number::F32>(*rows, to, 16); });
      } else {
        each([&] { copyRow<Number::F32>(*rows, to, width); });
      }
    }
  }
}

bool sumQuantizedRows(const PoolJob& job) {
  return job.table.type == Number::Int8 ? sumEach<Number::Int8>(job) : sumEach<Number::Int4>(job);
}

}  // namespace recfuse::rows::RECFUSE_SIMD
