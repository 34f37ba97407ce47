// Which of Static Runtime's own kernels are known to give the interpreter's answer, or to raise.
#pragma once

#include "passes/ir/graph.h"

namespace recfuse {

// Such as "aten::clamp.Tensor".
std::string overloadOf(const Node* node);

bool hasUnvettedKernel(const Node* node);

// Has Static Runtime call the interpreter's kernel wherever its own may round in another way.
void keepInterpretersBits(Graph& graph);

}  // namespace recfuse
