#include "ops/rows/cpu/stage_runner.h"

#include <ATen/Parallel.h>
#include <c10/util/overloaded.h>

#include <chrono>

#include "ops/core/tensors.h"
#include "ops/lookup/pool_job.h"

namespace recfuse::rows {
namespace {

// Steps along a history run on about this much at a time.
constexpr int64_t kRunTileBytes = int64_t{256} << 10;
// Beside its registers, a run takes about this much to keep track of.
constexpr int64_t kBytesForEachRun = 48;
constexpr int64_t kMostKeptBytes = int64_t{32} << 20;

bool writesRightAfter(const RowJob& first, const RowJob& next) {
  return next.width == first.width && next.outStride == first.outStride &&
         next.out == first.out + first.groups * first.width * sizeOf(first.type);
}

}  // namespace

StageRunner::StageRunner(const Execution& execution, const Stage& stage, const StageRunner* once,
                         int64_t tileRows, Workspace& space)
    : execution_(execution),
      schedule_(execution.schedule),
      binding_(execution.binding),
      stage_(stage),
      once_(once),
      space_(space),
      changes_(stage.runBytes.size()) {
  // Registers start on a line if their zone has a multiple of 16 rows. Large ones need not.
  const auto addZone = [&](int64_t rows, int64_t rowBytes) {
    zones_.push_back({bytes_, rowBytes > kRunTileBytes ? rows : divideUp(rows, 16) * 16});
    bytes_ += divideUp(zones_.back().rows * rowBytes, 64) * 64;
  };
  if (once != nullptr) {
    addZone(tileRows, stage.rowBytes);
  } else {
    zones_.push_back({0, 1});
    bytes_ = stage.rowBytes;
  }
  for (size_t i = 0; i < changes_.size(); ++i) {
    const int64_t length =
        lengths_.emplace_back(binding_.sizeOf(execution.program.histories[i].size));
    const int64_t fitting = std::max<int64_t>(
        kRunTileBytes / std::max<int64_t>(stage.runBytes[i], 256), stage.fewestRuns);
    addZone(std::min(std::max(length, fitting), tileRows * length), stage.runBytes[i]);
  }
  if (space.lines < bytes_ / 64) {
    space.arena = nullptr;
    space.lines = 0;
    space.arena = std::make_unique_for_overwrite<Workspace::Line[]>(bytes_ / 64);
    space.lines = bytes_ / 64;
  }
  if (space.runs.size() < changes_.size()) space.runs.resize(changes_.size());
}

StageRunner::~StageRunner() {
  int64_t bytes = bytes_;
  for (const int64_t length : lengths_) bytes += length * kBytesForEachRun;
  if (bytes > kMostKeptBytes) space_ = {};
}

Obstacle StageRunner::runTile(int64_t start, int64_t end) {
  tileStart_ = first_ = start;
  rows_ = end - start;
  unproven_.clear();
  if (const Obstacle obstacle = runAll(stage_.before)) return obstacle;
  if (stage_.along.empty()) {
    if (once_ == nullptr) findChanges(0);
    return nullptr;
  }
  for (; first_ < end; first_ += rows_) {
    Obstacle obstacle = kNeedsAll;
    while (obstacle == kNeedsAll) {
      findRuns(end);
      obstacle = runAll(stage_.along);
    }
    if (obstacle != nullptr) return obstacle;
  }
  first_ = start;
  rows_ = end - start;
  return runAll(stage_.after);
}

C10_ALWAYS_INLINE Stream StageRunner::streamOf(const Step& step, size_t operand) {
  const Reference& reference = step.operands[operand];
  const Register& own = schedule_.registers[reference.registerId];
  Stream stream{addressOf(own),           strideOf(own),   nullptr,
                reference.offsets.data(), reference.splat, own.type};
  if (!step.domain.hasHistory() || own.domain == step.domain ||
      own.home == Register::Home::Position)
    return stream;
  const Runs& runs = space_.runs[step.domain.history];
  if (reference.positionStride != 0) {
    stream.rowIndex =
        runs.placesIn(own.domain.hasBatch() ? own.width * binding_.sizeOf(own.times) : 0,
                      reference.positionStride, space_.starts[operand]);
    stream.rowStride = sizeOf(own.type);
  } else if (own.domain.hasBatch()) {
    stream.rowIndex = runs.owner.data();
  } else if (own.domain.hasHistory() && once_->changes_[own.domain.history].last > 0) {
    stream.rowIndex = runs.shared.data();
  } else {
    stream.rowStride = 0;
  }
  return stream;
}

C10_ALWAYS_INLINE void StageRunner::fillJob(const Step& step, RowJob& job) {
  const Register& result = schedule_.registers[step.result];
  job.out = addressOf(result) + step.resultColumn * sizeOf(result.type);
  job.outStride = result.width * sizeOf(result.type);
  job.rows = step.domain.hasHistory() ? space_.runs[step.domain.history].size() : rows_;
  job.groups = step.groups;
  job.width = step.width;
  job.type = result.type;
  for (size_t i = 0; i < step.operands.size(); ++i) job.in[i] = streamOf(step, i);
}

Integers StageRunner::idsOf(const Table& table, int jagged) const {
  const int items = execution_.program.signature.jaggeds[jagged].items;
  return items == table.source ? Integers{} : integersOf(*binding_.tensors[items]);
}

Obstacle StageRunner::runAll(std::span<const Step> steps) {
  using Clock = std::chrono::steady_clock;
  StepTimes* const times = execution_.times;
  Clock::time_point start = times != nullptr ? Clock::now() : Clock::time_point();
  while (!steps.empty()) {
    const auto* lookup = steps[0].as<step::Lookup>();
    const int64_t together = lookup != nullptr ? lookup->alongside : 0;
    if (together > 0 && !lookUp(steps.first(together))) return kBadId;
    if (const Obstacle obstacle = together > 0 ? nullptr : run(steps[0])) return obstacle;
    if (times != nullptr) {
      const Clock::time_point end = Clock::now();
      times->at(steps.data()) += std::chrono::nanoseconds(end - std::exchange(start, end)).count();
    }
    steps = steps.subspan(std::max<int64_t>(together, 1));
  }
  return nullptr;
}

// Row by row, so that the writes run on and the reads of all the tables overlap.
bool StageRunner::lookUp(std::span<const Step> steps) {
  std::vector<RowJob>& jobs = space_.jobs;
  jobs.resize(steps.size());
  int64_t perRow = 0;
  for (const Step& step : steps) perRow += step.groups;
  int64_t count = 0;
  int64_t before = 0;
  for (const Step& step : steps) {
    RowJob& job = jobs[count];
    fillJob(step, job);
    if (job.rows == 0) return true;
    if (std::ssize(space_.tableRows) < job.rows * perRow + kRowsAhead)
      space_.tableRows.resize(job.rows * perRow + kRowsAhead);
    if (!findRows(job, rowsOf(binding_, step.as<step::Lookup>()->table),
                  space_.tableRows.data() + before, perRow))
      return false;
    before += step.groups;
    if (count > 0 && writesRightAfter(jobs[count - 1], job)) {
      jobs[count - 1].groups += job.groups;
    } else {
      ++count;
    }
  }
  copyTableRows(jobs.data(), count, space_.tableRows.data());
  return true;
}

// Its positions are runs of a history, or else the groups of a row.
bool StageRunner::pad(const op::Pad& own, const Step& step, RowJob& job) {
  const int64_t* starts = startsOf(own.jagged);
  const Runs* runs = step.domain.hasHistory() ? &space_.runs[step.domain.history] : nullptr;
  const int64_t rows = job.rows;
  const int64_t groups = std::exchange(job.groups, 1);
  const int64_t rowStride = job.outStride;
  if (runs == nullptr) job = {job.out, job.width * 4, groups, 1, job.width};
  space_.ids.resize(job.rows);
  static constexpr int32_t kFirst = 0;
  job.in[0] = {reinterpret_cast<const char*>(space_.ids.data()), 8, nullptr, &kFirst};
  for (int64_t row = 0; row < (runs != nullptr ? 1 : rows); ++row, job.out += rowStride) {
    withTyped(idsOf(own.table, own.jagged), [&](const auto* items) {
      for (int64_t i = 0; i < job.rows; ++i) {
        const int64_t* bag = starts + (runs != nullptr ? runs->owner[i] : row);
        const int64_t item = bag[0] + (runs != nullptr ? runs->position[i] : i);
        space_.ids[i] = item >= bag[1] ? -1 : items != nullptr ? items[item] : item;
      }
    });
    if (!lookUpRows(job, rowsOf(binding_, own.table), &own.filler)) return false;
  }
  return true;
}

bool StageRunner::pool(const op::Pool& own, const RowJob& job) const {
  const TableRows table = rowsOf(binding_, own.table);
  const int64_t* starts = startsOf(own.jagged);
  const PoolJob bags{.table = {table.data, table.stride, 4, table.type},
                     .output = {job.out, job.outStride, 4, Number::F32},
                     .ids = idsOf(own.table, own.jagged),
                     .bounds = {reinterpret_cast<char*>(const_cast<int64_t*>(starts)), true},
                     .weights = own.weights != kNone ? binding_.data[own.weights] : nullptr,
                     .tableRows = table.count,
                     .idStep = 1,
                     .idCount = starts[job.rows],
                     .bags = job.rows,
                     .width = static_cast<int32_t>(job.width),
                     .boundsKind = Bounds::Starts,
                     .pooling = own.pooling,
                     .paddingId = own.paddingId,
                     .ifEmpty = own.ifEmpty,
                     .keepsNan = own.keepsNan};
  return isQuantized(table.type) || table.isFbgemms ? poolQuantizedRows(bags, table)
                                                    : poolBags(bags);
}

void StageRunner::spread(const Step& step, const RowJob& job) const {
  const Runs& runs = space_.runs[step.domain.history];
  const Stream& in = job.in[0];
  char* to = job.out;
  for (int64_t i = 0; i < job.rows; ++i) {
    const char* from = in.data + (in.rowIndex != nullptr ? in.rowIndex[i] : i) * in.rowStride +
                       in.offsets[0] * sizeOf(in.type);
    const bool isLast = i + 1 == runs.first[runs.owner[i] + 1];
    for (int64_t at = runs.position[i];
         at < (isLast ? lengths_[step.domain.history] : runs.position[i + 1]); ++at)
      to = std::copy_n(from, job.outStride, to);
  }
}

void StageRunner::multiply(const step::Multiply& own, const Step& step, RowJob& job) const {
  const auto packed = [&](int pack) {
    return reinterpret_cast<const float*>(execution_.packs[pack]);
  };
  const bool hasOneRow = !step.domain.hasHistory() &&
                         (!step.domain.hasBatch() || binding_.variables[step.domain.batch] == 1);
  const Weights weights{
      .packed = packed(own.pack),
      .depth = own.depth,
      .inStride = own.inStride,
      .endPanel = panelShape().countFor(step.width),
      .statistics = own.normalization != kNone ? packed(own.normalization) : nullptr,
      .width = step.width,
      .addends = static_cast<int>(step.operands.size()) - (own.neededIf ? 2 : 1) -
                 (own.factors > 0 ? 1 : 0),
      .factors = own.factors,
      .relu = own.relu,
      .infinityIsNan = own.isMerged,
      .isMasked = own.neededIf.has_value(),
      .neededIf = own.neededIf.value_or(true),
      .alone = hasOneRow && step.groups == 1 && !execution_.sumsAlike,
      .rounded = own.rounded != kNone
                     ? reinterpret_cast<const RoundedWeights*>(execution_.packs[own.rounded])
                     : nullptr};
  const auto multiplyPanels = [&](int64_t first, int64_t end) {
    Weights part = weights;
    part.firstPanel = first;
    part.endPanel = end;
    if (part.rounded == nullptr && part.factors == 0) return multiplyPacked(job, part);
    static_assert(op::Product::kDeepestWithFactors <= kDepthBlock);
    Scratch scratch;
    part.scratch = scratch.take<char>(part.factors > 0 ? scratchBytesWithFactors(own.depth)
                                                       : scratchBytes(own.depth));
    part.factors > 0 ? multiplyWithFactors(job, part) : multiplyPacked(job, part);
  };
  // With too few rows to share out, the threads take panels. A weight costs as much to fetch as to
  // use for several rows.
  const int64_t tasks = (job.rows * job.groups + 8) * own.depth * step.width / kGrainWork;
  if (tasks < 2) return multiplyPanels(0, weights.endPanel);
  at::parallel_for(0, weights.endPanel, divideUp(weights.endPanel, tasks), multiplyPanels);
}

Obstacle StageRunner::guard(const Step& step, const RowJob& job, float limit) {
  Obstacle obstacle = nullptr;
  for (int64_t i = 0; (i = findRowOver(job, limit, i)) < job.rows; ++i) {
    const int64_t row = step.domain.hasHistory() ? space_.runs[step.domain.history].owner[i] : i;
    if (!needsAll(row)) obstacle = demandAll(row);
  }
  // Before the steps along a history, nothing has been skipped yet.
  const bool isAlong =
      std::ranges::any_of(stage_.along, [&](const Step& each) { return &each == &step; });
  return isAlong ? obstacle : nullptr;
}

Obstacle StageRunner::run(const Step& step) {
  if (step.walks()) {
    return std::visit(
        [&](const auto& own) -> Obstacle {
          if constexpr (requires { walk(own, step); }) return walk(own, step);
          return nullptr;
        },
        step.action);
  }
  RowJob job;
  fillJob(step, job);
  if (job.rows == 0 && step.as<step::ReduceRuns>() == nullptr) return nullptr;
  const auto orNull = [](const std::vector<int32_t>& all) {
    return all.empty() ? nullptr : all.data();
  };
  Obstacle obstacle = nullptr;
  const auto check = [&](bool holds, Obstacle otherwise) {
    obstacle = holds ? nullptr : otherwise;
  };
  std::visit(
      c10::overloaded(
          [&](const step::Map& own) {
            job.type == Number::F32 ? mapFloats(job, own.operation)
                                    : mapIntegers(job, own.operation);
          },
          [&](const step::Convert& own) {
            check(convertElements(job, orNull(own.targets)), kBadCast);
          },
          [&](const step::Copy& own) { copyFloats(job, orNull(own.lengths), orNull(own.targets)); },
          [&](const step::ReduceGroups& own) { reduceGroups(job, own.operation, own.depth); },
          [&](const step::ReduceAdjacent& own) { reduceAdjacent(job, own.operation, own.depth); },
          [&](const step::ReduceRuns& own) {
            const Runs& runs = space_.runs[step.domain.history];
            job.rows = rows_;
            reduceRuns(job, own.operation,
                       own.part ? runs.within({own.part->start, own.part->end},
                                              lengths_[step.domain.history], space_.clipped)
                                : RunCounts{runs.first.data(), runs.first.data() + 1,
                                            runs.counts.data(), step.operands.size() > 1});
          },
          [&](const op::MapIds& own) {
            const Table table{own.source, numberOf(binding_.tensors[own.source]->scalar_type())};
            check(mapIds(job, rowsOf(binding_, table), own.kind), kBadId);
          },
          [&](const step::Softmax& own) { softmaxGroups(job, own.isSafe, false); },
          [&](const step::LayerNorm& own) { normalizeGroups(job, own.epsilon); },
          [&](const step::Guard& own) { obstacle = guard(step, job, own.limit); },
          [&](const step::Check&) { check(hasNoZero(job), kBadPosition); },
          [&](const step::Unpack&) { unpackBest(job); }, [](const auto& /*walks*/) {},
          [&](const step::Spread&) { spread(step, job); },
          [&](const step::Lookup& own) {
            check(lookUpRows(job, rowsOf(binding_, own.table), nullptr), kBadId);
          },
          [&](const op::Pad& own) { check(pad(own, step, job), kBadId); },
          [&](const op::Pool& own) { check(pool(own, job), kBadId); },
          [&](const step::Multiply& own) { multiply(own, step, job); },
          [&](const step::MultiplyWithin& own) {
            multiplyWithinRows(job, own.matrices, own.depth, own.stride, own.inStride);
          }),
      step.action);
  return obstacle;
}

}  // namespace recfuse::rows
