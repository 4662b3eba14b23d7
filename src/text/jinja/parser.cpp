// Recursive descent, with Jinja's precedence: filters bind tighter than any binary operator, and
// `~` lies between addition and multiplication.

#include "text/jinja/parser.h"

#include <algorithm>
#include <charconv>
#include <span>

#include "core/error.h"
#include "text/jinja/lexer.h"

namespace godwit::jinja {
namespace {

using Kind = Expression::Kind;
using Expressions = MeteredVector<Expression>;

struct Infix {
  std::string_view spelling;
  Operator op;
  int precedence;
};

constexpr int kComparison = 0;
constexpr int kUnary = 5;
constexpr Infix kInfixes[] = {
    {"==", Operator::kEqual, kComparison},
    {"!=", Operator::kNotEqual, kComparison},
    {"<", Operator::kLess, kComparison},
    {"<=", Operator::kLessEqual, kComparison},
    {">", Operator::kGreater, kComparison},
    {">=", Operator::kGreaterEqual, kComparison},
    {"in", Operator::kIn, kComparison},
    {"not", Operator::kNotIn, kComparison},
    {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},
    {"*", Operator::kMultiply, 3},
    {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3},
    {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, 4},
};

void attach(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  require(parent.height <= kMaxNesting, "an expression nests deeper than {} levels", kMaxNesting);
  parent.operands.push_back(std::move(operand));
}

template <class... Operands>
Expression node(Kind kind, Operands... operands) {
  Expression parent{.kind = kind};
  (attach(parent, std::move(operands)), ...);
  return parent;
}

Expression named(std::string_view name, Expression expression) {
  expression.name = name;
  return expression;
}

Expression constant(Value value) { return {.constant = std::move(value)}; }

Expression variable(std::string_view name) { return named(name, node(Kind::kVariable)); }

Expression binary(Operator op, Expression left, Expression right) {
  Expression result = node(Kind::kBinary, std::move(left), std::move(right));
  result.op = op;
  return result;
}

template <class Number>
Expression number(const std::string& digits) {
  Number value{};
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  require(result.ec == std::errc(), "the number {:.40} is out of range", digits);
  return constant(value);
}

class ExpressionParser {
 public:
  explicit ExpressionParser(std::span<const Token> tokens) : tokens_(tokens) {}

  int line() const { return peek().line; }

 protected:
  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(ahead, tokens_.size() - 1)]; }

  const Token& next() {
    const Token& token = peek();
    if (tokens_.size() > 1) tokens_ = tokens_.subspan(1);
    return token;
  }

  // Whether a keyword or symbol comes next.
  bool at(std::string_view text, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
           token.text == text;
  }

  bool accept(std::string_view text) {
    if (!at(text)) return false;
    next();
    return true;
  }

  [[noreturn]] void fail_expecting(std::string_view what) const {
    fail("expected {}, found {}", what,
         peek().kind == Token::Kind::kEnd ? peek().text : fmt::format("'{:.40}'", peek().text));
  }

  void expect(std::string_view text) {
    if (!accept(text)) fail_expecting(fmt::format("'{}'", text));
  }

  const std::string& expect_name() {
    if (peek().kind != Token::Kind::kName) fail_expecting("a name");
    return next().text;
  }

  Descent descend() { return {depth_, kMaxNesting}; }

  // Calls `parse_one` for each of the comma-separated items before `close`.
  template <class ParseOne>
  void parse_items(std::string_view close, const ParseOne& parse_one) {
    while (!at(close)) {
      parse_one();
      if (!accept(",")) break;
    }
    expect(close);
  }

  // One item, or several as a tuple that needs no parentheses.
  template <class ParseOne>
  Expression parse_tuple(const ParseOne& parse_one) {
    Expression first = parse_one();
    if (!at(",")) return first;
    Expression tuple = node(Kind::kTuple, std::move(first));
    while (accept(",") && !at(")") && peek().kind != Token::Kind::kTagEnd) {
      attach(tuple, parse_one());
    }
    return tuple;
  }

  Expression parse_expressions() {
    return parse_tuple([&] { return parse_expression(); });
  }

  Expression parse_expression() {
    const Descent descent = descend();
    Expression value = parse_or();
    while (accept("if")) {
      Expression condition = parse_or();
      Expression otherwise = accept("else") ? parse_expression() : constant({});
      value =
          node(Kind::kConditional, std::move(value), std::move(condition), std::move(otherwise));
    }
    return value;
  }

  Expression parse_or() {
    Expression left = parse_and();
    while (accept("or")) left = node(Kind::kOr, std::move(left), parse_and());
    return left;
  }

  Expression parse_filter(Expression subject) {
    Expression filter = named(expect_name(), node(Kind::kFilter, std::move(subject)));
    if (accept("(")) parse_arguments(filter);
    return filter;
  }

 private:
  Expression parse_and() {
    Expression left = parse_not();
    while (accept("and")) left = node(Kind::kAnd, std::move(left), parse_not());
    return left;
  }

