// Strings, and the operations of Python's `str` that templates use.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/budget.h"

namespace godwit::jinja {

/// Who wrote a byte. What a builtin makes up, such as JSON's punctuation, counts as the user's.
enum class Author : char { kUser, kTemplate };

/// UTF-8 in which each byte remembers its author through slicing and joining. That is how control
/// tokens in a template are told from their spelling in a message, whatever the template does.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Author author = Author::kUser) { append(bytes, author); }

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  Author author(size_t at) const { return static_cast<Author>(authors_[at]); }

  void append(std::string_view bytes, Author author = Author::kUser);
  void append(const Text& other, size_t begin = 0, size_t end = std::string_view::npos);
  Text slice(size_t begin, size_t end = std::string_view::npos) const;

 private:
  using Bytes = std::basic_string<char, std::char_traits<char>, Metered<char>>;

  Bytes bytes_;
  Bytes authors_;
};

/// The offset of each character, and then the size. A broken character counts as one.
MeteredVector<size_t> character_offsets(std::string_view text);

size_t count_characters(std::string_view text);

/// Like `std::string_view::find`, in linear time.
size_t find(std::string_view text, std::string_view part, size_t from = 0);

enum class Sides { kLeft, kRight, kBoth };

/// Removes `characters`, or else white space, from the ends of `text`.
std::string_view strip(std::string_view text, Sides sides,
                       std::optional<std::string_view> characters = std::nullopt);

/// The first run of characters that are not white space.
std::string_view first_word(std::string_view text);

/// Replaces the first `count` occurrences, or all if it is negative.
Text replace(const Text& text, std::string_view old, const Text& replacement, int64_t count);

enum class Case { kLower, kUpper, kCapitalized, kTitle };

Text change_case(const Text& text, Case target);

}  // namespace godwit::jinja
