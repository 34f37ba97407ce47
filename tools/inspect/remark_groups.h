#pragma once

#include <algorithm>

#include "tools/inspect/json.h"

namespace recfuse {

// A model makes the same remark once for each feature. Those that differ only in their source line
// become one, with a `count` and the `places` that they have.
inline Json groupRemarks(const Json& remarks) {
  Json groups = Json::array();
  for (const Json& remark : remarks) {
    const auto isAlike = [&](const Json& group) {
      return group["pass"] == remark["pass"] && group["message"] == remark["message"];
    };
    auto group = std::ranges::find_if(groups, isAlike);
    if (group == groups.end()) {
      group = groups.insert(groups.end(), Json{{"pass", remark["pass"]},
                                               {"applied", remark["applied"]},
                                               {"message", remark["message"]},
                                               {"count", 0},
                                               {"places", Json::array()}});
    }
    (*group)["count"] = (*group)["count"].get<int64_t>() + 1;
    const Json place{{"location", remark["location"]}, {"source", remark["source"]}};
    Json& places = (*group)["places"];
    if (!remark["location"].get<std::string>().empty() &&
        (places.empty() || places.back() != place))
      places.push_back(place);
  }
  return groups;
}

}  // namespace recfuse
