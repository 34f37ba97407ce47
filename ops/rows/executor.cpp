// Runs a program: what is computed once on the caller's thread, then the batch in tiles.
#include "ops/rows/executor.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <cstring>
#include <span>

#include "ops/rows/runs.h"

namespace recfuse::rows {
namespace {

constexpr int64_t kLineBytes = 64;
// Steps along an axis run on about this much at a time.
constexpr int64_t kStepTileBytes = int64_t{256} << 10;
// Less work than this costs more to hand to another thread than to do.
constexpr int64_t kGrainWork = int64_t{1} << 21;

int64_t divideUp(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

bool writesRightAfter(const RowJob& first, const RowJob& next) {
  return next.width == first.width && next.outStride == first.outStride &&
         next.out == first.out + first.groups * first.width * sizeOf(first.storage);
}

// What a thread keeps from request to request.
struct Workspace {
  struct alignas(kLineBytes) Line {
    char bytes[kLineBytes];
  };
  std::vector<Line> arena;
  std::vector<Runs> runs;
  std::vector<int64_t> ids;
  std::vector<int32_t> starts;
  std::vector<RowJob> jobs;
  std::vector<const char*> tableRows;
};

class StageRunner {
 public:
  // `once` is the runner of the stage that is computed once, or null for that one itself.
  StageRunner(const Program& program, const Binding& binding, const StageRunner* once,
              int64_t tileRows, Workspace& space)
      : program_(program),
        binding_(binding),
        stage_(once != nullptr ? program.batch : program.once),
        once_(once),
        space_(space),
        spans_(binding.axes.size()) {
    // Registers start on a line if their zone has a multiple of 16 rows.
    zones_.push_back({0, once != nullptr ? divideUp(tileRows, 16) * 16 : 1});
    int64_t bytes = zones_[0].rows * stage_.rowBytes;
    for (size_t axis = 0; axis < binding.axes.size(); ++axis) {
      const int64_t fitting = kStepTileBytes / std::max<int64_t>(stage_.stepBytes[axis], 256);
      const int64_t rows = std::max(binding.axes[axis], std::max<int64_t>(fitting, 96));
      zones_.push_back({bytes, divideUp(std::min(rows, tileRows * binding.axes[axis]), 16) * 16});
      bytes += zones_.back().rows * stage_.stepBytes[axis];
    }
    const size_t lines = divideUp(bytes, kLineBytes);
    if (space.arena.size() < lines) space.arena.resize(lines);
    if (space.runs.size() < binding.axes.size()) space.runs.resize(binding.axes.size());
  }

  bool runTile(int64_t start, int64_t end) {
    tileStart_ = first_ = start;
    rows_ = end - start;
    if (!runAll(stage_.before)) return false;
    for (; !stage_.along.empty() && first_ < end; first_ += rows_) {
      findRuns(end);
      if (!runAll(stage_.along)) return false;
    }
    first_ = start;
    rows_ = end - start;
    return runAll(stage_.after);
  }

 private:
  struct Zone {
    int64_t start;
    int64_t rows;
  };

  bool runAll(std::span<const Step> steps) {
    while (!steps.empty()) {
      const int64_t together = steps[0].lookupsAlongside;
      if (!(together > 0 ? lookUp(steps.first(together)) : run(steps[0]))) return false;
      steps = steps.subspan(std::max<int64_t>(together, 1));
    }
    return true;
  }

  // Row by row, so that the writes run on and the reads of all the tables overlap.
  bool lookUp(std::span<const Step> steps) {
    std::vector<RowJob>& jobs = space_.jobs;
    jobs.resize(steps.size());
    int64_t perRow = 0;
    for (const Step& step : steps) perRow += step.groups;
    int64_t count = 0;
    int64_t before = 0;
    for (const Step& step : steps) {
      RowJob& job = jobs[count];
      fillJob(step, job);
      if (std::ssize(space_.tableRows) < job.rows * perRow + kRowsAhead)
        space_.tableRows.resize(job.rows * perRow + kRowsAhead);
      if (!findRows(job, binding_.rowsOf(step.table), space_.tableRows.data() + before, perRow))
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

  static int64_t strideOf(const Register& own) {
    return own.domain == Domain{} ? 0 : own.width * sizeOf(own.storage);
  }

  // Its first row among those that are running.
  char* addressOf(const Register& own) const {
    using Home = Register::Home;
    const auto bytes = [](const int64_t* number) {
      return reinterpret_cast<char*>(const_cast<int64_t*>(number));
    };
    const int64_t skipped = own.domain.batch ? first_ * strideOf(own) : 0;
    switch (own.home) {
      case Home::Arena: break;
      case Home::Source: return binding_.sources[own.index].data + skipped;
      case Home::Output:
        return binding_.outputs[own.index] + skipped * binding_.sizeOf({.axis = own.domain.axis});
      case Home::Literal: return bytesOf(program_.literals[own.index]);
      case Home::Pack: return bytesOf((*binding_.packs)[own.index]);
      case Home::Number: return bytes(&binding_.sources[own.index].number);
      case Home::Size:
        return bytes(own.index == kNoAxis ? &binding_.batch : &binding_.axes[own.index]);
      case Home::Position: return bytes(space_.runs[own.domain.axis].position.data());
    }
    const StageRunner& owner = own.domain.batch || once_ == nullptr ? *this : *once_;
    const Zone& zone = owner.zones_[own.domain.axis + 1];
    return reinterpret_cast<char*>(owner.space_.arena.data()) + zone.start + own.index * zone.rows +
           (own.domain == Domain{true} ? (first_ - tileStart_) * strideOf(own) : 0);
  }

  Stream streamOf(const Reference& reference, Domain reader) {
    const Register& own = program_.registers[reference.registerId];
    Stream stream{addressOf(own),           strideOf(own),   nullptr,
                  reference.offsets.data(), reference.splat, own.storage};
    if (!reader.hasSteps() || own.domain == reader || own.home == Register::Home::Position)
      return stream;
    const Runs& runs = space_.runs[reader.axis];
    if (reference.stepStride != 0) {
      space_.starts.resize(runs.size());
      for (int64_t i = 0; i < runs.size(); ++i) {
        space_.starts[i] = static_cast<int32_t>((own.domain.batch ? runs.owner[i] * own.width : 0) +
                                                runs.position[i] * reference.stepStride);
      }
      stream.rowStride = sizeOf(own.storage);
      stream.rowIndex = space_.starts.data();
    } else if (own.domain != Domain{}) {
      stream.rowIndex = own.domain.batch ? runs.owner.data() : runs.shared.data();
    }
    return stream;
  }

  const int64_t* startsOf(int jagged) const {
    return binding_.starts[jagged].data() + (program_.jaggeds[jagged].batch ? first_ : 0);
  }

  void addBoundary(const Boundary& boundary, int64_t row, Span& span) const {
    const int64_t steps = binding_.axes[boundary.axis];
    if (boundary.kind == Boundary::Kind::Everywhere) return span.add(1, steps, steps);
    if (boundary.kind == Boundary::Kind::Lengths) {
      const int64_t* starts = startsOf(boundary.jagged) + row;
      return span.add(1, starts[1] - starts[0], steps);
    }
    const Reference& values = boundary.values;
    const Register& own = program_.registers[values.registerId];
    const int64_t size = sizeOf(own.storage);
    const char* first = addressOf(own) + row * strideOf(own) + values.offsets[0] * size;
    if (boundary.kind == Boundary::Kind::Threshold) {
      const int64_t step =
          std::min(*reinterpret_cast<const int64_t*>(first), steps) + boundary.shift;
      return span.add(step, step, steps);
    }
    // The offsets are those of the first element and of the last.
    const int64_t bytes = (values.offsets[1] - values.offsets[0] + 1) * size;
    const int64_t stride = values.stepStride * size;
    const auto differs = [&](int64_t step) {
      const char* here = first + step * stride;
      if (bytes == 4) return std::memcmp(here, here - stride, 4) != 0;
      return (bytes == 8 ? std::memcmp(here, here - stride, 8)
                         : std::memcmp(here, here - stride, bytes)) != 0;
    };
    int64_t last = steps - 1;
    while (last > span.last && !differs(last)) --last;
    int64_t from = 1;
    while (from < std::min(last, span.first) && !differs(from)) ++from;
    span.add(from, last, steps);
  }

  // Takes as many rows of the batch as have room for their runs.
  void findRuns(int64_t end) {
    const size_t axes = spans_.size();
    for (size_t axis = 0; axis < axes; ++axis) space_.runs[axis].reset(zones_[axis + 1].rows);
    for (rows_ = 0; first_ + rows_ < end; ++rows_) {
      if (once_ != nullptr) spans_ = once_->spans_;
      for (const Boundary& boundary : stage_.boundaries)
        addBoundary(boundary, rows_, spans_[boundary.axis]);
      for (size_t axis = 0; axis < axes; ++axis) {
        if (space_.runs[axis].size() + spans_[axis].runCount() > zones_[axis + 1].rows) return;
      }
      for (size_t axis = 0; axis < axes; ++axis) {
        space_.runs[axis].addRow(spans_[axis], (once_ != nullptr ? once_ : this)->spans_[axis],
                                 binding_.axes[axis]);
      }
    }
  }

  Integers idsOf(const Step& step) const {
    const int items = program_.jaggeds[step.jagged].items;
    return items == step.table.source ? Integers{} : integersOf(*binding_.sources[items].tensor);
  }

  bool pad(const Step& step, RowJob& job) {
    const Runs& runs = space_.runs[step.domain.axis];
    const int64_t* starts = startsOf(step.jagged);
    const Integers ids = idsOf(step);
    space_.ids.resize(job.rows);
    withTyped(ids, [&](const auto* items) {
      for (int64_t i = 0; i < job.rows; ++i) {
        const int64_t item = starts[runs.owner[i]] + runs.position[i];
        space_.ids[i] = item >= starts[runs.owner[i] + 1] ? -1
                        : items != nullptr                ? items[item]
                                                          : item;
      }
    });
    static constexpr int32_t kFirst = 0;
    job.in[0] = {reinterpret_cast<const char*>(space_.ids.data()), 8, nullptr, &kFirst};
    return lookUpRows(job, binding_.rowsOf(step.table), &step.filler);
  }

  bool pool(const Step& step, const RowJob& job) const {
    const char* weights = step.itemWeights >= 0 ? binding_.sources[step.itemWeights].data : nullptr;
    return poolRows(
        job, binding_.rowsOf(step.table),
        Bags{idsOf(step), startsOf(step.jagged), reinterpret_cast<const float*>(weights),
             step.paddingId, step.filler, step.mean});
  }

  void spread(const Step& step, const RowJob& job) const {
    const Runs& runs = space_.runs[step.domain.axis];
    const int64_t steps = binding_.axes[step.domain.axis];
    const Stream& in = job.in[0];
    char* to = job.out;
    for (int64_t i = 0; i < job.rows; ++i) {
      const char* from = in.data + i * in.rowStride + in.offsets[0] * sizeOf(in.storage);
      const bool isLast = i + 1 == runs.first[runs.owner[i] + 1];
      for (int64_t at = runs.position[i]; at < (isLast ? steps : runs.position[i + 1]); ++at)
        to = std::copy_n(from, job.outStride, to);
    }
  }

  void multiply(const Step& step, RowJob& job) {
    const auto packed = [&](int pack) { return (*binding_.packs)[pack].const_data_ptr<float>(); };
    Weights weights{.packed = packed(step.pack),
                    .endPanel = panelShape().countFor(step.width),
                    .relu = step.relu,
                    .neededIf = step.neededIf,
                    .alone = step.domain == Domain{} && step.groups == 1};
    if (step.normalization >= 0) {
      weights.scale = packed(step.normalization);
      weights.shift = packed(step.normalization + 1);
    }
    if (step.mask.registerId >= 0) job.in[3] = streamOf(step.mask, step.domain);
    // With too few rows to share out, the threads take panels. A weight costs as much to fetch as
    // to use for several rows.
    const int64_t tasks = (job.rows * job.groups + 8) * step.depth * step.width / kGrainWork;
    if (tasks < 2) return multiplyPacked(job, weights);
    at::parallel_for(0, weights.endPanel, divideUp(weights.endPanel, tasks),
                     [&](int64_t first, int64_t end) {
                       Weights own = weights;
                       own.firstPanel = first;
                       own.endPanel = end;
                       multiplyPacked(job, own);
                     });
  }

  void fillJob(const Step& step, RowJob& job) {
    const Register& result = program_.registers[step.result];
    job.out = addressOf(result) + step.resultColumn * sizeOf(result.storage);
    job.outStride = result.width * sizeOf(result.storage);
    job.rows = step.domain.hasSteps() ? space_.runs[step.domain.axis].size() : rows_;
    job.groups = step.groups;
    job.width = step.width;
    job.depth = step.depth;
    job.operation = step.operation;
    job.storage = result.storage;
    for (size_t i = 0; i < step.operands.size(); ++i)
      job.in[i] = streamOf(step.operands[i], step.domain);
  }

  bool run(const Step& step) {
    RowJob job{};
    fillJob(step, job);
    switch (step.action) {
      case Action::Map: mapFloats(job); break;
      case Action::MapIntegers: mapIntegers(job); break;
      case Action::Convert: return convertElements(job);
      case Action::Copy:
        copyFloats(job, step.lengths.empty() ? nullptr : step.lengths.data());
        break;
      case Action::ReduceGroups: reduceGroups(job); break;
      case Action::ReduceAdjacent: reduceAdjacent(job); break;
      case Action::ReduceSteps: {
        const Runs& own = space_.runs[step.domain.axis];
        job.rows = rows_;
        reduceRows(job, own.first.data(), own.count.data());
        break;
      }
      case Action::Spread: spread(step, job); break;
      case Action::Lookup: return lookUpRows(job, binding_.rowsOf(step.table), nullptr);
      case Action::Pad: return pad(step, job);
      case Action::Pool: return pool(step, job);
      case Action::Multiply: multiply(step, job); break;
      case Action::MultiplyWithin: multiplyWithinRows(job, step.matrices); break;
    }
    return true;
  }

  const Program& program_;
  const Binding& binding_;
  const Stage& stage_;
  const StageRunner* once_;
  Workspace& space_;
  c10::SmallVector<Zone, 4> zones_;
  c10::SmallVector<Span, 3> spans_;
  int64_t tileStart_ = 0;
  int64_t first_ = 0;
  int64_t rows_ = 0;
};

}  // namespace

bool execute(const Program& program, const Binding& binding) {
  static thread_local Workspace onceSpace;
  static thread_local Workspace tileSpace;
  StageRunner once(program, binding, nullptr, 1, onceSpace);
  if (!once.runTile(0, 1)) return false;
  const int64_t batch = binding.batch;
  if (batch == 0) return true;

  const int64_t steps = binding.axes.empty() ? 0 : std::ranges::max(binding.axes);
  const double work = static_cast<double>(batch) * (program.rowWork + steps * program.stepWork);
  // A tile of a few rows would fetch all the weights for too little work.
  const int64_t mostTasks = program.stepWork > program.rowWork / 8 ? batch : batch / 12;
  const auto tasks = std::max<int64_t>(
      std::min<double>(work / kGrainWork, std::min<int64_t>(mostTasks, at::get_num_threads())), 1);
  std::atomic<bool> answered = true;
  const auto runShare = [&](int64_t firstTask, int64_t endTask) {
    const int64_t start = batch * firstTask / tasks;
    const int64_t end = batch * endTask / tasks;
    const int64_t even = divideUp(end - start, divideUp(end - start, program.tileRows));
    const int64_t rows = std::min(program.tileRows, divideUp(even, 24) * 24);
    StageRunner runner(program, binding, &once, std::min(rows, end - start), tileSpace);
    for (int64_t first = start; first < end && answered; first += rows) {
      if (!runner.runTile(first, std::min(first + rows, end))) answered = false;
    }
  };
  tasks == 1 ? runShare(0, 1) : at::parallel_for(0, tasks, 1, runShare);
  return answered;
}

}  // namespace recfuse::rows
