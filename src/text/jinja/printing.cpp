#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace godwit::jinja {
namespace {

// Python and JSON write finite numbers alike.
bool print_number(const Value& value, Text& out) {
  spend_steps(4);
  if (const auto* wide = value.get<WideInteger>()) {
    out.append(*wide->digits);
  } else if (const auto* integer = value.get<int64_t>()) {
    // Templates number some of their control tokens, and digits can spell none by themselves.
    out.append(std::to_string(*integer), Author::kTemplate);
  } else if (const auto* real = value.get<double>()) {
    const std::string digits = std::isnan(*real) ? "nan" : fmt::format("{}", *real);
    out.append(digits);
    if (digits.find_first_of(".en") == std::string::npos) out.append(".0");
  } else {
    return false;
  }
  return true;
}

// Appends `text` in quotes. `escape(code)` spells a character, or is empty to keep it as it is.
template <class Escape>
void print_quoted(const Text& text, char quote, const Escape& escape, Text& out) {
  spend_steps(text.size() / 2);
  out.append({&quote, 1});
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = decode_utf8(text.view(), at);
    std::string escaped;
    if (next.code == '\\' || next.code == static_cast<char32_t>(quote)) {
      escaped = {'\\', text.view()[at]};
    } else if (next.code < ' ' || next.code > '~') {
      escaped = escape(static_cast<uint32_t>(next.code));
    }
    if (!escaped.empty()) {
      spend_steps(4);
      out.append(text, done, at);
      out.append(escaped);
      done = at + next.size;
    }
    at += next.size;
  }
  out.append(text, done);
  out.append({&quote, 1});
}

// The escape of `code` if it is in `controls`, which `letters` name.
std::string short_escape(uint32_t code, std::string_view controls, std::string_view letters) {
  const size_t at = code < ' ' ? controls.find(static_cast<char>(code)) : std::string_view::npos;
  return at == std::string_view::npos ? std::string() : std::string{'\\', letters[at]};
}

std::string python_escape(uint32_t code) {
  if (auto escaped = short_escape(code, "\n\r\t", "nrt"); !escaped.empty()) return escaped;
  const char category = *utf8proc_category_string(static_cast<utf8proc_int32_t>(code));
  if (category != 'C' && category != 'Z') return {};
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(uint32_t code, bool ensure_ascii) {
  if (auto escaped = short_escape(code, "\n\r\t\b\f", "nrtbf"); !escaped.empty()) return escaped;
  if (code >= ' ' && !ensure_ascii) return {};
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
}

void print_repr(const Value& value, Text& out) {
  if (const Text* text = value.text()) {
    const auto has = [&](char c) { return text->view().find(c) != std::string_view::npos; };
    print_quoted(*text, has('\'') && !has('"') ? '"' : '\'', python_escape, out);
  } else if (value.is<Undefined>()) {
    out.append("Undefined");
  } else {
    print(value, out);
  }
}

void print_list(const List& list, Text& out) {
  const bool tuple = list.kind == ListKind::kTuple;
  out.append(tuple ? "(" : "[");
  for (const Value& item : list.items) {
    if (&item != list.items.data()) out.append(", ");
    print_repr(item, out);
  }
  if (tuple && list.items.size() == 1) out.append(",");
  out.append(tuple ? ")" : "]");
}

void print_dict(const Dict& dict, Text& out) {
  out.append("{");
  for (const auto& entry : dict.entries()) {
    if (&entry != dict.entries().data()) out.append(", ");
    print_repr(entry.first, out);
    out.append(": ");
    print_repr(entry.second, out);
  }
  out.append("}");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void write(const Value& value) {
    const auto* real = value.get<double>();
    if (value.text()) {
      const auto escape = [&](uint32_t code) { return json_escape(code, style_.ensure_ascii); };
      print_quoted(*value.text(), '"', escape, out_);
    } else if (value.list()) {
      write_container("[", value.list()->items, "]");
    } else if (value.dict()) {
      write_dict(value.dict()->entries());
    } else if (value.is<None>()) {
      out_.append("null");
    } else if (value.is<bool>()) {
      out_.append(value.truthy() ? "true" : "false");
    } else if (real != nullptr && std::isnan(*real)) {
      out_.append("NaN");
    } else if (real != nullptr && std::isinf(*real)) {
      out_.append(*real < 0 ? "-Infinity" : "Infinity");
    } else if (!print_number(value, out_)) {
      fail("{} cannot be written as JSON", value.type_name());
    }
  }

 private:
  void write(const std::pair<Value, Value>& entry) {
    const std::string_view quote = entry.first.text() ? "" : "\"";
    out_.append(quote);
    write(entry.first);
    out_.append(quote);
    out_.append(style_.key_separator);
    write(entry.second);
  }

  void write_dict(Dict::Entries entries) {
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(),
                       [](const auto& a, const auto& b) { return less(a.first, b.first); });
    }
    write_container("{", entries, "}");
  }

  template <class Elements>
  void write_container(std::string_view open, const Elements& elements, std::string_view close) {
    out_.append(open);
    ++depth_;
    for (const auto& element : elements) {
      if (&element != elements.data()) out_.append(style_.item_separator);
      start_line();
      write(element);
    }
    --depth_;
    if (!elements.empty()) start_line();
    out_.append(close);
  }

  void start_line() {
    spend_steps(2);
    if (!style_.indent) return;
    spend_steps(depth_);
    out_.append("\n");
    for (size_t level = 0; level < depth_; ++level) out_.append(*style_.indent);
  }

  const JsonStyle& style_;
  Text& out_;
  size_t depth_ = 0;
};

}  // namespace

void print(const Value& value, Text& out) {
  spend_steps();
  if (value.text()) {
    out.append(*value.text());
  } else if (value.list()) {
    print_list(*value.list(), out);
  } else if (value.dict()) {
    print_dict(*value.dict(), out);
  } else if (value.is<None>()) {
    out.append("None");
  } else if (value.is<bool>()) {
    out.append(value.truthy() ? "True" : "False");
  } else if (!value.is<Undefined>() && !print_number(value, out)) {
    fail("{} cannot be printed", value.type_name());
  }
}

Value to_string(const Value& value) {
  if (value.text()) return value;
  Text text;
  print(value, text);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonWriter(style, text).write(value);
  return text;
}

}  // namespace godwit::jinja
