// Tests and global functions.

#include "text/jinja/builtins.h"

#include <array>
#include <ctime>

#include "core/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace godwit::jinja {
namespace {

template <class... Types>
Value is_one_of(const Value& self, const Arguments& /*arguments*/) {
  return (self.is<Types>() || ...);
}

template <Operator kOp>
Value compare(const Value& self, const Arguments& arguments) {
  return apply(kOp, self, arguments.required(0, "other"));
}

template <bool kWanted>
Value is_boolean(const Value& self, const Arguments& /*arguments*/) {
  return self.is<bool>() && self.truthy() == kWanted;
}

bool leaves_remainder(const Value& value, const Value& divisor, int64_t remainder) {
  return equal(apply(Operator::kModulo, value, divisor), remainder);
}

Value is_iterable(const Value& self, const Arguments& /*arguments*/) {
  return self.text() || self.list() || self.dict() || self.is<Undefined>();
}

Value is_sequence(const Value& self, const Arguments& arguments) {
  if (self.list()) return self.list()->kind != ListKind::kGenerator;
  return is_iterable(self, arguments);
}

Value is_same_as(const Value& self, const Arguments& arguments) {
  const Value& other = arguments.required(0, "other");
  if (self.list() || self.dict()) return self.list() == other.list() && self.dict() == other.dict();
  return self.type_name() == other.type_name() && equal(self, other);
}

constexpr NamedBuiltin kTests[] = {
    {"defined", [](const Value& v, const Arguments&) -> Value { return !v.is<Undefined>(); }},
    {"undefined", is_one_of<Undefined>},
    {"none", is_one_of<None>},
    {"string", [](const Value& v, const Arguments&) -> Value { return v.text() != nullptr; }},
    {"mapping", [](const Value& v, const Arguments&) -> Value { return v.dict() != nullptr; }},
    {"iterable", is_iterable},
    {"sequence", is_sequence},
    {"true", is_boolean<true>},
    {"false", is_boolean<false>},
    {"boolean", is_one_of<bool>},
    {"integer", is_one_of<int64_t, WideInteger>},
    {"float", is_one_of<double>},
    {"number", is_one_of<bool, int64_t, WideInteger, double>},
    {"even",
     [](const Value& v, const Arguments&) -> Value { return leaves_remainder(v, int64_t{2}, 0); }},
    {"odd",
     [](const Value& v, const Arguments&) -> Value { return leaves_remainder(v, int64_t{2}, 1); }},
    {"divisibleby",
     [](const Value& v, const Arguments& a) -> Value {
       return leaves_remainder(v, a.required(0, "num"), 0);
     }},
    {"sameas", is_same_as},
    {"in", compare<Operator::kIn>},
    {"equalto", compare<Operator::kEqual>},
    {"eq", compare<Operator::kEqual>},
    {"==", compare<Operator::kEqual>},
    {"ne", compare<Operator::kNotEqual>},
    {"!=", compare<Operator::kNotEqual>},
    {"lt", compare<Operator::kLess>},
    {"<", compare<Operator::kLess>},
    {"le", compare<Operator::kLessEqual>},
    {"<=", compare<Operator::kLessEqual>},
    {"gt", compare<Operator::kGreater>},
    {">", compare<Operator::kGreater>},
    {"ge", compare<Operator::kGreaterEqual>},
    {">=", compare<Operator::kGreaterEqual>},
};

Dict dict_of(const Arguments& arguments) {
  Dict dict;
  if (!arguments.positional.empty()) dict = arguments.positional[0].as_dict();
  for (const auto& [name, value] : arguments.named) dict.set(name, value);
  return dict;
}

Value range(const Value& /*self*/, const Arguments& arguments) {
  constexpr size_t kMaxItems = 100'000;  // as in Jinja's sandbox
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.required(has_start ? 1 : 0, "stop").as_integer();
  const int64_t step = arguments.integer(2, "step", 1);
  require(step != 0, "a range's step is zero");
  Items items;
  int64_t i = has_start ? arguments.positional[0].as_integer() : 0;
  while (step > 0 ? i < stop : i > stop) {
    require(items.size() < kMaxItems, "a range has more than {} items", kMaxItems);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(items));
}

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  const Value message = to_string(arguments.required(0, "message"));
  fail("{:.1000}", message.text()->view());
}

Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const std::string format(arguments.required(0, "format").as_text().view());
  spend_steps(100 + format.size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> buffer{};
  return Text({buffer.data(), std::strftime(buffer.data(), buffer.size(), format.c_str(), &local)});
}

constexpr NamedBuiltin kGlobals[] = {
    {"dict", [](const Value&, const Arguments& a) -> Value { return dict_of(a); }},
    {"namespace",
     [](const Value&, const Arguments& a) -> Value { return Namespace{share(dict_of(a))}; }},
    {"range", range},
    {"raise_exception", raise_exception},
    {"strftime_now", strftime_now},
};

}  // namespace

Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name) {
  for (const NamedBuiltin& entry : table) {
    if (entry.name == name) return entry.function;
  }
  return nullptr;
}

Builtin test_named(std::string_view name) {
  const Builtin test = find_builtin(kTests, name);
  if (test == nullptr) fail("the test '{:.80}' is not supported", name);
  return test;
}

Builtin find_global(std::string_view name) { return find_builtin(kGlobals, name); }

}  // namespace godwit::jinja
