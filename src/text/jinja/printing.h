#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace godwit::jinja {

/// Appends Python's `str(value)`.
void print(const Value& value, Text& out);

/// `value` itself if it is a string, or else what it prints as.
Value to_string(const Value& value);

/// The options of Python's `json.dumps`.
struct JsonStyle {
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
};

Text to_json(const Value& value, const JsonStyle& style);

}  // namespace godwit::jinja
