// What a request runs that misses the guards: the original's own code, as a method of its own.
#pragma once

#include "passes/analysis/module_state.h"
#include "passes/ir/constant_pool.h"

namespace recfuse {

inline constexpr std::string_view kGeneralPathPrefix = "recfuse_general_";

// A copy of the method's graph. It calls the submodules as before, and so stays small, but for two
// kinds of callee that are inlined. Their tensor constants join the pool, so as to be saved once.
// With `dropsRanges`, their profiler ranges go, which Static Runtime would refuse.
std::shared_ptr<Graph> generalPathOf(const jit::Method& method, ModuleState& state,
                                     ConstantPool& constants, bool dropsRanges);

}  // namespace recfuse
