#include "text/jinja/interpreter.h"

#include <algorithm>
#include <map>
#include <span>

#include "core/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace godwit::jinja {

/// The variables of the template, one turn of a loop, a macro call or a captured block. An `if` has
/// none of its own.
struct Scope {
  const Scope* parent = nullptr;
  std::map<std::string_view, Value, std::less<>, Metered<std::pair<const std::string_view, Value>>>
      variables;
};

namespace {

using Kind = Expression::Kind;

// Levels of statements and expressions in progress, through all macro calls.
constexpr int kMaxRecursion = 600;

enum class Flow { kNext, kBreak, kContinue };

class Interpreter {
 public:
  explicit Interpreter(const Dict& variables) : variables_(variables) {}

  Text render(const Body& body, Scope scope) {
    Text out;
    run(body, scope, out);
    return out;
  }

  int line() const { return line_; }

 private:
  Flow run(const Body& body, Scope& scope, Text& out) {
    const Descent descent(depth_, kMaxRecursion);
    for (const Statement& statement : body) {
      line_ = statement.line;
      spend_steps();
      if (const Flow flow = run(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow run(const Statement& statement, Scope& scope, Text& out) {
    const auto& expressions = statement.expressions;
    switch (statement.kind) {
      case Statement::Kind::kOutput:
        print(evaluate(expressions[0], scope), out);
        break;
      case Statement::Kind::kIf: {
        size_t branch = 0;
        while (branch < expressions.size() && !holds(expressions[branch], scope)) ++branch;
        return run(statement.bodies[branch], scope, out);
      }
      case Statement::Kind::kFor:
        return run_loop(statement, scope, out);
      case Statement::Kind::kSet:
        assign(expressions[0], evaluate(expressions[1], scope), scope);
        break;
      case Statement::Kind::kCapture:
        assign(expressions[0], capture(statement, scope), scope);
        break;
      case Statement::Kind::kFilter:
        print(capture(statement, scope), out);
        break;
      case Statement::Kind::kMacro:
        assign(expressions[0], Macro{.definition = &statement, .scope = &scope}, scope);
        break;
      case Statement::Kind::kBreak:
        return Flow::kBreak;
      case Statement::Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow run_loop(const Statement& loop, const Scope& scope, Text& out) {
    const auto scope_of = [&](const Value& item) {
      Scope inner{.parent = &scope};
      assign(loop.expressions[0], item, inner);
      return inner;
    };
    const Value sequence = evaluate(loop.expressions[1], scope).to_list();
    Items items;
    for (const Value& item : sequence.list()->items) {
      const Expression& condition = loop.expressions[2];
      spend_steps();
      if (condition.constant.truthy() || holds(condition, scope_of(item))) items.push_back(item);
    }
    for (size_t index = 0; index < items.size(); ++index) {
      Scope inner = scope_of(items[index]);
      inner.variables["loop"] = Loop{.items = &items, .index = index};
      if (run(loop.bodies[0], inner, out) == Flow::kBreak) break;
    }
    Scope inner{.parent = &scope};
    return items.empty() ? run(loop.bodies[1], inner, out) : Flow::kNext;
  }

  Value capture(const Statement& block, const Scope& scope) {
    Scope inner{.parent = &scope};
    inner.variables[kCaptured] = render(block.bodies[0], {.parent = &scope});
    return evaluate(block.expressions.back(), inner);
  }

  void assign(const Expression& target, Value value, Scope& scope) {
    spend_steps();
    if (target.kind == Kind::kVariable) {
      scope.variables[target.name] = std::move(value);
    } else if (target.kind == Kind::kAttribute) {
      const Value object = evaluate(target.operands[0], scope);
      require(object.is<Namespace>(), "cannot set '{}' on {}", target.name, object.type_name());
      object.get<Namespace>()->attributes->set(target.name, std::move(value));
    } else {
      const Value list = value.to_list();
      const Items& items = list.list()->items;
      require(items.size() == target.operands.size(), "cannot unpack {} values into {} names",
              items.size(), target.operands.size());
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    }
  }

  bool holds(const Expression& condition, const Scope& scope) {
    return evaluate(condition, scope).truthy();
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    const Descent descent(depth_, kMaxRecursion);
    spend_steps();
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case Kind::kConstant:
        return expression.constant;
      case Kind::kVariable:
        return look_up(expression.name, scope);
      case Kind::kList:
      case Kind::kTuple:
      case Kind::kDict:
        return evaluate_collection(expression, scope);
      case Kind::kAttribute:
        return get_attribute(operand(0), expression.name);
      case Kind::kItem:
        return get_item(operand(0), operand(1));
      case Kind::kSlice:
        return get_slice(operand(0), operand(1), operand(2), operand(3));
      case Kind::kCall:
        return call(expression, scope);
      case Kind::kFilter:
        return filter_named(expression.name)(operand(0), arguments_of(expression, scope));
      case Kind::kTest:
        return test_named(expression.name)(operand(0), arguments_of(expression, scope));
      case Kind::kNamed:
        return operand(0);
      case Kind::kNot:
        return !operand(0).truthy();
      case Kind::kNegate:
        return negate(operand(0));
      case Kind::kBinary: {
        const Value left = operand(0);
        return apply(expression.op, left, operand(1));
      }
      case Kind::kAnd:
      case Kind::kOr: {
        Value left = operand(0);
        return left.truthy() == (expression.kind == Kind::kOr) ? std::move(left) : operand(1);
      }
      case Kind::kConditional:
        return operand(operand(1).truthy() ? 0 : 2);
    }
    return {};
  }

  Value look_up(std::string_view name, const Scope& innermost) const {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent) {
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return found->second;
      spend_steps();
    }
    if (const Value* value = variables_.find(name)) return *value;
    const Builtin function = find_global(name);
    return function == nullptr ? Value() : Value(function, {});
  }

  Value evaluate_collection(const Expression& collection, const Scope& scope) {
    Items items;
    for (const Expression& item : collection.operands) items.push_back(evaluate(item, scope));
    if (collection.kind == Kind::kList) return Value(std::move(items));
    if (collection.kind == Kind::kTuple) return Value(std::move(items), ListKind::kTuple);
    Dict dict;
    for (size_t i = 0; i < items.size(); i += 2) dict.set(items[i], items[i + 1]);
    return dict;
  }

  Arguments arguments_of(const Expression& call, const Scope& scope) {
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      if (argument.kind == Kind::kNamed) {
        arguments.named.emplace_back(argument.name, evaluate(argument, scope));
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    return arguments;
  }

  Value call(const Expression& expression, const Scope& scope) {
    const Value callee = evaluate(expression.operands[0], scope);
    const Arguments arguments = arguments_of(expression, scope);
    if (const auto* macro = callee.get<Macro>()) return call_macro(*macro, arguments);
    const BoundFunction* bound = callee.function();
    if (bound == nullptr) {
      fail("cannot call '{}', which is {}", expression.operands[0].name, callee.type_name());
    }
    return bound->function(bound->self, arguments);
  }

  Value call_macro(const Macro& macro, const Arguments& arguments) {
    const Statement& definition = *macro.definition;
    const auto parameters = std::span(definition.expressions).subspan(1);
    Scope scope{.parent = macro.scope};
    size_t used = 0;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Value* given = arguments.find(i, parameters[i].name);
      used += given == nullptr ? 0 : 1;
      Value value = given == nullptr ? evaluate(parameters[i], scope) : *given;
      scope.variables[parameters[i].name] = std::move(value);
    }
    require(used == arguments.positional.size() + arguments.named.size(),
            "the macro '{}' is given an argument that it does not take",
            definition.expressions[0].name);
    const int caller_line = line_;
    Text text = render(definition.bodies[0], std::move(scope));
    line_ = caller_line;
    return text;
  }

  const Dict& variables_;
  int line_ = 1;
  int depth_ = 0;
};

}  // namespace

Text render(const Body& body, const Dict& variables) {
  Interpreter interpreter(variables);
  try {
    return interpreter.render(body, {});
  } catch (const Error& error) {
    fail("line {}: {}", interpreter.line(), error.what());
  }
}

}  // namespace godwit::jinja
