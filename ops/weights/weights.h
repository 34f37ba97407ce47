// recfuse.Weights: the object through which a rewritten module finds what its fast paths read.
#pragma once

#include <list>
#include <shared_mutex>

#include "ops/core/tally.h"
#include "ops/weights/weights_snapshot.h"

namespace recfuse {

class Weights final : public torch::CustomClassHolder {
 public:
  explicit Weights(const std::string& plan) : plan_(decodePlan<WeightsPlan>(plan)) {}

  // `holder` is the module's attribute `recfuse_weights`.
  static Weights& in(const c10::IValue& holder);

  const WeightsPlan& plan() const { return plan_; }
  const std::shared_ptr<Tally>& tally() const { return tally_; }

  // The list for the fast paths, or noWeights(), which counts as a miss.
  c10::IValue current(c10::ivalue::Object& module, c10::ivalue::Object& holder,
                      const ComputedAhead* ahead = nullptr);
  void forget();

 private:
  // Frozen and shallow copies of a module share this object.
  static constexpr size_t kMaxSnapshots = 8;

  const WeightsPlan plan_;
  const std::shared_ptr<Tally> tally_ = std::make_shared<Tally>();
  std::shared_mutex mutex_;
  std::list<WeightsSnapshot> snapshots_;  // the newest first
};

}  // namespace recfuse
