#include "tools/inspect/json.h"

namespace recfuse {

Json toJson(const Report& report) {
  Json remarks = Json::array();
  for (const Remark& remark : report.remarks) {
    remarks.push_back({{"pass", remark.pass},
                       {"applied", remark.applied},
                       {"message", remark.message},
                       {"location", remark.location},
                       {"source", remark.source}});
  }
  Json result{{"before", report.before},
              {"after", report.after},
              {"fast_path", report.fastPath},
              {"guard", report.guard},
              {"remarks", remarks}};
  if (!report.changes) return result;
  result["changes"] = toJson(*report.changes);
  Json& layers = result["layers"] = Json::array();
  for (const Layer& layer : report.layers) {
    layers.push_back({{"name", layer.name},
                      {"inputs", layer.inputs},
                      {"outputs", layer.outputs},
                      {"precision", nameOf(layer.precision)},
                      {"reason", layer.reason}});
  }
  return result;
}

Json toJson(const Changes& changes) {
  // JSON has no infinity.
  const auto finite = [](double value) {
    return std::min(value, std::numeric_limits<double>::max());
  };
  return {{"rows", changes.rows},
          {"enough_rows", changes.rows >= Changes::kFewRows},
          {"largest", finite(changes.largest)},
          {"mean", finite(changes.mean)},
          {"tolerance", changes.limit},
          {"items_kept", changes.itemsKept ? Json(*changes.itemsKept) : Json()}};
}

Json toJson(const Counters& counters) {
  return {{"requests", counters.requests}, {"errors", counters.errors},
          {"updates", counters.updates},   {"held_seconds", counters.heldSeconds},
          {"misses", counters.misses},     {"fallbacks", counters.fallbacks}};
}

Json toJson(const std::vector<TableInfo>& tables) {
  Json all = Json::array();
  for (const TableInfo& table : tables) {
    all.push_back({{"name", table.name},
                   {"rows", table.rows},
                   {"width", table.width},
                   {"dtype", table.dtype},
                   {"features", table.features}});
  }
  return all;
}

int64_t total(const Json& counts) {
  int64_t sum = 0;
  for (const Json& count : counts) sum += count.get<int64_t>();
  return sum;
}

}  // namespace recfuse
