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
  return {{"before", report.before},
          {"after", report.after},
          {"fast_path", report.fastPath},
          {"guard", report.guard},
          {"remarks", remarks}};
}

int64_t total(const Json& counts) {
  int64_t sum = 0;
  for (const Json& count : counts) sum += count.get<int64_t>();
  return sum;
}

}  // namespace recfuse
