// Ties a program to one request: its sizes, and where its tensors lie.
#pragma once

#include <list>

#include "ops/rows/program.h"
#include "ops/rows/row_arguments.h"

namespace recfuse::rows {

struct BoundSource {
  char* data = nullptr;
  const at::Tensor* tensor = nullptr;
  int64_t number = 0;
};

// Whether the tensor is as expected, but for a first size that is not a number.
bool fits(const ExpectedTensor& expected, const at::Tensor& tensor);

class Binding {
 public:
  // False if the request has another signature. Weights that are not read are left to the cache.
  bool bind(const Program& program, const SourceValues& values);
  // False unless the lengths or offsets divide their items exactly, and each padded id is in range.
  bool readJaggeds(const Program& program);
  void makeOutputs(const Program& program, Outputs& outputs);
  // Moves the results that were not written directly to their outputs.
  void finishOutputs(const Program& program) const;

  TableRows rowsOf(Table table) const;
  int64_t sizeOf(const Extent& extent) const {
    return extent.fixed * (extent.batch ? batch : 1) *
           (extent.axis != kNoAxis ? axes[extent.axis] : 1);
  }

  int64_t batch = 0;
  c10::SmallVector<int64_t, 4> axes;
  c10::SmallVector<BoundSource, 64> sources;
  c10::SmallVector<char*, 4> outputs;
  // For each jagged tensor, where each row's items start, and their end.
  std::vector<std::vector<int64_t>> starts;
  const std::vector<at::Tensor>* packs = nullptr;

 private:
  bool bindTensor(const ExpectedTensor& expected, const c10::IValue& value);
  bool idsAreInTable(const Step& step, const Jagged& jagged) const;

  std::list<at::Tensor> copies_;
  std::vector<std::pair<at::Tensor, at::Tensor>> staged_;
};

}  // namespace recfuse::rows
