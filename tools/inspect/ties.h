// Lets the calls that rank, such as topk, break their ties as another model did. Noise alone would
// swap two items, but seldom hit on one order of many.
#pragma once

#include "runtime/compare/interception.h"

namespace recfuse {

// Those of one request.
class Ties {
 public:
  // Notes ids that the other model may have picked. A wrong guess does no harm.
  void guess(const at::Tensor& ids);
  // Runs the other model's ops, and suggests what they pick.
  OpHandler listening();
  // Runs the ops, and keeps the scores of their own picks and of the suggested ones.
  OpHandler recording();
  // Runs the ops by `noisy`. A suggested id then takes the place of the recorded one, if in this
  // run or an earlier one the noise in their two scores was as large as the gap between them.
  OpHandler steering(OpHandler noisy);

 private:
  // All have the shape of the ids, with the ranked dimension kept.
  struct Choice {
    at::Tensor own;
    at::Tensor suggested;
    // The score of the first, less that of the second.
    at::Tensor lead;
    at::Tensor tied;
    // The rows in which the suggestion has an id twice, which no tie explains.
    at::Tensor repeats;
    // It is known to be the other model's, from like scores. So noise need try no third order.
    bool isCertain = false;
  };

  std::vector<at::Tensor> overheard_;
  std::vector<at::Tensor> guesses_;
  // In the order of the calls. Empty for one that no suggestion fits.
  std::vector<std::optional<Choice>> choices_;
};

}  // namespace recfuse
