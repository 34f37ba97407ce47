// Serves one model to many threads. Part of librecfuse_rewrite.so.
//
//   const recfuse::Predictor predictor("model.pt");
//   std::cout << predictor.engineNote();
//   c10::IValue answer = predictor({request});  // from any thread
#pragma once

#include <filesystem>
#include <memory>

#include "ops/counters.h"
#include "passes/optimize.h"
#include "runtime/tables.h"

namespace recfuse {

enum class Engine : uint8_t { Auto, StaticRuntime, Interpreter };

struct PredictorOptions {
  // Auto takes Static Runtime where that is safe, and else the interpreter.
  Engine engine = Engine::Auto;
  c10::Device device = c10::kCPU;
  // If false, a model that is not rewritten is only frozen.
  bool rewrite = true;
  // For the rewrite; see OptimizeOptions. The samples also serve to warm the model up.
  std::vector<Request> samples;
  Precision precision = Precision::Float32;
  std::optional<double> tolerance;
};

struct WeightUpdate {
  // As in state_dict(), such as "tables.user_id.weight". Or a table's name, or one of its features.
  std::string name;
  // For a quantized table, floats.
  at::Tensor values;
  // If given, `values` are these rows, and the others stay.
  std::optional<at::Tensor> rows;
};

class RECFUSE_API Predictor {
 public:
  // Both return a warm predictor. They raise recfuse::Error if the model cannot be loaded, or the
  // engine that was asked for cannot run it. `module` must be on the CPU unless it is rewritten
  // already.
  explicit Predictor(const std::filesystem::path& path, const PredictorOptions& options = {});
  explicit Predictor(const torch::jit::Module& module, const PredictorOptions& options = {});
  Predictor(Predictor&&) noexcept;
  Predictor& operator=(Predictor&&) noexcept;
  ~Predictor();

  // Calls forward in inference mode. The request's tensors must be on the predictor's device. The
  // result belongs to the caller. A request that raises does not harm the next. Threads share the
  // model's state, as they would share the original's.
  c10::IValue operator()(Request request) const;

  // Writes new weights in place, and so also into a module that shares them. Requests wait only
  // while it writes, and each sees all of the updates or none. Raises recfuse::Error, and changes
  // nothing, if a name, a shape or a row does not fit.
  void update(const std::vector<WeightUpdate>& updates);

  std::vector<TableInfo> tables() const;
  // Since the constructor returned. Any thread may ask.
  Counters counters() const;

  // Never Auto.
  Engine engine() const;
  // Such as "interpreter: Static Runtime plans CPU memory only".
  const std::string& engineNote() const;
  const torch::jit::Module& module() const;
  // Empty unless the predictor rewrote the model itself.
  const Report& report() const;

 private:
  void warmUp(const PredictorOptions& options);

  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Those of a rewritten module, whoever called it. Raises recfuse::Error for any other.
RECFUSE_API Counters countersOf(const torch::jit::Module& module);

}  // namespace recfuse
