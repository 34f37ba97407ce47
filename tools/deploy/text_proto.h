// Reads and edits protobuf's text format in place, so that comments, layout and unknown fields
// stay. protobuf's own parser needs the schema, and keeps none of those.
#pragma once

#include <string>
#include <vector>

namespace recfuse {

// One value. Each item of a list is a field of its own.
struct TextField {
  std::string name;
  // Of a number, a word or a string, without quotes or escapes.
  std::string value;
  std::vector<TextField> fields;
  // Where its value is in the text, and where the whole `name: value` or `name [ ... ]` is.
  size_t start = 0;
  size_t end = 0;
  size_t statementStart = 0;
  size_t statementEnd = 0;

  std::vector<TextField> all(std::string_view child) const;
  // That of the last such field. Empty if there is none.
  std::string valueOf(std::string_view child) const;
};

class TextProto {
 public:
  // Raises Error, with the line.
  explicit TextProto(std::string text);

  const std::string& text() const { return text_; }
  const TextField& root() const { return root_; }
  std::string textOf(const TextField& field) const {
    return text_.substr(field.start, field.end - field.start);
  }

  // After an edit, the fields that were read before it are void.
  void replaceValue(const TextField& field, const std::string& value);
  // The statement takes the place of all of that name in `message`, or goes at its end.
  void set(const TextField& message, std::string_view name, const std::string& statement);
  void append(const TextField& message, const std::string& statement);

 private:
  std::string text_;
  TextField root_;
};

std::string quotedForProto(std::string_view text);

}  // namespace recfuse
