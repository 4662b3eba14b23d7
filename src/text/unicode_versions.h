#pragma once

#include <string_view>

// Token ids must not depend on which Unicode version the installed PCRE2 and utf8proc know. These
// functions pin both to what the `tokenizers` library does.

namespace godwit {

/// For a character whose class (letter, mark, number, space or other) PCRE2 may judge differently,
/// an old character of the right class and the same length in UTF-8. Otherwise empty.
std::string_view stand_in_for_splitting(char32_t code);

/// Whether normalisation must leave `code` alone and combine nothing across it.
bool is_inert_in_nfc(char32_t code);

}  // namespace godwit
