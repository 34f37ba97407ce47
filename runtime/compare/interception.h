// Puts a function in the place of each op that this thread calls through torch's dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>

#include "ops/export.h"

namespace recfuse {

// It gets just the op's arguments, and leaves its results. Its own calls are not intercepted, nor
// are those that the op makes.
using OpHandler = std::function<void(const c10::OperatorHandle& op, torch::jit::Stack& stack)>;

class Interception {
 public:
  explicit Interception(OpHandler handler);
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception();

 private:
  OpHandler handler_;
  const OpHandler* outer_;
  c10::impl::IncludeDispatchKeyGuard key_;
};

RECFUSE_API bool hasTrait(const c10::OperatorHandle& op, uint32_t anyOf);

// The argument that the op's schema calls `name`, or None.
RECFUSE_API c10::IValue argument(const c10::OperatorHandle& op, const torch::jit::Stack& arguments,
                                 std::string_view name);

}  // namespace recfuse
