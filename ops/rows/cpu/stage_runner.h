// Runs the steps of one stage, on one thread.
#pragma once

#include <memory>

#include "ops/rows/cpu/executor.h"
#include "ops/rows/cpu/kernels/row_jobs.h"
#include "ops/rows/cpu/runs.h"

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
  std::array<std::vector<int64_t>, 4> starts;  // for each operand
  std::vector<RowJob> jobs;
  std::vector<const char*> tableRows;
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
  TableRows rowsOf(const Table& table) const;
  Integers idsOf(const Table& table, int jagged) const;

  void addChanges(const Boundary& boundary, int64_t row, Changes& changes) const;
  void findChanges(int64_t row);
  void findRuns(int64_t end);

  Obstacle runAll(std::span<const Step> steps);
  bool lookUp(std::span<const Step> steps);
  bool pad(const op::Pad& own, const Step& step, RowJob& job);
  bool pool(const op::Pool& own, const RowJob& job) const;
  void spread(const Step& step, const RowJob& job) const;
  void multiply(const step::Multiply& own, const Step& step, RowJob& job) const;
  Obstacle run(const Step& step);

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
};

}  // namespace recfuse::rows
