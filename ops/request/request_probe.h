// Looks into a request. The guard op and the rewriter, which asks the samples, share it.
#pragma once

#include <ATen/core/ivalue.h>

#include "ops/core/content_cache.h"
#include "ops/request/dict_reader.h"
#include "ops/request/request_plan.h"

namespace recfuse {

// The item of a dict under a string `key`, or else of a list or tuple at `index`.
std::optional<c10::IValue> findItem(const c10::IValue& parent, const c10::IValue& key,
                                    int64_t index);

// `operands` are the values of the measure's own. Empty if `part` has no such measure.
std::optional<int64_t> takeMeasure(const Measure& measure, const c10::IValue& part,
                                   c10::ArrayRef<int64_t> operands);

// Whether a tensor that is moved to `named` stays where it is, on `device`.
bool namesDevice(const c10::IValue& named, c10::Device device);

// As Python's //, for a positive divisor.
inline int64_t floorDivide(int64_t dividend, int64_t divisor) {
  return dividend / divisor - (dividend % divisor < 0 ? 1 : 0);
}

class RequestMatcher {
 public:
  explicit RequestMatcher(RequestPlan plan);
  bool matches(c10::Device modelDevice, const c10::IValue& arguments) const {
    return isFor(modelDevice) && !firstMiss(modelDevice, arguments);
  }
  bool isFor(c10::Device modelDevice) const;
  // The first check that fails, as a line of guardInWords(). Empty if none does.
  std::optional<size_t> firstMiss(c10::Device modelDevice, const c10::IValue& arguments) const;
  std::shared_ptr<const std::string> reasonFor(size_t miss, const c10::IValue& arguments) const;

 private:
  bool partMatches(const RequestPart& part, const c10::IValue& value, c10::Device device) const;
  std::optional<size_t> firstMissOfSizes(c10::ArrayRef<const c10::IValue*> parts) const;

  // The parts that one part holds under keys.
  struct Fields {
    DictReader reader;
    std::vector<size_t> parts;
  };

  RequestPlan plan_;
  std::vector<std::unique_ptr<const Fields>> fields_;
  mutable ContentCache<std::string> reasons_{256};
};

}  // namespace recfuse
