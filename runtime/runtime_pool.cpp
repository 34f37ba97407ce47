#include "runtime/runtime_pool.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <algorithm>

namespace recfuse {
namespace {

// Bounds the memory that clients with ever new dtypes could pin.
constexpr size_t kMaxIdleRuntimes = 256;

size_t signatureOf(const c10::IValue& value) {
  // A tensor of no dimensions takes part in type promotion differently.
  if (value.isTensor())
    return static_cast<size_t>(value.toTensor().scalar_type()) * 2 +
           (value.toTensor().dim() == 0 ? 3 : 2);
  if (value.isGenericDict()) {
    // Most entries are like the first, and their keys need not be hashed.
    size_t signature = 0;
    size_t first = 0;
    for (const auto& entry : value.toGenericDict()) {
      const size_t each = signatureOf(entry.value());
      if (first == 0) first = each;
      if (each != first)
        signature += c10::hash_combine(c10::IValue::hash(entry.key()), each) * (each | 1);
    }
    return c10::hash_combine(signature, first);
  }
  c10::ArrayRef<c10::IValue> items;
  if (value.isList()) items = value.toListRef();
  if (value.isTuple()) items = value.toTupleRef().elements().asArrayRef();
  if (value.isObject()) items = value.toObjectRef().slots();
  size_t signature = value.isDouble() ? 1 : 0;
  for (const c10::IValue& item : items) {
    if (!item.isString() && !item.isInt())
      signature = c10::hash_combine(signature, signatureOf(item));
  }
  return signature;
}

}  // namespace

RuntimePool::RuntimePool(const std::shared_ptr<torch::jit::Graph>& graph) : module_(graph) {}

c10::IValue RuntimePool::run(const torch::jit::Stack& inputs) {
  size_t signature = 0;
  for (const c10::IValue& argument : c10::ArrayRef(inputs).slice(1))
    signature = c10::hash_combine(signature, signatureOf(argument));
  auto runtime = take(signature);
  const auto release = c10::make_scope_exit([&] { giveBack({signature, std::move(runtime)}); });
  return (*runtime)(inputs);
}

std::unique_ptr<torch::jit::StaticRuntime> RuntimePool::take(size_t signature) {
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(idle_.rbegin(), idle_.rend(), signature, &Idle::signature);
    if (found != idle_.rend()) {
      auto runtime = std::move(found->runtime);
      idle_.erase(std::next(found).base());
      return runtime;
    }
  }
  return std::make_unique<torch::jit::StaticRuntime>(module_);
}

void RuntimePool::giveBack(Idle idle) {
  const std::scoped_lock lock(mutex_);
  if (idle_.size() >= kMaxIdleRuntimes) idle_.erase(idle_.begin());
  idle_.push_back(std::move(idle));
}

}  // namespace recfuse
