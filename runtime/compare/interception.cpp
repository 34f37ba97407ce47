#include "runtime/compare/interception.h"

#include <torch/library.h>

#include "passes/rules/rule.h"

namespace recfuse {
namespace {

// torch's key for a mode of a test's own. It comes before an op is taken apart into others.
constexpr c10::DispatchKey kInterceptionKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local const OpHandler* currentHandler = nullptr;

void intercept(const c10::OperatorHandle& op, jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kInterceptionKey);
  // torch hands the key on to the threads that it starts.
  if (currentHandler == nullptr) return op.callBoxed(stack);
  jit::Stack own = jit::pop(*stack, op.schema().arguments().size());
  (*currentHandler)(op, own);
  std::ranges::move(own, std::back_inserter(*stack));
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

}  // namespace

Interception::Interception(OpHandler handler)
    : handler_(std::move(handler)),
      outer_(std::exchange(currentHandler, &handler_)),
      key_(kInterceptionKey) {}

Interception::~Interception() { currentHandler = outer_; }

bool hasTrait(const c10::OperatorHandle& op, Traits anyOf) {
  return hasTrait(c10::Symbol::fromQualString(op.schema().name()), anyOf);
}

IValue argument(const c10::OperatorHandle& op, const jit::Stack& arguments, std::string_view name) {
  const auto index = op.schema().argumentIndexWithName(name);
  return index ? arguments.at(*index) : IValue();
}

}  // namespace recfuse
