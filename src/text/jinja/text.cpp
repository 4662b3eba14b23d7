#include "text/jinja/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "text/utf8.h"

namespace godwit::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// Python's str.isspace.
bool is_space(char32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == 0x85 || category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

std::string_view first_character(std::string_view text) {
  return text.substr(0, decode_utf8(text, 0).size);
}

std::string_view last_character(std::string_view text) {
  for (size_t size = std::min<size_t>(4, text.size()); size > 1; --size) {
    const std::string_view end = text.substr(text.size() - size);
    if (decode_utf8(end, 0).size == size) return end;
  }
  return text.substr(text.size() - 1);
}

}  // namespace

void Text::append(std::string_view bytes, Author author) {
  bytes_.append(bytes);
  authors_.append(bytes.size(), static_cast<char>(author));
}

void Text::append(const Text& other, size_t begin, size_t end) {
  bytes_.append(other.bytes_, begin, end - begin);
  authors_.append(other.authors_, begin, end - begin);
}

Text Text::slice(size_t begin, size_t end) const {
  Text part;
  part.append(*this, begin, end);
  return part;
}

MeteredVector<size_t> character_offsets(std::string_view text) {
  MeteredVector<size_t> offsets;
  offsets.reserve(count_characters(text) + 1);
  for (size_t at = 0; at < text.size(); at += decode_utf8(text, at).size) offsets.push_back(at);
  offsets.push_back(text.size());
  return offsets;
}

size_t count_characters(std::string_view text) {
  spend_on_scan(4 * text.size());
  size_t count = 0;
  for (size_t at = 0; at < text.size(); at += decode_utf8(text, at).size) ++count;
  return count;
}

size_t find(std::string_view text, std::string_view part, size_t from) {
  if (from + part.size() > text.size()) return kNotFound;
  if (part.empty()) return from;
  const auto* found = static_cast<const char*>(
      memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  const size_t at = found == nullptr ? kNotFound : static_cast<size_t>(found - text.data());
  spend_on_scan(2 * (std::min(at, text.size()) - from + part.size()));
  return at;
}

std::string_view strip(std::string_view text, Sides sides,
                       std::optional<std::string_view> characters) {
  const auto goes = [&](std::string_view character) {
    spend_steps();
    if (characters) return find(*characters, character) != kNotFound;
    return is_space(decode_utf8(character, 0).code);
  };
  while (sides != Sides::kRight && !text.empty() && goes(first_character(text))) {
    text.remove_prefix(first_character(text).size());
  }
  while (sides != Sides::kLeft && !text.empty() && goes(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return text;
}

std::string_view first_word(std::string_view text) {
  text = strip(text, Sides::kLeft);
  size_t end = 0;
  while (end < text.size() && !is_space(decode_utf8(text, end).code)) {
    end += decode_utf8(text, end).size;
  }
  spend_steps(end);
  return text.substr(0, end);
}

Text replace(const Text& text, std::string_view old, const Text& replacement, int64_t count) {
  Text result;
  size_t done = 0;
  for (size_t at = find(text.view(), old); at != kNotFound && count != 0; count -= count > 0) {
    spend_steps(2);
    result.append(text, done, at);
    result.append(replacement);
    done = at + old.size();
    if (done == text.size()) break;
    // The empty string occurs between characters.
    at = old.empty() ? done + decode_utf8(text.view(), done).size : find(text.view(), old, done);
  }
  result.append(text, done);
  return result;
}

Text change_case(const Text& text, Case target) {
  spend_steps(2 * text.size());
  Text result;
  bool in_word = false;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = decode_utf8(text.view(), at);
    const auto code = static_cast<utf8proc_int32_t>(next.code);
    const bool upper = target == Case::kUpper || (target == Case::kCapitalized && at == 0) ||
                       (target == Case::kTitle && !in_word);
    const utf8proc_int32_t changed = upper ? utf8proc_toupper(code) : utf8proc_tolower(code);
    if (changed == code) {
      result.append(text, at, at + next.size);
    } else {
      result.append(encode_utf8(static_cast<char32_t>(changed)), text.author(at));
    }
    in_word = utf8proc_toupper(code) != utf8proc_tolower(code);
    at += next.size;
  }
  return result;
}

}  // namespace godwit::jinja