  Expression parse_not() {
    if (!accept("not")) return parse_comparison();
    const Descent descent = descend();
    return node(Kind::kNot, parse_not());
  }

  const Infix* accept_infix(int precedence) {
    for (const Infix& infix : kInfixes) {
      if (infix.precedence != precedence || !accept(infix.spelling)) continue;
      if (infix.op == Operator::kNotIn) expect("in");
      return &infix;
    }
    return nullptr;
  }

  // `a < b < c` means `a < b and b < c`.
  Expression parse_comparison() {
    Expression result = parse_binary(kComparison + 1);
    std::optional<Expression> previous;
    while (const Infix* infix = accept_infix(kComparison)) {
      Expression right = parse_binary(kComparison + 1);
      result = previous ? node(Kind::kAnd, std::move(result), binary(infix->op, *previous, right))
                        : binary(infix->op, std::move(result), right);
      previous = std::move(right);
    }
    return result;
  }

  Expression parse_binary(int precedence) {
    if (precedence == kUnary) return parse_filters(parse_unary());
    Expression left = parse_binary(precedence + 1);
    while (const Infix* infix = accept_infix(precedence)) {
      left = binary(infix->op, std::move(left), parse_binary(precedence + 1));
    }
    return left;
  }

  Expression parse_unary() {
    if (!at("-") && !at("+")) return parse_postfix(parse_primary());
    const Descent descent = descend();
    if (next().text == "+") return binary(Operator::kAdd, constant(int64_t{0}), parse_unary());
    return node(Kind::kNegate, parse_unary());
  }

  Expression parse_filters(Expression subject) {
    while (at("|") || at("is")) {
      subject =
          next().text == "|" ? parse_filter(std::move(subject)) : parse_test(std::move(subject));
    }
    return subject;
  }

  Expression parse_test(Expression subject) {
    const bool negated = accept("not");
    Expression test = named(expect_name(), node(Kind::kTest, std::move(subject)));
    const bool ends = at("else") || at("or") || at("and") || peek().kind == Token::Kind::kTagEnd ||
                      (peek().kind == Token::Kind::kSymbol && !at("[") && !at("{"));
    if (accept("(")) {
      parse_arguments(test);
    } else if (!ends) {
      attach(test, parse_postfix(parse_primary()));
    }
    return negated ? node(Kind::kNot, std::move(test)) : std::move(test);
  }

  void parse_arguments(Expression& call) {
    parse_items(")", [&] {
      // `map('map', 'map', ...)` recurses once for each.
      require(call.operands.size() <= kMaxNesting, "a call has over {} arguments", kMaxNesting);
      if (!at("=", 1)) return attach(call, parse_expression());
      const std::string& name = expect_name();
      expect("=");
      attach(call, named(name, node(Kind::kNamed, parse_expression())));
    });
  }

  Expression parse_postfix(Expression object) {
    while (true) {
      if (accept("(")) {
        object = node(Kind::kCall, std::move(object));
        parse_arguments(object);
      } else if (accept("[")) {
        object = parse_subscript(std::move(object));
        expect("]");
      } else if (!accept(".")) {
        return object;
      } else if (peek().kind == Token::Kind::kInteger) {
        object = node(Kind::kItem, std::move(object), parse_primary());
      } else {
        object = named(expect_name(), node(Kind::kAttribute, std::move(object)));
      }
    }
  }

  Expression parse_subscript(Expression object) {
    const auto parse_bound = [&] {
      return at(":") || at("]") ? constant(None{}) : parse_expression();
    };
    if (at("]")) fail_expecting("an index");
    Expression start = parse_bound();
    if (!accept(":")) return node(Kind::kItem, std::move(object), std::move(start));
    Expression slice = node(Kind::kSlice, std::move(object), std::move(start), parse_bound());
    attach(slice, accept(":") ? parse_bound() : constant(None{}));
    return slice;
  }

  Expression parse_primary() {
    if (accept("true") || accept("True")) return constant(true);
    if (accept("false") || accept("False")) return constant(false);
    if (accept("none") || accept("None")) return constant(None{});
    if (peek().kind == Token::Kind::kName) return variable(next().text);
    if (peek().kind == Token::Kind::kInteger) return number<int64_t>(next().text);
    if (peek().kind == Token::Kind::kFloat) return number<double>(next().text);
    if (peek().kind != Token::Kind::kString) return parse_brackets();
    Text text;
    while (peek().kind == Token::Kind::kString) text.append(next().text, Author::kTemplate);
    return constant(std::move(text));
  }

  Expression parse_brackets() {
    Expression result;
    if (accept("(")) {
      result = at(")") ? node(Kind::kTuple) : parse_expressions();
      expect(")");
    } else if (accept("[")) {
      result = node(Kind::kList);
      parse_items("]", [&] { attach(result, parse_expression()); });
    } else if (accept("{")) {
      result = node(Kind::kDict);
      parse_items("}", [&] {
        attach(result, parse_expression());
        expect(":");
        attach(result, parse_expression());
      });
    } else {
      fail_expecting("an expression");
    }
    return result;
  }

