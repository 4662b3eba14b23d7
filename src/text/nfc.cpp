#include "text/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/unicode_versions.h"
#include "text/utf8.h"

namespace godwit {
namespace {

using Codes = std::vector<utf8proc_int32_t>;

// Below this no character changes under NFC or combines with the one before it.
constexpr char32_t kFirstCombining = 0x300;

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

void append_decomposed(Codes& codes, char32_t code) {
  std::array<utf8proc_int32_t, 4> parts{};  // the longest canonical decomposition
  const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(),
                                             parts.size(), UTF8PROC_DECOMPOSE, nullptr);
  codes.insert(codes.end(), parts.begin(), parts.begin() + count);
}

// utf8proc's own ordering is quadratic in the length of a run of marks.
void order_marks(Codes& codes) {
  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto first = codes.begin(); first != codes.end();) {
    first = std::find_if_not(first, codes.end(), is_starter);
    const auto last = std::find_if(first, codes.end(), is_starter);
    std::stable_sort(first, last,
                     [](auto a, auto b) { return combining_class(a) < combining_class(b); });
    first = last;
  }
}

// Moves decomposed `codes` to the end of `text`, composed.
void flush(Codes& codes, std::string& text) {
  if (codes.empty()) return;
  order_marks(codes);
  const auto count =
      utf8proc_normalize_utf32(codes.data(), std::ssize(codes),
                               static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
  codes.resize(static_cast<size_t>(count));
  for (const utf8proc_int32_t code : codes) text += encode_utf8(static_cast<char32_t>(code));
  codes.clear();
}

}  // namespace

std::string to_nfc(std::string_view text) {
  std::string normalized;
  normalized.reserve(text.size());
  Codes pending;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = decode_utf8(text, at);
    const size_t end = at + next.size;
    const bool settled = next.code < kFirstCombining &&
                         (end == text.size() || decode_utf8(text, end).code < kFirstCombining);
    if (settled || !next.valid() || is_inert_in_nfc(next.code)) {
      flush(pending, normalized);
      normalized += text.substr(at, next.size);
    } else {
      append_decomposed(pending, next.code);
    }
    at = end;
  }
  flush(pending, normalized);
  return normalized;
}

}  // namespace godwit
