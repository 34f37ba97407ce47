#include "ops/rows/program_cache.h"

#include <ATen/ops/empty_strided.h>

#include "ops/core/tensors.h"
#include "ops/rows/compile.h"
#include "ops/rows/cpu/packs.h"

namespace recfuse::rows {
namespace {

constexpr size_t kMostSchedules = 64;
constexpr size_t kFewestSchedules = 4;
constexpr int64_t kMostOffsets = int64_t{1} << 22;
// Requests that have no program must not each pay for the attempt.
constexpr int kUsesOfRefusal = 256;

// The same for requests that are likely to be declined alike.
std::string kindOf(SourceValues values) {
  PlanWriter kind(0);
  for (const c10::IValue* value : values) {
    if (value->isInt()) kind.integer(std::clamp<int64_t>(value->toInt(), -1, 2));
    if (!value->isTensor()) continue;
    const at::Tensor& tensor = value->toTensor();
    kind.choice(tensor.scalar_type())
        .integer(static_cast<int64_t>(layoutOf(tensor)))
        .integer(tensor.dim());
    for (const int64_t size : tensor.sizes()) kind.integer(std::min<int64_t>(size, 2));
  }
  return kind.str();
}

const char* whyNotPlain(SourceValues values) {
  for (const c10::IValue* value : values) {
    if (!value->isTensor() || isPlain(value->toTensor(), c10::kCPU)) continue;
    return needsGradient(value->toTensor()) ? "a tensor needs gradients"
                                            : "a tensor is not dense, or not on the CPU";
  }
  return nullptr;
}

at::Tensor emptyOn(c10::Device device, const at::Tensor& like) {
  return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
}

std::vector<c10::IValue> outlineOf(const RowsPlan& plan, SourceValues values) {
  std::vector<c10::IValue> outline(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (plan.sources[i].isWeight()) continue;
    const bool isOwn = plan.sources[i].kind == Source::Kind::Integers;
    outline[i] =
        values[i]->isTensor() && !isOwn ? emptyOn(c10::kMeta, values[i]->toTensor()) : *values[i];
  }
  return outline;
}

}  // namespace

ProgramCache::Known* ProgramCache::match(SourceValues values, Binding& binding) {
  const auto found = std::ranges::find_if(programs_, [&](const Known& known) {
    return binding.match(known.program->signature, values);
  });
  return found != programs_.end() ? &*found : nullptr;
}

std::shared_ptr<const ReadyProgram> ProgramCache::scheduleIn(const Known& known,
                                                             const Binding& binding) const {
  for (const auto& ready : known.schedules) {
    if (!ready->schedule.holdsFor(binding.variables) || ready->simd != cpu::simd()) continue;
    if (ready->lastUse.load(std::memory_order_relaxed) != clock_) ready->lastUse = clock_;
    return ready;
  }
  return nullptr;
}

ProgramCache::Known& ProgramCache::addProgram(const std::vector<c10::IValue>& values) {
  auto program = std::make_shared<const Program>(compile(*plan_, values).program);
  const std::scoped_lock lock(reading_);
  return programs_.emplace_back(std::move(program));
}

ProgramCache::Known& ProgramCache::compileFor(SourceValues values, Binding& binding) {
  const auto hasSample = [](const Source& source) { return !source.sample.isNone(); };
  if (std::exchange(isFirst_, false) && std::ranges::any_of(plan_->sources, hasSample)) {
    std::vector<c10::IValue> samples;
    for (const Source& source : plan_->sources)
      samples.push_back(hasSample(source) ? source.sample : *values[samples.size()]);
    try {
      usual_ = addProgram(samples).program.get();
    } catch (const Declined&) {  // NOLINT(bugprone-empty-catch): the request may have a program of
                                 // its own
    }
  }
  if (Known* known = match(values, binding)) return *known;
  Known& known = addProgram(c10::fmap(values, [](const c10::IValue* value) { return *value; }));
  TORCH_INTERNAL_ASSERT(binding.match(known.program->signature, values),
                        "a program does not fit its own request");
  return known;
}

std::shared_ptr<const ReadyProgram> ProgramCache::prepare(SourceValues values, Binding& binding) {
  const TwinModes modes;
  Known& known = compileFor(values, binding);
  if (auto ready = scheduleIn(known, binding)) return ready;
  const auto ready = std::make_shared<ReadyProgram>(
      known.program, makeSchedule(*known.program, binding.variables), outlineOf(*plan_, values));
  const auto isNoWeight = [&](int source) {
    return source == kNone || !plan_->sources[source].isWeight();
  };
  require(plan_->cache > 0 || std::ranges::all_of(packedBy(*known.program), isNoWeight),
          "it has no cache for its weights");
  for (const Pack& pack : ready->schedule.packs) {
    const at::Tensor& tensor = ready->packs.emplace_back(packed(pack, values));
    ready->packData.push_back(tensor.defined() ? bytesOf(tensor) : nullptr);
  }
  for (const Stage& stage : ready->schedule.stages) {
    stage.forEachStep([&](const Step& step) {
      for (const Reference& operand : step.operands) ready->offsets += std::ssize(operand.offsets);
    });
  }
  const std::scoped_lock lock(reading_);
  ready->lastUse = ++clock_;
  return known.schedules.emplace_back(ready);
}

const at::Tensor& ProgramCache::packed(const Pack& pack, SourceValues values) {
  Packed& known = packs_[keyOf(pack, values)];
  if (known.tensor.defined()) return known.tensor;
  known = {makePack(pack, *plan_, values)};
  for (const int source : sourcesOf(pack)) {
    if (source == kNone) continue;
    const Source& own = plan_->sources[source];
    own.isWeight() ? known.entries.push_back(own.index) : void(known.layer = *values[source]);
  }
  return known.tensor;
}

std::shared_ptr<ModelCache::Part> ProgramCache::after(const std::vector<bool>& changed) {
  const std::scoped_lock lock(making_);
  const auto next = std::make_shared<ProgramCache>(plan_);
  next->itemCodes_ = itemCodes_;
  for (const auto& [key, pack] : packs_) {
    if (std::ranges::none_of(pack.entries, [&](size_t entry) { return changed[entry]; }))
      next->packs_[key] = pack;
  }
  for (const Known& known : programs_) {
    for (const auto& ready : known.schedules) next->dropped_.push_back(ready->outline);
  }
  return next;
}

void ProgramCache::restore(const std::vector<at::Tensor>& weights) {
  const std::scoped_lock lock(making_);
  for (std::vector<c10::IValue>& values : std::exchange(dropped_, {})) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (plan_->sources[i].isWeight()) values[i] = weights[plan_->sources[i].index];
      if (values[i].isTensor() && values[i].toTensor().is_meta())
        values[i] = emptyOn(c10::kCPU, values[i].toTensor());
    }
    try {
      Binding binding;
      prepare(c10::fmap(values, [](const c10::IValue& value) { return &value; }), binding);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a request will say why
    }
  }
  evict();
}

