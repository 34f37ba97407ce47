// Makes one version of one method: specialize, check what that took for granted, then fuse.
#pragma once

#include "passes/fusions/rewriter.h"
#include "passes/optimize.h"
#include "passes/specializer/specializer.h"

namespace recfuse {

struct Version {
  std::shared_ptr<Graph> graph;
  // Empty if the version is right for every request.
  std::optional<Assumptions::Guard> guard;
  std::vector<Remark> remarks;
  std::vector<std::string> programs;
  std::vector<Layer> layers;
  // With stock ops, the weights that it reads by name.
  std::vector<at::Tensor> weights;
};

// What all the versions of all the methods share.
struct SharedParts {
  ModuleState& state;
  ConstantPool& constants;
  Recipes& recipes;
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
  Version run(Graph& source, const std::vector<Request>& samples, const Rounding& rounding,
              DeviceRule device, const SharedParts& shared) const;

  // Notes what the method could write to on any request, and makes nothing.
  void findWrites(Graph& source, const SharedParts& shared) const;

  // The specialized graph with nothing fused, and with its labels.
  Specialized survey(Graph& source, const std::vector<Request>& samples,
                     const SharedParts& shared) const;

  bool dropsProfilerRanges() const;

 private:
  using Finish = std::function<void(const Specialized&, Facts&, Remarks&)>;

  bool runs(std::string_view pass) const;
  // Calls `finish` once the specializer's beliefs have all held.
  void specialize(Graph& source, const std::vector<Request>& samples, DeviceRule device,
                  const SharedParts& shared, const Finish& finish,
                  bool labelsTensors = false) const;

  const OptimizeOptions& options_;
};

}  // namespace recfuse
