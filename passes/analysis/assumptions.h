// What a fast path takes for granted about the request. Each assumption is made when something
// first needs it, and ends up in the one guard at the top of the method.
//
// Samples are never proof. They suggest a value (settle...), or veto a guess (assume...).
#pragma once

#include <ATen/core/ivalue.h>

#include "passes/rules/arithmetic.h"

namespace recfuse {

using PartId = size_t;

class Assumptions {
 public:
  // Refuses every assumption: for the general path.
  Assumptions() = default;
  Assumptions(const std::vector<std::vector<c10::IValue>>& samples, DeviceRule device);

  bool enabled() const { return device_ != DeviceRule::Any; }

  // Attempts nest. One that fails takes back all that was assumed since its mark.
  size_t beginAttempt();
  void endAttempt(size_t mark, bool succeeded);
  // Runs `forget` if an assumption that was made before now is taken back.
  template <class Forget>
  void ifWithdrawn(const Forget& forget) {
    if (!undo_.empty()) undo_.emplace_back(forget);
  }

  // Names a place in the request, and assumes nothing. Part 0 is the tuple of arguments.
  PartId part(PartId parent, const c10::IValue& indexOrKey, const c10::TypePtr& type);

  bool assumePresent(PartId part);
  // If the samples do not settle it, the part is optional, and nothing is assumed of it from then
  // on.
  std::optional<Presence> settlePresence(PartId part);
  std::optional<std::string> settleText(PartId part);
  DtypeSet dtypesOf(PartId part) const { return parts_[part].expected.dtypes; }
  bool assumeDtype(PartId part, DtypeSet dtypes);
  void settleDtype(PartId part);
  bool assumeContiguous(PartId part);
  // The model, and each tensor that is assumed present, is on a device of the returned type.
  DeviceRule assumeDevice();
  // For a part that is a Device.
  bool assumeNamesModelDevice(PartId part);

  LinearSum measure(Measure::Kind kind, PartId part, int64_t dimension = 0);
  // For a tensor: its one element, if the samples show it to be an integer.
  std::optional<LinearSum> item(PartId part);
  // A number that no guard can compute. `value` and `aspect` identify it.
  LinearSum unknown(size_t value, int64_t aspect, bool nonNegative);
  LinearSum quotient(const LinearSum& dividend, int64_t divisor);
  // For two numbers that are not negative where the product is used.
  LinearSum product(const LinearSum& a, const LinearSum& b);
  // The d for which `sum` is quotient(dividend, d).
  std::optional<int64_t> divisorOf(const LinearSum& sum, const LinearSum& dividend) const;
  // Replaces the measures that are pinned to a value.
  LinearSum resolve(const LinearSum& sum) const;
  // Pins the measures that describe a model rather than a batch, where the samples agree.
  LinearSum settle(const LinearSum& sum);

  std::optional<bool> decide(const Condition& condition, const Knowledge* path = nullptr) const;
  bool assume(const Condition& condition);
  // Sizes are small, but an int of the request may be so large that `n + 1 > n` is false.
  bool assumeNoWrap(const LinearSum& sum);
  bool canMeasure(const LinearSum& sum) const;
  // The outcome for a request that is not empty, if the condition only asks that.
  std::optional<bool> assumeNotEmpty(const Condition& condition);
  // The outcome on which all the samples agree. With no samples, tensors are guessed to be 1-D.
  std::optional<bool> assumeLikely(const Condition& condition);
  bool isAbout(const LinearSum& sum, Measure::Kind kind) const;
  // Changes whenever shapes that were worked out earlier could now be more exact.
  size_t revision() const { return revision_; }

  bool empty() const;
  bool usesDevice() const { return usesDevice_; }
  struct Guard {
    RequestPlan plan;
    std::vector<c10::TypePtr> partTypes;
  };
  Guard guard() const;

 private:
  struct Part {
    RequestPart expected;
    c10::TypePtr type;
    std::vector<std::optional<c10::IValue>> samples;
    bool guarded = false;
    bool optional = false;
  };
  struct Quantity {
    Measure measure;
    // If not, the measure only tells one quantity from another.
    bool guardable = true;
    bool nonNegative = true;
    std::optional<int64_t> pinned;
  };

  size_t sampleCount() const { return parts_[0].samples.size(); }
  // The value that `read` gives for each sample, if there is one such value.
  template <class Read>
  auto unanimous(const Read& read) const -> decltype(read(0)) {
    if (sampleCount() == 0) return std::nullopt;
    auto first = read(0);
    for (size_t i = 1; i < sampleCount(); ++i) {
      if (read(i) != first) return std::nullopt;
    }
    return first;
  }
  template <class Undo>
  void onUndo(const Undo& undo) {
    if (attempts_ > 0) undo_.emplace_back(undo);
  }
  // For changing what is expected of a part.
  Part& edit(PartId part);
  bool samplesAllow(const std::function<bool(size_t sample)>& holds) const;
  bool canGuard(PartId part) const;
  bool assumeOfTensor(PartId part, const std::function<bool(const at::Tensor&)>& holds);
  void guardPart(PartId part, Presence presence);
  LinearSum intern(const Quantity& quantity);
  std::optional<int64_t> evaluate(const LinearSum& sum, size_t sample) const;
  bool collectParts(const LinearSum& sum, std::vector<PartId>& parts) const;
  bool hasFloorOfZero(const LinearSum& sum) const;
  bool add(const Condition& condition);

  DeviceRule device_ = DeviceRule::Any;
  bool usesDevice_ = false;
  std::vector<Part> parts_{1};
  std::map<std::tuple<PartId, int64_t, std::optional<std::string>>, PartId> partIds_;
  std::vector<Quantity> quantities_;
  std::map<std::pair<bool, Measure>, size_t> quantityIds_;
  std::vector<Condition> conditions_;
  Knowledge knowledge_;
  size_t revision_ = 0;
  int attempts_ = 0;
  std::vector<std::function<void()>> undo_;
};

}  // namespace recfuse
