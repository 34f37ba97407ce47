// Computes what follows from new weights while requests are still served with the old.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "ops/counters.h"
#include "ops/export.h"
#include "ops/weights/weights_snapshot.h"

namespace recfuse {

class RECFUSE_API StagedWeights {
 public:
  // First brings the module up to date, as a request would. Any module will do, though only one
  // that was rewritten with our ops computes anything ahead.
  explicit StagedWeights(const torch::jit::Module& module);

  // What the fast paths read. Empty unless they are in use.
  const std::vector<at::Tensor>& entries() const { return entries_; }
  // Where to rehearse a write to the weight. Undefined if nothing is computed from it.
  at::Tensor copyOf(const at::Tensor& weight);
  // After the rehearsal. It only reads the module.
  void compute();
  // After the same writes to the weights themselves.
  void adopt();

 private:
  const c10::Storage* copiedStorageOf(const at::Tensor& tensor) const;

  torch::jit::Module module_;
  c10::IValue holder_;
  std::vector<at::Tensor> entries_;
  std::vector<std::pair<c10::Storage, c10::Storage>> copies_;
  std::optional<ComputedAhead> ahead_;
};

// Empty for a module that was not rewritten with our ops, or was frozen since.
RECFUSE_API std::optional<Counters> countersOfWeights(const torch::jit::Module& module);

}  // namespace recfuse
