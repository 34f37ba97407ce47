#pragma once

#include "ops/rows/cpu/schedule/schedule.h"
#include "ops/rows/cpu/sequences/item_codes.h"
#include "ops/rows/cpu/step_timer.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

struct Execution {
  const Program& program;
  const Schedule& schedule;
  const Binding& binding;
  // One for each of the schedule's. A rounded matrix may be null.
  c10::ArrayRef<char*> packs;
  // Each has its batch first, and then its history.
  c10::ArrayRef<char*> outputs;
  ItemCodes& itemCodes;
  // A lone row is summed like any other, since a rounded product would magnify its last bits.
  bool sumsAlike;
  StepTimes* times = nullptr;
};

// What is computed once runs on the caller's thread, and then each batch in tiles.
Obstacle execute(const Execution& execution);

}  // namespace recfuse::rows
