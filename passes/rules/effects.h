// What one node can do besides computing its outputs.
#pragma once

#include "passes/ir/graph.h"

namespace recfuse {

// Whether the node's schema tells the truth about it. Other ops may write to all that they are
// given.
bool isTrusted(const Node* node);

bool writesTo(Node* node, size_t input);
// A write that may also change the tensor's sizes or strides.
bool reshapes(Node* node, size_t input);
// The outputs may share memory with this input, or hold parts of it.
bool mayReturnPartOf(Node* node, size_t input);
// For a container: the node neither changes it, keeps it nor returns it.
bool onlyReads(Node* node, size_t input);
// The result depends on the input's strides, address or identity.
bool readsLayout(const Node* node);

// Prints, raises, writes to an input, or does something unknown. Blocks are not looked into.
bool hasEffect(Node* node);
// Equal inputs give equal outputs, here and on the server.
bool isRepeatable(Node* node);

}  // namespace recfuse
