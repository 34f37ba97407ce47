// How far a model that was rewritten with a precision may be from its original. The file keeps
// that.
#pragma once

#include "passes/optimize.h"

namespace recfuse {

class PlanReader;
class PlanWriter;

struct Tolerance {
  static constexpr int64_t kVersion = 1;

  Precision precision = Precision::Float32;
  // If the user gave it, it holds for all floats.
  std::optional<double> given;
  // Else those that the samples gave, by the place of the result.
  std::map<std::string, double> limits;

  void write(PlanWriter& writer) const;
  static Tolerance read(PlanReader& reader);
};

RECFUSE_API std::optional<Tolerance> toleranceOf(const torch::jit::Module& module);
void setTolerance(torch::jit::Module& module, const Tolerance& tolerance);

}  // namespace recfuse
