#pragma once

#include <map>
#include <memory>
#include <set>

#include "ops/export.h"
#include "ops/rows/cpu/kernels/product_jobs.h"

namespace recfuse::rows {

// While it lives, a model that first runs on this thread rounds only some of the layers that its
// plans name. It does so even without a fast kernel, so that the outcome holds for any processor.
class RECFUSE_API PrecisionTrial {
 public:
  explicit PrecisionTrial(const std::set<size_t>& layers);
  PrecisionTrial(const PrecisionTrial&) = delete;
  PrecisionTrial& operator=(const PrecisionTrial&) = delete;
  ~PrecisionTrial();

  static const PrecisionTrial* current();
  // Null for a layer that is not rounded.
  std::shared_ptr<InputCounts> countsOf(size_t layer) const;

 private:
  std::map<size_t, std::shared_ptr<InputCounts>> counts_;
};

}  // namespace recfuse::rows
