// Makes one version of one method: specialize, check what that took for granted, then fuse.
#pragma once

#include "passes/fusions/rewriter.h"
#include "passes/optimize.h"

namespace recfuse {

struct Version {
  std::shared_ptr<Graph> graph;
  // Empty if the version is right for every request.
  std::optional<Assumptions::Guard> guard;
  std::vector<Remark> remarks;
};

// Some of the module's state turned out to change. Everything made so far is void.
struct TrustWithdrawn : std::exception {};

class Pipeline {
 public:
  // Raises Error for an unknown pass.
  explicit Pipeline(const OptimizeOptions& options);

  // The method as torch runs it: inlined, and without the code that torch itself would drop.
  std::shared_ptr<Graph> prepare(const jit::Method& method, Remarks& remarks) const;

  // With DeviceRule::Any, nothing is assumed.
  Version run(Graph& source, const std::vector<Request>& samples, DeviceRule device,
              ModuleState& state, ConstantPool& constants) const;

 private:
  bool runs(std::string_view pass) const;

  const OptimizeOptions& options_;
};

}  // namespace recfuse
