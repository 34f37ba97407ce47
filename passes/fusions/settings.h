// What the options of a rewrite mean to its passes.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>

#include "ops/precision.h"
#include "ops/request/request_plan.h"

namespace recfuse {

// These four choose what one pass, fuseRows(), puts in its programs.
inline constexpr std::string_view kFuseRows = "fuse_rows";
inline constexpr std::string_view kFuseDense = "fuse_dense";
inline constexpr std::string_view kComputeOnce = "compute_once";
inline constexpr std::string_view kSkipPadding = "skip_padding";

// What the row programs of forward may do beyond float32's own rounding.
struct Rounding {
  Precision precision = Precision::Float32;
  // The layers that stay in float32, by their place in the report, and why.
  std::map<size_t, std::string> kept;
};

struct PassSettings {
  const std::vector<std::vector<c10::IValue>>& samples;
  DeviceRule device;
  bool fusesRows;
  bool fusesLookups;
  bool fusesDense;
  bool computesOnce;
  bool skipsPadding;
  bool exact;
  const Rounding& rounding;

  bool approximates() const { return rounding.precision != Precision::Float32; }
  bool makesRowPrograms() const { return device == DeviceRule::Cpu && (fusesRows || fusesDense); }
};

}  // namespace recfuse
