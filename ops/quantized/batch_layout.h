// Works out where each feature of a batch goes, and runs the kernel on it.
#pragma once

#include "ops/quantized/feature_bags.h"

namespace recfuse {

class BatchLayout {
 public:
  // Pools into the outputs of `columns`, of which the batch is source `source`. Empty if they take
  // only a part of a feature, or repeat its rows.
  static std::optional<BatchLayout> inOutputs(const TableBatch& batch, const ColumnPlan& columns,
                                              size_t source);
  // Pools into one matrix, as FBGEMM's op does.
  static BatchLayout alone(const TableBatch& batch);

  int64_t width() const { return width_; }

  // False unless `rows` are bytes on the CPU that reach the last table.
  bool addJobs(const at::Tensor& rows, const BatchBags& bags, c10::ArrayRef<Matrix> outputs,
               std::vector<QuantizedJob>& jobs) const;

 private:
  struct Placement {
    // All but the bags, the rows and the output.
    QuantizedJob job;
    size_t feature;
    int64_t start;
    // Empty for a feature that nothing reads. Its ids must still be checked.
    std::optional<size_t> output;
    int64_t column;
  };

  explicit BatchLayout(const TableBatch& batch);
  void place(const TableBatch& batch, size_t feature, std::optional<size_t> output, int64_t column);

  std::vector<int64_t> tableStarts_;  // in order
  std::vector<Placement> placements_;
  int64_t width_;
  bool isSequence_;
};

// On torch's threads. False if an id is neither in its table nor -1.
bool runQuantizedJobs(std::vector<QuantizedJob> jobs);

}  // namespace recfuse
