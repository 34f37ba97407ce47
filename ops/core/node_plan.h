// The plan of a node in a graph, which is its first input.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <unordered_map>

namespace recfuse {

// Null if there is no node, or its plan is no constant.
inline const std::string* constantPlan(const torch::jit::Node* node) {
  if (node == nullptr) return nullptr;
  const torch::jit::Node* producer = node->input(0)->node();
  return producer->kind() == c10::prim::Constant ? &producer->s(c10::attr::value) : nullptr;
}

// The interpreter shares one operation among all the nodes of a name, so the plan must be looked up
// on each call. A graph passes the same string object every time, which saves reading its text.
template <class Parsed, class Parse>
const Parsed& parsedPlan(const c10::IValue& plan, const void* op, const Parse& parse) {
  constexpr size_t kMaxPlans = 4096;
  struct Entry {
    c10::IValue plan;  // keeps the address from being used again
    const void* op = nullptr;
    std::shared_ptr<const Parsed> parsed;
  };
  static thread_local std::unordered_map<const void*, Entry> entries;
  if (entries.size() > kMaxPlans) entries.clear();
  Entry& entry = entries[plan.internalToPointer()];
  if (entry.op != op) entry = {plan, op, parse(plan.toStringRef())};
  return *entry.parsed;
}

}  // namespace recfuse
