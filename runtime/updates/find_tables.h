// Finds the tables in a model's original code, with all that it takes to write to them.
#pragma once

#include <functional>

#include "ops/core/kernel_types.h"
#include "runtime/tables.h"

namespace recfuse {

struct Table : TableInfo {
  enum class Format : uint8_t {
    Floats,
    TorchRec,  // a part of one buffer of bytes, with the scale and the bias before each row
    Rowwise,   // a matrix of bytes, with them after each row
    Packed,    // the same, inside an object of torch.ao
  };
  Format format = Format::Floats;
  Number rowType = Number::Other;
  // The attribute names, indices and keys that lead to its tensor or object. Empty for a constant.
  std::vector<c10::IValue> path;
  int64_t start = 0;  // in bytes
  int64_t rowBytes = 0;
  // As in its TorchRec config.
  std::string shortName;
  // For a pruned table: the row of each id, or -1. Raises Error for an id that it never had.
  std::function<at::Tensor(const at::Tensor&)> rowsOfIds;
  // Why it takes no rows. Empty if it does.
  std::string obstacle;
};

std::vector<Table> findTables(const torch::jit::Module& module);

// None if the module no longer has it.
c10::IValue valueAt(const torch::jit::Module& module, c10::ArrayRef<c10::IValue> path);

}  // namespace recfuse
