// What one node can do besides computing its outputs, by its rule and its schema.
#pragma once

#include "passes/rules/rule.h"

namespace recfuse {

// Whether the op has a rule.
inline bool isTrusted(const Node* node) { return ruleOf(node) != nullptr; }

bool writesTo(Node* node, size_t input);
// A write to the tensors in a list, and not to the list.
bool writesToItems(Node* node, size_t input);
// A write that may also change the tensor's sizes or strides.
bool reshapes(Node* node, size_t input);
// The outputs may share memory with this input, or hold parts of it.
bool mayReturnPartOf(Node* node, size_t input);
// For a container: the node neither changes it, keeps it nor returns it.
bool onlyReads(Node* node, size_t input);
// The result depends on the input's strides, address or identity.
bool readsLayout(const Node* node);

// Unlike torch's own test, it knows that a dropout of 0, or outside training, draws nothing.
bool drawsRandom(Node* node);
// Prints, raises, writes to an input, or does something unknown. Blocks are not looked into.
bool hasEffect(Node* node);
// Equal inputs give equal outputs, here and on the server.
bool isRepeatable(Node* node);

// The op that made a list, if nothing can have changed the list before `reader`. Else null.
Node* makerOfList(Value* list, Node* reader);

// For a piece of `a, b = op(...)`: that op, on the same terms.
Node* unpackedFrom(Value* piece);

// The length of a list that the call takes.
std::optional<int64_t> lengthAt(const Call& call, Value* list);

}  // namespace recfuse
