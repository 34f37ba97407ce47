// Runs the steps of one stage, on one thread.
#pragma once

#include <memory>
#include <set>

#include "ops/rows/cpu/executor.h"
#include "ops/rows/cpu/kernels/row_jobs.h"
#include "ops/rows/cpu/runs.h"
#include "ops/rows/cpu/sequences/recurrence.h"

namespace recfuse::rows {

// Less work than this costs more to hand to another thread than to do.
inline constexpr int64_t kGrainWork = int64_t{1} << 21;

inline int64_t divideUp(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

// What a thread keeps from request to request.
struct Workspace {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> arena;
  int64_t lines = 0;
  std::vector<Runs> runs;
  std::vector<int64_t> ids;
  std::vector<int32_t> clipped;
  std::array<std::vector<int64_t>, 4> starts;  // for each operand
  std::vector<RowJob> jobs;
  std::vector<const char*> tableRows;
  std::vector<Track> tracks;
  std::vector<Recurring> recurring;
};

class StageRunner {
 public:
  // `once` is the runner of the stage that is computed once, or null for that one itself.
  StageRunner(const Execution& execution, const Stage& stage, const StageRunner* once,
              int64_t tileRows, Workspace& space);
  StageRunner(const StageRunner&) = delete;
  StageRunner& operator=(const StageRunner&) = delete;
  // Frees the workspace, if it has grown larger than usual requests need.
  ~StageRunner();

  Obstacle runTile(int64_t start, int64_t end);

 private:
  // The part of the arena for the rows of the batch, or for the runs of one history.
  struct Zone {
    int64_t start;
    int64_t rows;
  };

  int64_t strideOf(const Register& own) const;
  // Its first row among those that are running.
  char* addressOf(const Register& own) const;
  Stream streamOf(const Step& step, size_t operand);
  void fillJob(const Step& step, RowJob& job);
  const int64_t* startsOf(int jagged) const;
  Integers idsOf(const Table& table, int jagged) const;

  void addChanges(const Boundary& boundary, int64_t row, Changes& changes) const;
  void addToWindow(const Boundary& boundary, int64_t row, Changes& changes) const;
  void findChanges(int64_t row);
  void findRuns(int64_t end);

  Obstacle runAll(std::span<const Step> steps);
  bool lookUp(std::span<const Step> steps);
  bool pad(const op::Pad& own, const Step& step, RowJob& job);
  bool pool(const op::Pool& own, const RowJob& job) const;
  void spread(const Step& step, const RowJob& job) const;
  void multiply(const step::Multiply& own, const Step& step, RowJob& job) const;
  Obstacle guard(const Step& step, const RowJob& job, float limit);
  Obstacle run(const Step& step);

  // Rows count from the first that is running.
  bool needsAll(int64_t row) const;
  // Returns kNeedsAll.
  Obstacle demandAll(int64_t row);
  Track trackOf(const Reference& reference, int64_t row) const;
  // Those of all its operands, for the rows from `row` to before `end`.
  c10::ArrayRef<Track> tracksOf(const Step& step, int64_t row, int64_t end) const;
  // In the whole request, with each group as a row.
  int64_t allRows(const Step& step) const;
  Window windowOf(const Axis& axis, int64_t row) const;
  void fillOutside(const Step& step, const Track& result, const Axis& axis, const Window& window,
                   float filler = 0) const;
  Obstacle walk(const step::Take& own, const Step& step);
  Obstacle walk(const step::Scatter& own, const Step& step);
  Obstacle walk(const step::Attend& own, const Step& step);
  Obstacle walk(const step::Recur& own, const Step& step);
  Obstacle walk(const step::Best& own, const Step& step);

  const Execution& execution_;
  const Schedule& schedule_;
  const Binding& binding_;
  const Stage& stage_;
  const StageRunner* once_;
  Workspace& space_;
  c10::SmallVector<Zone, 4> zones_;
  // For each history.
  c10::SmallVector<int64_t, 3> lengths_;
  c10::SmallVector<Changes, 3> changes_;
  int64_t bytes_ = 0;
  int64_t tileStart_ = 0;
  int64_t first_ = 0;
  int64_t rows_ = 0;
  // The rows of the tile that skip nothing, since the proofs do not hold for them.
  std::set<int64_t> unproven_;
};

inline int64_t StageRunner::strideOf(const Register& own) const {
  return own.domain == Domain{} ? 0 : own.width * binding_.sizeOf(own.times) * sizeOf(own.type);
}

C10_ALWAYS_INLINE char* StageRunner::addressOf(const Register& own) const {
  using Home = Register::Home;
  if (own.home == Home::Arena) {
    const StageRunner& owner = own.domain.hasBatch() || once_ == nullptr ? *this : *once_;
    const Zone& zone = owner.zones_[own.domain.history + 1];
    const int64_t skipped =
        own.domain.hasBatch() && !own.domain.hasHistory() ? first_ - tileStart_ : 0;
    return reinterpret_cast<char*>(owner.space_.arena.get()) + zone.start + own.index * zone.rows +
           skipped * own.width * sizeOf(own.type);
  }
  const auto bytes = [](const int64_t* number) {
    return reinterpret_cast<char*>(const_cast<int64_t*>(number));
  };
  const int64_t skipped = own.domain.hasBatch() ? first_ * strideOf(own) : 0;
  switch (own.home) {
    case Home::Source: return binding_.data[own.index] + skipped;
    case Home::Output: return execution_.outputs[own.index] + skipped;
    case Home::Literal: return own.literal;
    case Home::Pack: return execution_.packs[own.index];
    case Home::Variable: return bytes(&binding_.variables[own.index]);
    default: return bytes(space_.runs[own.domain.history].position.data());
  }
}

inline const int64_t* StageRunner::startsOf(int jagged) const {
  return binding_.starts[jagged].data() +
         (execution_.program.signature.jaggeds[jagged].rows.isBatch ? first_ : 0);
}

}  // namespace recfuse::rows
