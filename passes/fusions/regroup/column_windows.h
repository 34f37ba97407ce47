// Traces a tensor back through slices, casts and broadcasts, to the columns that it shows.
#pragma once

#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {

struct ColumnWindow {
  RegroupSource source;
  int64_t column = 0;
  // Empty if the window is the whole of a source of unknown width.
  std::optional<int64_t> width;
  std::vector<Node*> through;

  // Fails if the window is known to have another width. Otherwise the op will check it.
  bool require(int64_t columns, bool exact);
};

// The source will be read at `reader`.
ColumnWindow traceColumns(Value* tensor, Node* reader, Rewriter& rewriter);

}  // namespace recfuse
