// A cast, a scan and another cast: every spelling of lengths-to-offsets lowers to this.
#pragma once

#include <optional>
#include <vector>

#include "ops/core/plan_text.h"
#include "ops/offsets/scan_job.h"

namespace recfuse {

// Whose op the scan stands for, which settles the ranks and dtypes that it accepts.
enum class ScanRules : uint8_t {
  Fbgemm,  // a complete scan runs along the rows of 1-D or 2-D input; the others flatten it
  Fb,      // 1-D input of any dtype
};

struct ScanSpec {
  ScanKind kind = ScanKind::Complete;
  ScanRules rules = ScanRules::Fbgemm;
  std::optional<c10::ScalarType> castBefore;
  std::optional<c10::ScalarType> castAfter;

  auto operator<=>(const ScanSpec&) const = default;

  void write(PlanWriter& writer) const {
    writer.choice(kind).choice(rules).dtype(castBefore).dtype(castAfter);
  }
  static ScanSpec read(PlanReader& reader) {
    return {reader.choice("scan kind", ScanKind::Inclusive),
            reader.choice("scan rules", ScanRules::Fb), reader.dtype("dtype before the scan"),
            reader.dtype("dtype after the scan")};
  }
};

inline void writeOptionalScan(PlanWriter& writer, const std::optional<ScanSpec>& scan) {
  writer.flag(scan.has_value());
  if (scan) scan->write(writer);
}

inline std::optional<ScanSpec> readOptionalScan(PlanReader& reader) {
  if (!reader.flag("scan presence")) return std::nullopt;
  return ScanSpec::read(reader);
}

// recfuse::offsets: a scan for each input.
struct OffsetsPlan {
  static constexpr int64_t kVersion = 1;

  std::vector<ScanSpec> scans;

  void write(PlanWriter& writer) const {
    writer.count(scans.size());
    for (const ScanSpec& scan : scans) scan.write(writer);
  }
  static OffsetsPlan read(PlanReader& reader) {
    OffsetsPlan plan;
    plan.scans.resize(reader.count("scan count", 1));
    for (ScanSpec& scan : plan.scans) scan = ScanSpec::read(reader);
    return plan;
  }
};

}  // namespace recfuse
