// The embedding tables of a model. Part of librecfuse_rewrite.so.
#pragma once

#include "passes/optimize.h"

namespace recfuse {

struct TableInfo {
  // As in training, such as "sparse.embedding_bags.user_id.weight". If the export lost that, its
  // first feature.
  std::string name;
  int64_t rows = 0;
  int64_t width = 0;
  // Of its rows, such as "float32", "int8" or "int4".
  std::string dtype;
  // Those that read it, as far as the code names them.
  std::vector<std::string> features;
};

// The tables that forward looks up, whether or not the module is rewritten.
RECFUSE_API std::vector<TableInfo> tablesOf(const torch::jit::Module& module);

}  // namespace recfuse
