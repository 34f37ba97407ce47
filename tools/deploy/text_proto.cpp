#include "tools/deploy/text_proto.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "passes/report.h"

namespace recfuse {
namespace {

class TextParser {
 public:
  explicit TextParser(std::string_view text)
      : text_(text), at_(text.starts_with("\xEF\xBB\xBF") ? 3 : 0) {}

  TextField parseAll() {
    TextField root{.end = text_.size()};
    if (const size_t zero = text_.find('\0'); zero != std::string_view::npos) {
      at_ = zero;
      fail("it is not UTF-8 text");
    }
    while (peek() != '\0') parseStatement(root, 0);
    return root;
  }

 private:
  [[noreturn]] void fail(std::string_view cause) const {
    throw Error(
        fmt::format("line {}: {}", std::ranges::count(text_.substr(0, at_), '\n') + 1, cause));
  }

  // The next letter that is no blank or comment, or 0 at the end.
  char peek() {
    while (at_ < text_.size() &&
           (text_[at_] == '#' || std::isspace(static_cast<unsigned char>(text_[at_])) != 0))
      at_ = text_[at_] == '#' ? std::min(text_.find('\n', at_), text_.size()) : at_ + 1;
    return at_ < text_.size() ? text_[at_] : '\0';
  }

  bool take(char letter) {
    const bool isNext = peek() == letter;
    if (isNext) taken_ = ++at_;
    return isNext;
  }

  std::string parseWord() {
    peek();
    const size_t start = at_;
    while (at_ < text_.size() &&
           (std::isalnum(static_cast<unsigned char>(text_[at_])) != 0 ||
            std::string_view("_-+.").find(text_[at_]) != std::string_view::npos))
      ++at_;
    if (at_ == start)
      fail(at_ < text_.size() ? "a name or a value is missing" : "it ends too early");
    taken_ = at_;
    return std::string(text_.substr(start, at_ - start));
  }

  char parseEscape() {
    const bool isHex = text_[at_] == 'x';
    const std::string_view digits = text_.substr(at_ + (isHex ? 1 : 0), isHex ? 2 : 3);
    int code = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, isHex ? 16 : 8).ptr;
    if (end != digits.begin()) {
      at_ = static_cast<size_t>(end - text_.data());
      return static_cast<char>(code);
    }
    const size_t named = std::string_view("abfnrtv").find(text_[at_++]);
    return named != std::string_view::npos ? "\a\b\f\n\r\t\v"[named] : text_[at_ - 1];
  }

  std::string parseString() {
    std::string value;
    for (const char quote = text_[at_++]; at_ < text_.size() && text_[at_] != '\n';) {
      const char letter = text_[at_++];
      taken_ = at_;
      if (letter == quote) return value;
      value += letter == '\\' && at_ < text_.size() ? parseEscape() : letter;
    }
    fail("a string does not end");
  }

  TextField parseValue(const std::string& name, int depth) {
    constexpr int kDeepest = 100;
    const char first = peek();
    TextField field{.name = name, .start = at_};
    if (take('{') || take('<')) {
      if (depth > kDeepest) fail("it is nested too deeply");
      while (!take(first == '{' ? '}' : '>')) parseStatement(field, depth + 1);
    } else if (first == '"' || first == '\'') {
      while (peek() == '"' || peek() == '\'') field.value += parseString();
    } else {
      field.value = parseWord();
    }
    field.end = taken_;
    return field;
  }

  void parseStatement(TextField& message, int depth) {
    peek();
    const size_t start = at_;
    const size_t first = message.fields.size();
    const std::string name = parseWord();
    take(':');
    if (!take('[')) {
      message.fields.push_back(parseValue(name, depth));
    } else {
      for (; !take(']'); take(',')) message.fields.push_back(parseValue(name, depth));
    }
    if (!take(',')) take(';');
    for (TextField& field : message.fields | std::views::drop(first))
      std::tie(field.statementStart, field.statementEnd) = std::pair(start, taken_);
  }

  std::string_view text_;
  size_t at_;
  // The end of the last token.
  size_t taken_ = 0;
};

}  // namespace

std::vector<TextField> TextField::all(std::string_view child) const {
  std::vector<TextField> found;
  std::ranges::copy_if(fields, std::back_inserter(found),
                       [&](const TextField& each) { return each.name == child; });
  return found;
}

std::string TextField::valueOf(std::string_view child) const {
  const std::vector<TextField> found = all(child);
  return found.empty() ? "" : found.back().value;
}

TextProto::TextProto(std::string text)
    : text_(std::move(text)), root_(TextParser(text_).parseAll()) {}

void TextProto::replaceValue(const TextField& field, const std::string& value) {
  *this = TextProto(text_.replace(field.start, field.end - field.start, value));
}

void TextProto::set(const TextField& message, std::string_view name, const std::string& statement) {
  std::vector<TextField> old = message.all(name);
  if (old.empty()) return append(message, statement);
  old.erase(std::ranges::unique(old, {}, &TextField::statementStart).begin(), old.end());
  for (const TextField& field : std::views::reverse(old))
    text_.replace(field.statementStart, field.statementEnd - field.statementStart,
                  &field == old.data() ? statement : "");
  *this = TextProto(text_);
}

void TextProto::append(const TextField& message, const std::string& statement) {
  if (statement.empty()) return;
  if (!message.name.empty()) {
    text_.insert(message.end - 1, (text_[message.end - 2] == ' ' ? "" : " ") + statement + " ");
  } else {
    text_ += (text_.empty() || text_.ends_with('\n') ? "" : "\n") + statement + "\n";
  }
  *this = TextProto(text_);
}

std::string quotedForProto(std::string_view text) {
  std::string escaped;
  for (const unsigned char letter : text) {
    const bool isPlain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
    escaped +=
        isPlain ? std::string(1, static_cast<char>(letter)) : fmt::format("\\{:03o}", letter);
  }
  return '"' + escaped + '"';
}

}  // namespace recfuse
