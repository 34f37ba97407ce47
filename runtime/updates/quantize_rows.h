#pragma once

#include "runtime/updates/find_tables.h"

namespace recfuse {

// The bytes that a new export of these floats would hold, by the ops that the exporter calls.
at::Tensor quantizeRows(const Table& table, const at::Tensor& floats);

// torch.ao's object keeps the scale and the zero point of each row a second time, and saves those.
// Returns what writes them.
std::function<void()> followPackedRows(const c10::IValue& object, const Table& table,
                                       const at::Tensor& rows, const at::Tensor& floats);

}  // namespace recfuse
