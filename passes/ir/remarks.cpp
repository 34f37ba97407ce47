#include "passes/ir/remarks.h"

#include <algorithm>
#include <sstream>

namespace recfuse {

namespace {

bool isTorchsOwn(const std::string& path) {
  return std::ranges::any_of(
      std::array{"/torch/nn/", "/torch/ao/", "/torch/_tensor.py", "/torch/functional.py"},
      [&](const char* part) { return path.find(part) != std::string::npos; });
}

// A traced node has no source, but a stack of lines such as "model.py(27): forward".
std::optional<std::string> authorsFrame(jit::Source& source) {
  constexpr size_t kLongestStack = 16 << 10;
  std::istringstream lines(
      source.text_str().substr(0, std::min(source.size(), kLongestStack)).str());
  const std::string first =
      fmt::format("{}({}): ", source.filename().value_or(""), source.starting_line_no());
  if (!lines.str().starts_with(first)) return std::nullopt;
  for (std::string line; std::getline(lines, line);) {
    const size_t open = line.rfind('(');
    const size_t close = line.rfind("): ");
    if (open < close && close != std::string::npos && !isTorchsOwn(line))
      return line.substr(0, open) + ":" + line.substr(open + 1, close - open - 1);
  }
  return std::nullopt;
}

// The innermost line that is not torch's own: nobody wants to be shown F.embedding_bag.
jit::SourceRange authorsRange(const Node& node) {
  // A loaded model's ranges point into its saved code, which points into the Python source.
  const auto original = [](const jit::SourceRange& range) {
    return range.source() ? range.findSourceRangeThatGenerated().value_or(range) : range;
  };
  jit::SourceRange range = original(node.sourceRange());
  const auto stack = node.callstack();
  auto calls = stack ? (*stack)->vec() : std::vector<jit::InlinedCallStackEntry>();
  for (; !calls.empty() && range.source() && isTorchsOwn(range.source()->filename().value_or("")) &&
         !authorsFrame(*range.source());
       calls.pop_back()) {
    const jit::SourceRange call = original(std::get<1>(calls.back()));
    if (call.source() != nullptr && call.source()->size() > 0) range = call;
  }
  return range;
}

}  // namespace

void Remarks::add(const Node* node, bool applied, std::string message) {
  Remark& remark = remarks_.emplace_back(Remark{pass_, applied, std::move(message)});
  if (node == nullptr) return;
  const jit::SourceRange range = authorsRange(*node);
  const auto& source = range.source();
  if (source == nullptr || source->size() == 0 || range.start() >= source->size()) return;
  if (const auto frame = authorsFrame(*source)) {
    remark.location = *frame;
    return;
  }
  const size_t line = source->lineno_for_offset(range.start());
  remark.location = fmt::format("{}:{}", source->filename().value_or("<script>"),
                                source->lineno_to_source_lineno(line));
  constexpr size_t kLongestLine = 4096;
  constexpr size_t kLongestShown = 160;
  const size_t start = source->offset_for_line(line);
  std::string text =
      source->text_str().substr(start, std::min(kLongestLine, source->size() - start)).str();
  text.erase(std::min(text.find('\n'), text.size()));
  // A line that was lowered from torch.export ends in "# at model.py:27: code".
  constexpr std::string_view kMark = "  # at ";
  const size_t mark = text.find(kMark);
  if (const size_t code = text.find(": ", mark);
      source->filename() == "<string>" && code != std::string::npos) {
    remark.location = text.substr(mark + kMark.size(), code - mark - kMark.size());
    text.erase(0, code + 1);
  }
  remark.source = text.substr(std::min(text.find_first_not_of(" \t"), text.size()), kLongestShown);
}

NodeCounts countNodes(Block* block) {
  NodeCounts counts;
  for (const Node* node : allNodes(block)) {
    if (node->kind() != c10::prim::Constant) ++counts[std::string(nameOf(node))];
  }
  return counts;
}

int64_t totalOf(const NodeCounts& counts) {
  int64_t total = 0;
  for (const auto& [kind, count] : counts) total += count;
  return total;
}

}  // namespace recfuse
