#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "text/jinja/text.h"
#include "text/utf8.h"

namespace godwit::jinja {
namespace {

using Kind = Token::Kind;

constexpr size_t kNotFound = std::string_view::npos;

// Names are compared at every look-up, which must stay about one step's work.
constexpr size_t kMaxNameBytes = 256;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_name(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

// Jinja reads every line ending as "\n", and drops the last.
std::string normalize_newlines(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (source.substr(at, 2) != "\r\n") text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  MeteredVector<Token> run() {
    while (!rest_.empty()) {
      read_data();
      if (!rest_.empty()) read_tag();
    }
    emit(Kind::kEnd, "the end of the template");
    return std::move(tokens_);
  }

  int line() const { return line_; }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  bool accept(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    take(text.size());
    return true;
  }

  void skip_space() { take(rest_.size() - strip(rest_, Sides::kLeft).size()); }

  void emit(Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  void read_data() {
    size_t end = rest_.find('{');
    while (end != kNotFound && std::string_view("{%#").find(peek(end + 1)) == kNotFound) {
      end = rest_.find('{', end + 1);
    }
    const bool began_line = at_line_start_;
    std::string_view data = take(end);
    if (peek(2) == '-') {
      data = strip(data, Sides::kRight);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t last_line = data.rfind('\n') + 1;
      if ((last_line > 0 || began_line) && strip(data.substr(last_line), Sides::kLeft).empty()) {
        data = data.substr(0, last_line);
      }
    }
    if (!data.empty()) emit(Kind::kData, data);
  }

  void read_tag() {
    const char type = take(2)[1];
    if (!accept("-")) accept("+");
    if (type == '#') return skip_comment();

    const std::string_view close = type == '{' ? "}}" : "%}";
    emit(type == '{' ? Kind::kOutputBegin : Kind::kBlockBegin, type == '{' ? "{{" : "{%");
    open_braces_ = 0;
    for (skip_space(); open_braces_ > 0 || !accept_tag_end(close); skip_space()) {
      require(!rest_.empty(), "a tag has no closing {}", close);
      read_token();
    }
    emit(Kind::kTagEnd, close);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    require(end != kNotFound, "a comment has no end");
    const bool has_sign = end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+');
    take(has_sign ? end - 1 : end);
    accept_tag_end("#}");
  }

  bool accept_tag_end(std::string_view close) {
    const bool trims_newline = close != "}}";
    const char sign = peek();
    const size_t sign_size = sign == '-' || (sign == '+' && trims_newline) ? 1 : 0;
    if (!rest_.substr(sign_size).starts_with(close)) return false;
    take(sign_size + close.size());
    if (sign == '-') skip_space();
    if (sign_size == 0 && trims_newline) accept("\n");
    return true;
  }

  void read_token() {
    if (peek() == '"' || peek() == '\'') return read_string();
    if (is_digit(peek())) return read_number();
    if (starts_name(peek())) return read_name();
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(pair)) return emit(Kind::kSymbol, pair);
    }
    const std::string_view symbol = take(decode_utf8(rest_, 0).size);
    require(std::string_view("+-*/%~<>=.,:|()[]{}").find(symbol) != kNotFound, "unexpected '{}'",
            symbol);
    if (symbol == "{") ++open_braces_;
    if (symbol == "}") --open_braces_;
    emit(Kind::kSymbol, symbol);
  }

  void read_name() {
    size_t size = 1;
    while (starts_name(peek(size)) || is_digit(peek(size))) ++size;
    require(size <= kMaxNameBytes, "a name is longer than {} characters", kMaxNameBytes);
    emit(Kind::kName, take(size));
  }

  void read_number() {
    const auto skip_digits = [&](size_t at) {
      while (is_digit(peek(at)) || (peek(at) == '_' && is_digit(peek(at + 1)))) ++at;
      return at;
    };
    const size_t whole = skip_digits(0);
    size_t size = whole;
    const bool is_index = tokens_.back().kind == Kind::kSymbol && tokens_.back().text == ".";
    if (!is_index && peek(size) == '.' && is_digit(peek(size + 1))) size = skip_digits(size + 1);
    if (!is_index && (peek(size) == 'e' || peek(size) == 'E')) {
      const size_t exponent = size + (peek(size + 1) == '-' || peek(size + 1) == '+' ? 2 : 1);
      if (is_digit(peek(exponent))) size = skip_digits(exponent);
    }
    emit(size == whole ? Kind::kInteger : Kind::kFloat, take(size));
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      require(!rest_.empty(), "a string has no closing quote");
      text += accept("\\") ? read_escape() : std::string(take(1));
    }
    emit(Kind::kString, text);
  }

  // Python's escapes. An unknown one keeps its backslash.
  std::string read_escape() {
    if (accept("\n")) return {};
    if (const size_t at = std::string_view("\\'\"abfnrtv").find(peek()); at != kNotFound) {
      take(1);
      return {"\\'\"\a\b\f\n\r\t\v"[at]};
    }
    if (accept("x")) return read_code(2, 16);
    if (accept("u")) return read_code(4, 16);
    if (accept("U")) return read_code(8, 16);
    size_t octal = 0;
    while (octal < 3 && peek(octal) >= '0' && peek(octal) <= '7') ++octal;
    return octal > 0 ? read_code(octal, 8) : "\\";
  }

  std::string read_code(size_t count, int base) {
    const std::string_view digits = take(count);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    require(static_cast<size_t>(end - digits.data()) == count && code <= 0x10ffff &&
                (code < 0xd800 || code > 0xdfff),
            "the escape ending in '{}' is not a character", digits);
    return encode_utf8(code);
  }

  std::string_view rest_;
  MeteredVector<Token> tokens_;
  int line_ = 1;
  int open_braces_ = 0;  // so that {{ {'a': {}} }} ends in the right place
  bool at_line_start_ = true;
};

}  // namespace

MeteredVector<Token> tokenize(std::string_view source) {
  const std::string text = normalize_newlines(source);
  Lexer lexer(text);
  try {
    return lexer.run();
  } catch (const Error& error) {
    fail("line {}: {}", lexer.line(), error.what());
  }
}

}  // namespace godwit::jinja
