// What one model keeps for one plan: programs, their schedules, and packed weights.
#pragma once

#include <atomic>
#include <map>
#include <shared_mutex>

#include "ops/core/model_cache.h"
#include "ops/cpu/simd.h"
#include "ops/rows/cpu/schedule/schedule.h"
#include "ops/rows/cpu/sequences/item_codes.h"
#include "ops/rows/import/rows_plan.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

struct ReadyProgram {
  std::shared_ptr<const Program> program;
  Schedule schedule;
  // The sources that it was made for, with meta tensors for those of the request.
  std::vector<c10::IValue> outline;
  std::vector<at::Tensor> packs;
  std::vector<char*> packData;
  int64_t offsets = 0;  // in its steps, which is most of its memory
  cpu::Simd simd = cpu::simd();
  mutable std::atomic<uint64_t> lastUse = 0;
};

class ProgramCache final : public ModelCache::Part {
 public:
  struct Found {
    std::shared_ptr<const ReadyProgram> ready;
    std::string whyNot;
  };

  explicit ProgramCache(std::shared_ptr<const RowsPlan> plan) : plan_(std::move(plan)) {}

  // Leaves the binding matched to what it finds.
  Found get(SourceValues values, Binding& binding);
  ItemCodes& itemCodes() const { return *itemCodes_; }

  // Programs go, since their proofs rest on the weights. Packs of the other weights stay.
  std::shared_ptr<Part> after(const std::vector<bool>& changed) override;
  void restore(const std::vector<at::Tensor>& weights) override;

 private:
  struct Known {
    std::shared_ptr<const Program> program;
    std::vector<std::shared_ptr<const ReadyProgram>> schedules;
  };
  struct Packed {
    at::Tensor tensor;
    // Which of the model's weights it is made of.
    std::vector<size_t> entries;
    // Or which of torch's quantized layers, whose address is in its key.
    c10::IValue layer;
  };
  struct Refusal {
    std::string reason;
    int usesLeft;
  };

  // The oldest that fits, so that a request always meets the same.
  Known* match(SourceValues values, Binding& binding);
  std::shared_ptr<const ReadyProgram> scheduleIn(const Known& known, const Binding& binding) const;
  Known& addProgram(const std::vector<c10::IValue>& values);
  Known& compileFor(SourceValues values, Binding& binding);
  std::shared_ptr<const ReadyProgram> prepare(SourceValues values, Binding& binding);
  const at::Tensor& packed(const Pack& pack, SourceValues values);
  void evict();

  std::shared_ptr<const RowsPlan> plan_;
  std::shared_ptr<ItemCodes> itemCodes_ = std::make_shared<ItemCodes>();
  // The outlines of the schedules that after() dropped.
  std::vector<std::vector<c10::IValue>> dropped_;

  // Only a thread that has `making_` changes anything, and it takes `reading_` just for that.
  std::mutex making_;
  std::shared_mutex reading_;
  std::vector<Known> programs_;
  uint64_t clock_ = 0;
  bool isFirst_ = true;
  // The first of the programs, if it is for the samples.
  const Program* usual_ = nullptr;
  std::map<std::string, Packed> packs_;
  std::map<std::string, Refusal> refusals_;
};

}  // namespace recfuse::rows
