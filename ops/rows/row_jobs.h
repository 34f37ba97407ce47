// What the kernels of a row program take. Each job covers some rows of one step.
#pragma once

#include "ops/core/kernel_types.h"
#include "ops/cpu/simd.h"

namespace recfuse::rows {

// Steps compute in F32 and I64. A bool is 0 or 1 in any of them.
enum class Storage : uint8_t { F32, I64, I32, F64, U8 };

constexpr int64_t sizeOf(Storage storage) {
  return storage == Storage::U8 ? 1 : storage == Storage::F32 || storage == Storage::I32 ? 4 : 8;
}

enum class Operation : uint8_t {
  Add,
  AddInOrder,  // as a reduction; Add sums in blocks, which rounds less
  Sub,
  Mul,
  Div,
  Remainder,
  Max,
  FirstMax,  // keeps a NaN only if it comes first, as aten::embedding_bag does
  Min,
  Less,
  AtMost,
  Equal,
  Unequal,
  Where,
  MulAdd,
  Prelu,
  Pow,
  Relu,
  Abs,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Tanh,
  Erf,
  Sigmoid,
};

// Group g of row r starts `offsets[g]` elements into that row.
struct Stream {
  const char* data;
  int64_t rowStride;
  const int32_t* rowIndex;  // null if the rows are in order
  const int32_t* offsets;
  bool splat;  // one element stands for the whole group
  Storage storage;
};

// Each row of the result is `groups` of `width` elements, side by side.
struct RowJob {
  char* out;
  int64_t outStride;
  int64_t rows;
  int64_t groups;
  int64_t width;
  int64_t depth;  // of a sum or a product
  Operation operation;
  Storage storage;
  Stream in[4];
};

enum class TableType : uint8_t { F32, F16, BF16, Byte, Nibble };

struct TableRows {
  const char* data;
  int64_t count;
  int64_t stride;
  TableType type;
};

// Row r of the result pools the ids from starts[r] to starts[r + 1].
struct Bags {
  Integers ids;  // null if each item is its own row of the table
  const int64_t* starts;
  const float* weights;
  int64_t paddingId;
  float ifEmpty;
  bool mean;
};

// Panels hold whole vectors. Fewer columns than this are not packed in panels, but one by one.
inline constexpr int64_t kNarrowProduct = 8;

// The panels of this much of the depth lie together, so that the rows which they all read stay in
// the cache.
inline constexpr int64_t kDepthBlock = 512;

struct PanelShape {
  int64_t lanes;
  int64_t vectors;

  // The columns are shared out evenly, so that no panel is much narrower than the others.
  int64_t countFor(int64_t width) const {
    return (width + lanes * vectors - 1) / (lanes * vectors);
  }
  int64_t startOf(int64_t panel, int64_t width) const {
    return (width + lanes - 1) / lanes * panel / countFor(width) * lanes;
  }
};

struct Weights {
  const float* packed;
  int64_t firstPanel;
  int64_t endPanel;
  const float* scale;  // null, or with `shift` a batch norm
  const float* shift;
  bool relu;
  bool neededIf;
  // Whether the request has no other row for this step, whose sum could then round otherwise.
  bool alone;
};

RECFUSE_SIMD_FUNCTION(mapFloats, void(const RowJob& job));
// Group g has lengths[g] floats. Without lengths, each has one.
RECFUSE_SIMD_FUNCTION(copyFloats, void(const RowJob& job, const int32_t* lengths));
// Each group combines `depth` groups of the input.
RECFUSE_SIMD_FUNCTION(reduceGroups, void(const RowJob& job));
// Each element combines `depth` adjacent ones.
RECFUSE_SIMD_FUNCTION(reduceAdjacent, void(const RowJob& job));
// Row r combines the input's rows from first[r] to first[r + 1]. Row i counts counts[i] times.
RECFUSE_SIMD_FUNCTION(reduceRows,
                      void(const RowJob& job, const int32_t* first, const float* counts));

// These return false for an id that is not in the table. With `padding`, -1 stands for that value.
RECFUSE_SIMD_FUNCTION(lookUpRows,
                      bool(const RowJob& job, const TableRows& table, const float* padding));
// Each row of each job takes the next of the `rows` of float32 tables, for each of its groups.
RECFUSE_SIMD_FUNCTION(copyTableRows,
                      void(const RowJob* jobs, int64_t jobCount, const char* const* rows));
// That many more addresses follow the last, to be prefetched.
inline constexpr int64_t kRowsAhead = 32;
RECFUSE_SIMD_FUNCTION(poolRows, bool(const RowJob& job, const TableRows& table, const Bags& bags));

RECFUSE_SIMD_FUNCTION(panelShape, PanelShape());
// in[0] times the weights, plus in[1] and in[2] if given. If in[3] is given, rows where it
// is not `neededIf` become zeros.
RECFUSE_SIMD_FUNCTION(multiplyPacked, void(const RowJob& job, const Weights& weights));
// Within each row, `matrices` products. The rows of in[1] are padded to kPaddedColumns.
inline constexpr int64_t kPaddedColumns = 16;
RECFUSE_SIMD_FUNCTION(multiplyWithinRows, void(const RowJob& job, int64_t matrices));

// False for a float that no integer holds.
bool convertElements(const RowJob& job);
void mapIntegers(const RowJob& job);
// Those for row r of the job start at rows[r * stride]. False for an id that is not in the table.
bool findRows(const RowJob& job, const TableRows& table, const char** rows, int64_t stride);

}  // namespace recfuse::rows