void ProgramCache::evict() {
  const std::scoped_lock lock(reading_);
  std::vector<const ReadyProgram*> all;
  for (const Known& known : programs_) {
    for (const auto& ready : known.schedules) all.push_back(ready.get());
  }
  std::ranges::sort(all, std::greater(),
                    [](const ReadyProgram* ready) { return ready->lastUse.load(); });
  size_t kept = 0;
  for (int64_t offsets = 0; kept < std::min(all.size(), kMostSchedules); ++kept) {
    offsets += all[kept]->offsets;
    if (kept >= kFewestSchedules && offsets > kMostOffsets) break;
  }
  const auto evicted = std::span(all).subspan(kept);
  for (Known& known : programs_)
    std::erase_if(known.schedules,
                  [&](const auto& ready) { return std::ranges::count(evicted, ready.get()) > 0; });
  std::erase_if(programs_, [&](const Known& known) {
    return known.schedules.empty() && known.program.get() != usual_;
  });
  std::erase_if(packs_, [](const auto& pack) {
    return !pack.second.tensor.defined() || pack.second.tensor.use_count() == 1;
  });
  if (refusals_.size() > kMostSchedules) refusals_.clear();
}

ProgramCache::Found ProgramCache::get(SourceValues values, Binding& binding) {
  {
    const std::shared_lock lock(reading_);
    if (const Known* known = match(values, binding)) {
      if (auto ready = scheduleIn(*known, binding)) return {std::move(ready)};
    }
  }
  if (const char* reason = whyNotPlain(values)) return {nullptr, reason};
  const std::scoped_lock lock(making_);
  const std::string kind = kindOf(values);
  const auto refused = refusals_.find(kind);
  if (refused != refusals_.end() && --refused->second.usesLeft > 0 &&
      match(values, binding) == nullptr)
    return {nullptr, refused->second.reason};
  Found found;
  try {
    found.ready = prepare(values, binding);
    refusals_.erase(kind);
  } catch (const Raises&) {
    found.whyNot = "one of its calls raises";
  } catch (const Declined& reason) {
    refusals_[kind] = {found.whyNot = reason.what(), kUsesOfRefusal};
  } catch (const std::exception& failure) {
    refusals_[kind] = {found.whyNot = internalError(failure), kUsesOfRefusal};
  }
  evict();
  return found;
}

}  // namespace recfuse::rows
