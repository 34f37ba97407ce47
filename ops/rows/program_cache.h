// What one model keeps for one plan: programs, their schedules, and packed weights.
#pragma once

#include <atomic>
#include <map>
#include <shared_mutex>

#include "ops/cpu/simd.h"
#include "ops/rows/cpu/schedule/schedule.h"
#include "ops/rows/cpu/sequences/item_codes.h"
#include "ops/rows/import/rows_plan.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

struct ReadyProgram {
  std::shared_ptr<const Program> program;
  Schedule schedule;
  std::vector<at::Tensor> packs;
  std::vector<char*> packData;
  int64_t offsets = 0;  // in its steps, which is most of its memory
  cpu::Simd simd = cpu::simd();
  mutable std::atomic<uint64_t> lastUse = 0;
};

class ProgramCache {
 public:
  struct Found {
    std::shared_ptr<const ReadyProgram> ready;
    std::string whyNot;
  };

  // Leaves the binding matched to what it finds.
  Found get(const RowsPlan& plan, SourceValues values, Binding& binding);

  ItemCodes itemCodes;

 private:
  struct Known {
    std::shared_ptr<const Program> program;
    std::vector<std::shared_ptr<const ReadyProgram>> schedules;
  };
  struct Refusal {
    std::string reason;
    int usesLeft;
  };

  // The oldest that fits, so that a request always meets the same.
  Known* match(SourceValues values, Binding& binding);
  std::shared_ptr<const ReadyProgram> scheduleIn(const Known& known, const Binding& binding) const;
  Known& addProgram(const RowsPlan& plan, const std::vector<c10::IValue>& values);
  Known& compileFor(const RowsPlan& plan, SourceValues values, Binding& binding);
  std::shared_ptr<const ReadyProgram> prepare(const RowsPlan& plan, SourceValues values,
                                              Binding& binding);
  void evict();

  // Only a thread that has `making_` changes anything, and it takes `reading_` just for that.
  std::mutex making_;
  std::shared_mutex reading_;
  std::vector<Known> programs_;
  uint64_t clock_ = 0;
  bool isFirst_ = true;
  // The first of the programs, if it is for the samples.
  const Program* usual_ = nullptr;
  std::map<std::string, at::Tensor> packs_;
  std::map<std::string, Refusal> refusals_;
};

}  // namespace recfuse::rows
