// The command and the Python package show the same results, which are made as JSON.
#pragma once

#include <nlohmann/json.hpp>

#include "ops/counters.h"
#include "passes/report.h"
#include "runtime/tables.h"

namespace recfuse {

using Json = nlohmann::ordered_json;

Json toJson(const Report& report);
Json toJson(const Changes& changes);
Json toJson(const Counters& counters);
Json toJson(const std::vector<TableInfo>& tables);

// Names from a model need not be valid UTF-8.
inline std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

int64_t total(const Json& counts);

}  // namespace recfuse
