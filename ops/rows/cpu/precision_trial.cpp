#include "ops/rows/cpu/precision_trial.h"

namespace recfuse::rows {
namespace {

thread_local const PrecisionTrial* currentTrial = nullptr;

}  // namespace

PrecisionTrial::PrecisionTrial(const std::set<size_t>& layers) {
  for (const size_t layer : layers) counts_[layer] = std::make_shared<InputCounts>();
  currentTrial = this;
}

PrecisionTrial::~PrecisionTrial() { currentTrial = nullptr; }

const PrecisionTrial* PrecisionTrial::current() { return currentTrial; }

std::shared_ptr<InputCounts> PrecisionTrial::countsOf(size_t layer) const {
  return counts_.contains(layer) ? counts_.at(layer) : nullptr;
}

}  // namespace recfuse::rows
