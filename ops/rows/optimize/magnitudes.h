// Proves how large the elements of a value can be.
//
// A weight of 0 hides no NaN, and a mask of -10000 hides no score of 10000. So what is skipped must
// be known to be small without being computed. That follows from the weights that cannot change
// under the program, and from a limit on what comes in, which each request is checked against.
#pragma once

#include <map>

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

// A score this low is taken for hidden.
inline constexpr double kHiddenScore = -256;

// Measures each weight once, for all the limits that are tried.
class WeightSizes {
 public:
  explicit WeightSizes(const OptimizeSettings& settings) : settings(settings) {}

  // The largest sum of magnitudes, and the largest Euclidean norm, among the outputs.
  std::pair<double, double> normsOf(ValueId product, const WeightMatrix& matrix);

  const OptimizeSettings& settings;

 private:
  std::map<ValueId, std::pair<double, double>> norms_;
};

Interval intervalOf(const at::Tensor& tensor);

class Magnitudes {
 public:
  using Lookup = std::function<Interval(ValueId)>;

  // With an infinite limit, nothing is known of what comes in.
  Magnitudes(const Program& program, WeightSizes& weights, double limit)
      : program_(program), weights_(weights), limit_(limit), known_(program.size()) {}

  Interval of(ValueId id) { return boundsOf(id).elements; }
  // For some of its elements, whose inputs are known to be as `input` says.
  Interval given(ValueId id, const Lookup& input);

  // Of some keys of an attention: their highest score, if they are proven to have a weight of 0.
  enum class Keys : uint8_t { Any, Later, Same };
  std::optional<float> hides(ValueId attention, Keys keys, const Lookup& input);
  // Of some queries of an attention: the 0 or the NaN that they give, if they see no key.
  std::optional<float> ofBlindQueries(ValueId attention, const Lookup& input);

  // What the results so far rest on: the values that must keep to the limit, and weights.
  std::set<ValueId> limited;
  std::set<int> reliedOn;

 private:
  struct Bounds {
    Interval elements;
    // Euclidean, along the last axis. A layer norm makes it less than the elements would allow.
    double norm;
  };

  const Bounds& boundsOf(ValueId id);
  double normOf(ValueId id, const Interval& elements);
  Interval derive(ValueId id);
  Interval incoming(ValueId id);
  std::optional<Interval> ofWeight(int source);
  Interval ofProduct(ValueId id, const op::Product& product, const Lookup& input);
  Interval normalized(const Interval& interval, const Statistics& statistics);
  Interval ofAttention(ValueId id);
  bool hidesAllFromFirst(ValueId attention);
  // Of each node. `shares` takes the scores of a softmax, and whether it is a safe one.
  std::vector<Interval> ofNodes(ValueId attention, Keys keys, const Lookup& input,
                                const std::function<Interval(const Interval&, bool)>& shares);
  // As `input` says for the operands that have that axis from the end, and else for all elements.
  Lookup along(int fromEnd, const Lookup& input);
  double mostOf(const Axis& axis) const;

  const Program& program_;
  WeightSizes& weights_;
  double limit_;
  std::vector<std::optional<Bounds>> known_;
};

}  // namespace recfuse::rows
