// Copies the rows of a table, and pools those of torch.ao and FBGEMM.
#include "ops/quantized/quantized_lanes.h"
#include "ops/rows/cpu/kernels/row_lanes.h"

namespace recfuse::rows::RECFUSE_SIMD {
namespace {

constexpr int64_t kIdsAhead = 12;

RECFUSE_INLINE void prefetchRow(const TableRows& table, uint64_t id) {
  prefetchBytes<64>(table.data, id * table.stride);
  prefetchBytes<64>(table.data, (id + 1) * table.stride - 1);
}

template <Number Type>
class Row {
 public:
  RECFUSE_INLINE Row(const char* row, int64_t width, bool isFbgemms) : values_(row) {
    if constexpr (isQuantized(Type)) {
      const char* end = row + width * kBits / 8;
      const Vector<float, 4> header = isFbgemms ? loadHeader(row)
                                      : Type == Number::Int8
                                          ? Vector<float, 4>{load<float>(end), load<float>(end + 4)}
                                          : loadHeader(end);
      scale_ = all(header[0]);
      bias_ = all(header[1]);
      values_ += isFbgemms ? headerBytesOf(Type) : 0;
    }
  }

  // `at` is a multiple of the lanes.
  RECFUSE_INLINE Floats columns(int64_t at, int64_t count) const {
    const char* from = values_ + at * kBits / 8;
    if (count == kLanes) return floatsAt(from);
    if constexpr (Type == Number::F32)
      return loadFirst(reinterpret_cast<const float*>(from), count);
    char rest[kLanes * 4] = {};
    __builtin_memcpy(rest, from, (count * kBits + 7) / 8);
    return floatsAt(rest);
  }

  RECFUSE_INLINE void copyTo(float* to, int64_t width) const {
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) store(to + at, columns(at, kLanes));
    if (at < width) storeFirst(to + at, columns(at, width - at), width - at);
  }

 private:
  static constexpr int64_t kBits = bitsOf(Type);

  RECFUSE_INLINE Floats floatsAt(const char* from) const {
    if constexpr (isQuantized(Type)) {
      return addProduct(loadValues<Type, kFloatLanes>(from, 0), scale_, bias_);
    } else {
      return loadFloats<Type, kFloatLanes>(from);
    }
  }

  const char* values_;
  Floats scale_{};
  Floats bias_{};
};

template <class Body>
bool withTableType(Number type, const Body& body) {
  switch (type) {
    case Number::F32: return body.template operator()<Number::F32>();
    case Number::F16: return body.template operator()<Number::F16>();
    case Number::BF16: return body.template operator()<Number::BF16>();
    case Number::Int8: return body.template operator()<Number::Int8>();
    case Number::Int4: return body.template operator()<Number::Int4>();
    default: return body.template operator()<Number::Int2>();
  }
}

template <Number Type>
bool lookUpEach(const RowJob job, const TableRows table, const float* padding) {
  const Stream& ids = job.in[0];
  for (int64_t group = 0; group < job.groups; ++group) {
    const int64_t offset = ids.offsets[group];
    const auto idOf = [&](int64_t row) { return rowOf<uint64_t>(ids, row)[offset]; };
    for (int64_t row = 1; row < kRowsAhead && row < job.rows; ++row) prefetchRow(table, idOf(row));
    for (int64_t row = 0; row < job.rows; ++row) {
      const uint64_t id = idOf(row);
      if (row + kRowsAhead < job.rows) prefetchRow(table, idOf(row + kRowsAhead));
      float* to = resultRow(job, row) + group * job.width;
      if (id >= static_cast<uint64_t>(table.count)) {
        if (padding == nullptr) return false;
        for (int64_t at = 0; at < job.width; ++at) to[at] = *padding;
      } else if (Type == Number::F32 && job.width == 1) {
        *to = load<float>(table.data + id * table.stride);
      } else {
        Row<Type>(table.data + id * table.stride, job.width, table.isFbgemms).copyTo(to, job.width);
      }
    }
  }
  return true;
}

template <Number Type>
bool poolEach(const PoolJob job, const TableRows table) {
  for (int64_t bag = 0; bag < job.bags; ++bag) {
    const int64_t first = integerAt(job.bounds, bag);
    const int64_t end = integerAt(job.bounds, bag + 1);
    for (int64_t at = 0; at < job.width; at += kLanes) {
      const int64_t count = lanesLeft(job.width - at);
      Floats total = all(job.pooling == Pooling::Max || first == end ? job.ifEmpty : 0);
      for (int64_t i = first; i < end; ++i) {
        const int64_t id = integerAt(job.ids, i);
        if (id < 0 || id >= table.count) return false;
        if (at == 0 && i + kIdsAhead < job.idCount)
          prefetchRow(table, integerAt(job.ids, i + kIdsAhead));
        const Floats values = Row<Type>(table.data + id * table.stride, job.width, table.isFbgemms)
                                  .columns(at, count);
        total = job.pooling == Pooling::Max
                    ? (total >= values || total != total ? total : values)  // NOLINT(*-redundant-*)
                    : addProduct(values,
                                 all(job.weights != nullptr ? load<float>(job.weights + i * 4) : 1),
                                 total);
      }
      if (job.pooling == Pooling::Mean && first < end) total /= static_cast<float>(end - first);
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
        each([&] { Row<Number::F32>(*rows, 16, false).copyTo(to, 16); });
      } else {
        each([&] { Row<Number::F32>(*rows, width, false).copyTo(to, width); });
      }
    }
  }
}

bool poolQuantizedRows(const PoolJob& job, const TableRows& table) {
  return withTableType(table.type, [&]<Number Type>() { return poolEach<Type>(job, table); });
}

}  // namespace recfuse::rows::RECFUSE_SIMD
