#include "passes/remarks.h"

namespace recfuse {

void Remarks::add(const Node* node, bool applied, std::string message) {
  Remark& remark = remarks_.emplace_back(Remark{pass_, applied, std::move(message)});
  if (node == nullptr || node->sourceRange().source() == nullptr) return;
  // A loaded model's ranges point into its saved code, which points into the Python source.
  const jit::SourceRange range =
      node->sourceRange().findSourceRangeThatGenerated().value_or(node->sourceRange());
  const auto& source = range.source();
  if (source == nullptr || source->size() == 0 || range.start() >= source->size()) return;
  const size_t line = source->lineno_for_offset(range.start());
  remark.location = fmt::format("{}:{}", source->filename().value_or("<script>"),
                                source->lineno_to_source_lineno(line));
  constexpr size_t kLongestLine = 160;
  const size_t start = source->offset_for_line(line);
  const std::string text =
      source->text_str().substr(start, std::min(kLongestLine, source->size() - start)).str();
  const size_t first = std::min(text.find_first_not_of(" \t"), text.size());
  remark.source = text.substr(first, text.find('\n', first) - first);
}

NodeCounts countNodes(Block* block) {
  NodeCounts counts;
  for (const Node* node : allNodes(block)) {
    if (node->kind() != c10::prim::Constant) ++counts[std::string(nameOf(node))];
  }
  return counts;
}

}  // namespace recfuse