  std::span<const Token> tokens_;
  int depth_ = 0;
};

class Parser : public ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Body parse_template() {
    Body body = parse_body();
    require(peek().kind == Token::Kind::kEnd, "unexpected '{}'", peek(1).text);
    return body;
  }

 private:
  using Type = Statement::Kind;

  // Stops before a tag that continues or ends the enclosing block.
  Body parse_body() {
    const Descent descent = descend();
    Body body;
    while (peek().kind != Token::Kind::kEnd) {
      const bool closes = at("elif", 1) || at("else", 1) || peek(1).text.starts_with("end");
      if (peek().kind == Token::Kind::kBlockBegin && closes) break;
      const Token& token = next();
      Statement& statement = body.emplace_back(Statement{.line = token.line});
      if (token.kind == Token::Kind::kData) {
        statement.expressions.push_back(constant(Text(token.text, Author::kTemplate)));
        continue;
      }
      if (token.kind == Token::Kind::kOutputBegin) {
        statement.expressions.push_back(parse_expressions());
      } else {
        parse_block(statement);
      }
      expect_tag_end();
    }
    return body;
  }

  void expect_tag_end() {
    if (peek().kind != Token::Kind::kTagEnd) fail_expecting("the end of the tag");
    next();
  }

  // Ends the current tag, reads a body, and opens the tag after it.
  void add_body(Statement& statement, bool in_loop) {
    expect_tag_end();
    const bool was_in_loop = std::exchange(in_loop_, in_loop);
    statement.bodies.push_back(parse_body());
    in_loop_ = was_in_loop;
    next();
  }

  void add_else(Statement& statement) {
    if (accept("else")) return add_body(statement, in_loop_);
    statement.bodies.emplace_back();
  }

  void parse_block(Statement& statement) {
    const std::string& tag = expect_name();
    if (tag == "break" || tag == "continue") {
      require(in_loop_, "'{}' is outside a loop", tag);
      statement.kind = tag == "break" ? Type::kBreak : Type::kContinue;
      return;
    }
    if (tag == "if") {
      parse_if(statement);
    } else if (tag == "for") {
      parse_for(statement);
    } else if (tag == "set") {
      parse_set(statement);
    } else if (tag == "macro") {
      parse_macro(statement);
    } else if (tag == "filter" || tag == "generation") {  // transformers' mark on training targets
      statement.kind = Type::kFilter;
      parse_capture(statement, tag == "filter");
    } else {
      fail("the tag '{}' is not supported", tag);
    }
    if (!statement.bodies.empty()) expect("end" + tag);
  }

  void parse_if(Statement& statement) {
    statement.kind = Type::kIf;
    do {
      statement.expressions.push_back(parse_tuple([&] { return parse_or(); }));
      add_body(statement, in_loop_);
    } while (accept("elif"));
    add_else(statement);
  }

  void parse_for(Statement& statement) {
    statement.kind = Type::kFor;
    statement.expressions.push_back(parse_target());
    expect("in");
    statement.expressions.push_back(parse_tuple([&] { return parse_or(); }));
    statement.expressions.push_back(accept("if") ? parse_expression() : constant(true));
    add_body(statement, true);
    add_else(statement);
  }

  void parse_set(Statement& statement) {
    Expression target = parse_target();
    if (accept(".")) target = named(expect_name(), node(Kind::kAttribute, std::move(target)));
    statement.expressions.push_back(std::move(target));
    statement.kind = accept("=") ? Type::kSet : Type::kCapture;
    if (statement.kind == Type::kCapture) return parse_capture(statement, accept("|"));
    statement.expressions.push_back(parse_expressions());
  }

  void parse_capture(Statement& statement, bool filtered) {
    Expression value = variable(kCaptured);
    for (; filtered; filtered = accept("|")) value = parse_filter(std::move(value));
    statement.expressions.push_back(std::move(value));
    add_body(statement, false);
  }

  void parse_macro(Statement& statement) {
    statement.kind = Type::kMacro;
    statement.expressions.push_back(variable(expect_name()));
    expect("(");
    parse_items(")", [&] {
      const std::string& name = expect_name();
      Expression fallback = accept("=") ? parse_expression() : constant({});
      statement.expressions.push_back(named(name, node(Kind::kNamed, std::move(fallback))));
    });
    add_body(statement, false);
  }

  Expression parse_target() {
    const Descent descent = descend();
    return parse_tuple([&] {
      if (!accept("(")) return variable(expect_name());
      Expression inner = parse_target();
      expect(")");
      return inner;
    });
  }

  bool in_loop_ = false;
};

}  // namespace

Body parse(std::string_view source) {
  const MeteredVector<Token> tokens = tokenize(source);
  Parser parser(tokens);
  try {
    return parser.parse_template();
  } catch (const Error& error) {
    fail("line {}: {}", parser.line(), error.what());
  }
}

}  // namespace godwit::jinja
