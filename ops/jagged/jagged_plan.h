// The plans of the two ops that move jagged values.
#pragma once

#include "ops/offsets/scan_plan.h"

namespace recfuse {

enum class JaggedLayout : uint8_t {
  Rows,      // permute_2D_sparse_data: lengths are [keys, batch]
  Segments,  // permute_1D_sparse_data: a length for each key
  Keyed,     // flat lengths, to be viewed as [keys, -1]
};

// recfuse::permute_jagged returns lengths, values, then weights and offsets if asked.
struct JaggedPlan {
  static constexpr int64_t kVersion = 1;

  JaggedLayout layout = JaggedLayout::Rows;
  int64_t keys = 0;  // for Keyed
  bool flatLengths = false;
  bool weighted = false;
  // The size hint is the number of values that came in.
  bool sizeIsInputSize = false;
  std::optional<ScanSpec> offsets;

  size_t outputCount() const { return 2U + (weighted ? 1U : 0U) + (offsets ? 1U : 0U); }

  void write(PlanWriter& writer) const {
    writer.choice(layout).integer(keys).flag(flatLengths).flag(weighted).flag(sizeIsInputSize);
    writeOptionalScan(writer, offsets);
  }
  static JaggedPlan read(PlanReader& reader) {
    const JaggedPlan plan{reader.choice("layout", JaggedLayout::Keyed),
                          reader.integer("key count"),
                          reader.flag("flat lengths"),
                          reader.flag("weights"),
                          reader.flag("size rule"),
                          readOptionalScan(reader)};
    reader.require((plan.layout == JaggedLayout::Keyed) == (plan.keys > 0), "key count");
    return plan;
  }
};

// recfuse::gather_ranges returns values, lengths, then offsets if asked.
struct RangesPlan {
  static constexpr int64_t kVersion = 1;

  std::optional<c10::ScalarType> lengthsCast;
  // A scan of the lengths before their cast.
  std::optional<ScanSpec> offsets;

  size_t outputCount() const { return offsets ? 3 : 2; }

  void write(PlanWriter& writer) const { writeOptionalScan(writer.dtype(lengthsCast), offsets); }
  static RangesPlan read(PlanReader& reader) {
    return {reader.dtype("lengths dtype"), readOptionalScan(reader)};
  }
};

}  // namespace recfuse
