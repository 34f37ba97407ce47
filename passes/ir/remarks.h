#pragma once

#include <fmt/format.h>

#include "passes/ir/graph.h"
#include "passes/report.h"

namespace recfuse {

// Collects the remarks of whichever pass is running.
class Remarks {
 public:
  void beginPass(std::string_view name) { pass_ = name; }

  template <class... Args>
  void applied(const Node* node, fmt::format_string<Args...> text, Args&&... args) {
    add(node, true, fmt::format(text, std::forward<Args>(args)...));
  }
  // Converts to an empty optional, so that a matcher can return it.
  template <class... Args>
  std::nullopt_t declined(const Node* node, fmt::format_string<Args...> reason, Args&&... args) {
    add(node, false, fmt::format(reason, std::forward<Args>(args)...));
    return std::nullopt;
  }

  std::vector<Remark>& all() { return remarks_; }

  // As in a Report.
  std::vector<std::string> programs;
  std::vector<Layer> layers;

 private:
  void add(const Node* node, bool applied, std::string message);

  std::string pass_;
  std::vector<Remark> remarks_;
};

RECFUSE_API NodeCounts countNodes(Block* block);
int64_t totalOf(const NodeCounts& counts);

}  // namespace recfuse
