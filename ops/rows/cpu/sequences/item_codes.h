// With few queries, scoring waits for memory. So a model keeps its items in 8 bits too, which bound
// each score, and reads in float32 only the items that could still be among the best. The results
// are the same bits either way.
#pragma once

#include <list>
#include <mutex>

#include "ops/rows/cpu/kernels/sequence_jobs.h"
#include "ops/weights/module_watch.h"

namespace recfuse::rows {

struct ItemRows {
  const float* first;
  int64_t stride;
  int64_t count;
  int64_t depth;

  bool operator==(const ItemRows&) const = default;
};

// The codes of one row program's tables.
class ItemCodes {
 public:
  ItemCodes();
  ItemCodes(const ItemCodes&) = delete;
  ItemCodes& operator=(const ItemCodes&) = delete;
  ~ItemCodes();

  // Those of the rows, which lie in `table`. Undefined while they are not worth making, or another
  // thread makes them.
  at::Tensor of(const at::Tensor& table, const ItemRows& items);

  // As index_copy_. The codes of all models follow, at the cost of these rows alone.
  static void writeRows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& values);

 private:
  struct Entry {
    ItemRows items;
    cpu::Simd simd;
    TensorStamp stamp;
    int uses = 0;  // since the table changed
    at::Tensor codes;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
};

// Empty for a query that is too large, too small or NaN. `levels` has room for the depth, and 3
// more.
std::optional<QueryCode> encodeQuery(const float* query, int64_t depth, int8_t* levels);

}  // namespace recfuse::rows
