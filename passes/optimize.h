// Rewrites a TorchScript module. Part of librecfuse_rewrite.so.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <functional>
#include <string_view>

#include "passes/report.h"

namespace recfuse {

// The arguments of one call of forward, without `self`.
using Request = std::vector<c10::IValue>;

struct OptimizeOptions {
  // They let the fast path rely on ranks, dtypes, keys and list lengths, behind a guard. The result
  // is right for every request, with samples or without.
  std::vector<Request> samples;
  // Emit no op of ours, for a server that cannot load a plugin.
  bool stockOps = false;
  // Names from passNames(). If `passes` is not empty, only those run.
  std::vector<std::string> passes;
  std::vector<std::string> skip;
  // Called as each long step begins.
  std::function<void(std::string_view)> onStep;
  // Attributes such as "head.temperature", which a host will set. The fast path reads them.
  std::vector<std::string> preserve;
  // Leave out the passes that may round in another way than the original.
  bool exact = false;
  // Of the layers that gain by it, and keep to the tolerance. See docs/precision.md.
  Precision precision = Precision::Float32;
  // The most that a result may change on the samples. By default, 15% of that result's spread.
  std::optional<double> tolerance;
};

struct Optimized {
  torch::jit::Module module;
  Report report;
};

// Returns a module with the same methods, attributes and answers, and leaves `module` as it was. A
// module in training mode is put in eval mode. The two share their weights, unless a method writes
// to one. The result follows changes of its weights; see docs/weights.md.
//
// A module that is already rewritten, or that cannot be, comes back itself, with a remark.
// Raises recfuse::Error for an unknown pass or attribute, options that contradict each other, or a
// module that is not on the CPU.
//
//   auto [fast, report] = recfuse::optimize(torch::jit::load("model.pt"));
//   fast.save("fast.pt");
RECFUSE_API Optimized optimize(const torch::jit::Module& module,
                               const OptimizeOptions& options = {});

RECFUSE_API bool isRewritten(const torch::jit::Module& module);

// Whether it was rewritten with `exact`. The saved file keeps that.
RECFUSE_API bool isExact(const torch::jit::Module& module);

// "float32", "bfloat16" or "int8". Raises recfuse::Error for another name.
RECFUSE_API Precision parsePrecision(std::string_view name);

// In the order in which they run.
RECFUSE_API std::vector<std::string> passNames();

}  // namespace recfuse
