// What stands for FBGEMM's lookup of sequences, once the guard has checked its ids.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/core/tensors.h"
#include "ops/quantized/batch_layout.h"

namespace recfuse {
namespace {

// `rows` is one table, as a matrix of bytes. `rowType` is FBGEMM's number for it.
at::Tensor tableRows(const at::Tensor& rows, const at::Tensor& given, int64_t width,
                     int64_t rowType) {
  TORCH_CHECK(isPlain(rows, c10::kCPU) && rows.is_contiguous() && holdsRows(rows, width, rowType),
              "recfuse::table_rows: its table is no matrix of bytes with such rows, on the CPU");
  TORCH_CHECK(isPlain(given, c10::kCPU) && given.dim() == 1 && isIndexType(given.scalar_type()),
              "recfuse::table_rows: its ids are no vector of int32 or int64 on the CPU");
  const at::Tensor ids = given.contiguous();
  at::Tensor result = at::empty({ids.numel(), width}, c10::kFloat);
  if (ids.numel() == 0) return result;
  QuantizedJob job{};
  job.bags.ids = integersOf(ids);
  job.bags.count = job.bags.idCount = ids.numel();
  job.bags.boundsKind = Bounds::OnePerBag;
  job.rows = bytesOf(rows);
  job.rowBytes = rows.size(1);
  job.rowCount = rows.size(0);
  job.width = static_cast<int32_t>(width);
  job.rowType = kFbgemmRowTypes[rowType];
  job.resultType = Number::F32;
  job.output = {bytesOf(result), width * 4, 4, Number::F32};
  TORCH_CHECK_INDEX(runQuantizedJobs({job}), "recfuse::table_rows: an id is not in its table");
  return result;
}

// A check that finds nothing still sets its count to 0. Threads share that, so it is read first.
void clearWarning(const at::Tensor& warning) {
  const bool isClear = isPlain(warning, c10::kCPU) && warning.scalar_type() == c10::kLong &&
                       warning.numel() == 1 && *warning.const_data_ptr<int64_t>() == 0;
  if (!isClear) warning.zero_();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  library.def("table_rows(Tensor rows, Tensor ids, int width, int row_type) -> Tensor", tableRows);
  library.def("clear_warning(Tensor(a!) warning) -> ()", clearWarning);
}

}  // namespace recfuse
