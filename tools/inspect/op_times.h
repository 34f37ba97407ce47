// Which nodes a request runs, and where its time goes.
#pragma once

#include "runtime/predictor.h"

namespace recfuse {

struct OpTime {
  double microseconds = 0;
  double runs = 0;
  // "out variant", "native", "fallback" or "interpreter".
  std::string mode;
};

// By op kind, as means over the requests.
using OpTimes = std::map<std::string, OpTime>;

// Runs the saved graph as it stands, node by node.
OpTimes timeInInterpreter(const torch::jit::Module& module, const std::vector<Request>& requests,
                          int rounds, c10::Device device);

OpTimes timeInStaticRuntime(const Predictor& predictor, const std::vector<Request>& requests,
                            int rounds);

}  // namespace recfuse
