// The ways to run a model, and the race between them.
#pragma once

#include "tools/inspect/profile.h"

namespace recfuse {

struct Contender {
  // Such as "frozen", "optimize_for_inference" or "rewritten".
  std::string form;
  Predictor predictor;
  std::vector<Request> requests;
  // By request.
  std::vector<std::vector<double>> times;

  std::string engine() const;
  double median(size_t request) const;
  double sumOfMedians() const;
};

// Those that run every request, warmed up. Raises Error if not even the plainest does.
std::vector<Contender> contendersFor(const NamedModule& model, const std::vector<Request>& requests,
                                     const ProfileOptions& options);

// Fills in the times of each model's contenders, which take turns. Returns the share of that time
// for which this thread had a core.
double race(std::vector<std::vector<Contender>>& models, const ProfileOptions& options);

}  // namespace recfuse
