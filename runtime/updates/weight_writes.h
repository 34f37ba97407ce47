// Turns updates into writes that cannot fail, and that only copy.
#pragma once

#include "runtime/predictor.h"
#include "runtime/updates/find_tables.h"

namespace recfuse {

struct WeightWrite {
  // A weight, or a view of one.
  at::Tensor target;
  std::optional<at::Tensor> rows;
  at::Tensor values;
  std::function<void()> alsoWrite;

  void writeTo(const at::Tensor& likeTarget) const;
  void apply() const;
};

// Changes nothing. Raises Error for the first update that does not fit. `tables` is called only for
// a name that is no weight's, or for floats that go into bytes.
std::vector<WeightWrite> prepareWrites(const torch::jit::Module& module,
                                       const std::vector<WeightUpdate>& updates,
                                       const std::function<const std::vector<Table>&()>& tables);

}  // namespace recfuse
