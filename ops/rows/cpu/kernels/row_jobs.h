// What the kernels of a row program take. Each job covers some rows of one step.
#pragma once

#include "ops/lookup/pool_job.h"
#include "ops/rows/ir/operation.h"

namespace recfuse::rows {

// Group g of row r starts `offsets[g]` elements into that row.
struct Stream {
  const char* data;
  int64_t rowStride;
  const int64_t* rowIndex;  // null if the rows are in order
  const int32_t* offsets;
  bool splat;  // one element stands for the whole group
  Number type;
};

// Each row of the result is `groups` of `width` elements, side by side.
struct RowJob {
  char* out;
  int64_t outStride;
  int64_t rows;
  int64_t groups;
  int64_t width;
  Number type;
  Stream in[4];
};

struct TableRows {
  char* data;
  int64_t count;
  int64_t stride;
  Number type;
  bool isFbgemms = false;  // a quantized row starts with its scale and its bias
};

// Row r has the runs from first[r] to before end[r]. The first of them counts counts[2 * r] times,
// and the last counts[2 * r + 1] times.
struct RunCounts {
  const int32_t* first;
  const int32_t* end;
  const int32_t* counts;
  bool multiplies;  // its terms are the products of two operands
};

RECFUSE_SIMD_FUNCTION(mapFloats, void(const RowJob& job, Operation operation));
// Group g has lengths[g] floats, and goes to targets[g] if those are given. Without lengths, each
// has one.
RECFUSE_SIMD_FUNCTION(copyFloats,
                      void(const RowJob& job, const int32_t* lengths, const int32_t* targets));
// Each group combines `depth` groups of the input.
RECFUSE_SIMD_FUNCTION(reduceGroups, void(const RowJob& job, Operation operation, int64_t depth));
// Each element combines `depth` adjacent ones.
RECFUSE_SIMD_FUNCTION(reduceAdjacent, void(const RowJob& job, Operation operation, int64_t depth));
// Each row combines its runs, or is zeros if it has none.
RECFUSE_SIMD_FUNCTION(reduceRuns,
                      void(const RowJob& job, Operation operation, const RunCounts& runs));

// These return false for an id that is not in the table. With `padding`, -1 stands for that value.
RECFUSE_SIMD_FUNCTION(lookUpRows,
                      bool(const RowJob& job, const TableRows& table, const float* padding));
// For torch.ao's rows or FBGEMM's, and bags that are given by their starts.
RECFUSE_SIMD_FUNCTION(poolQuantizedRows, bool(const PoolJob& job, const TableRows& table));
// Each row of each job takes the next of the `rows` of float32 tables, for each of its groups.
RECFUSE_SIMD_FUNCTION(copyTableRows,
                      void(const RowJob* jobs, int64_t jobCount, const char* const* rows));
// That many more addresses follow the last, to be prefetched.
inline constexpr int64_t kRowsAhead = 32;

// Each group becomes one with a mean of 0 and a variance of 1.
RECFUSE_SIMD_FUNCTION(normalizeGroups, void(const RowJob& job, float epsilon));
// Returns the least of the groups' maxima. If `isSafe`, a group of minus infinities gives zeros.
// With `hasRoom`, it may write up to the end of a group's last vector.
RECFUSE_SIMD_FUNCTION(softmaxGroups, float(const RowJob& job, bool isSafe, bool hasRoom));
// The first row from `row` on with a NaN or an element that is larger, or else job.rows.
RECFUSE_SIMD_FUNCTION(findRowOver, int64_t(const RowJob& job, float limit, int64_t row));

// False for a float that no integer holds. Group g goes to targets[g], if those are given.
bool convertElements(const RowJob& job, const int32_t* targets);
void mapIntegers(const RowJob& job, Operation operation);
// Each group is one element. False for a place that is not in the table.
bool mapIds(const RowJob& job, const TableRows& table, IdMap kind);
bool hasNoZero(const RowJob& job);
// The scores or the items, by the type of the job, from integers that hold both.
void unpackBest(const RowJob& job);
// Those for row r of the job start at rows[r * stride]. False for an id that is not in the table.
bool findRows(const RowJob& job, const TableRows& table, const char** rows, int64_t stride);

}  // namespace recfuse::rows
