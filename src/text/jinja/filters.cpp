#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace godwit::jinja {
namespace {

Items items_of(const Value& iterable) {
  const Value list = iterable.to_list();
  spend_steps(list.list()->items.size());
  return list.list()->items;
}

Value generator(Items items) { return Value(std::move(items), ListKind::kGenerator); }

// The arguments that a filter such as `map` hands on.
Arguments after(const Arguments& arguments, size_t count) {
  spend_steps(arguments.positional.size());
  return {.positional = Items(arguments.positional.begin() + count, arguments.positional.end()),
          .named = arguments.named};
}

// Follows a path such as 'function.name' or 'pairs.0'. With no path, returns `item`.
Value follow(Value item, const Value* path) {
  if (path == nullptr) return item;
  if (path->text() == nullptr) return get_item(item, *path);
  for (const Value& part : items_of(call_method(*path, "split", {.positional = {Text(".")}}))) {
    const std::string_view name = part.text()->view();
    int64_t index = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), index);
    const bool is_index = error == std::errc() && end == name.data() + name.size();
    item = get_item(item, is_index ? Value(index) : part);
  }
  return item;
}

// ---- Strings and numbers

template <Case kCase>
Value case_filter(const Value& self, const Arguments& /*arguments*/) {
  return change_case(*to_string(self).text(), kCase);
}

Value replace_filter(const Value& self, const Arguments& arguments) {
  return replace(*to_string(self).text(), to_string(arguments.required(0, "old")).text()->view(),
                 *to_string(arguments.required(1, "new")).text(),
                 arguments.integer(2, "count", -1));
}

// An indent is given as itself or as a number of spaces.
Value indent_of(const Value& width) {
  return width.text() ? width : apply(Operator::kMultiply, Text(" "), width);
}

Value indent(const Value& self, const Arguments& arguments) {
  const Value* width = arguments.find(0, "width");
  const Value margin = indent_of(width == nullptr ? Value(int64_t{4}) : *width);
  const Value unix_text = replace(self.as_text(), "\r\n", Text("\n"), -1);
  const Items lines = items_of(call_method(unix_text, "split", {.positional = {Text("\n")}}));
  Text result;
  for (const Value& line : lines) {
    const bool first = &line == lines.data();
    if (!first) result.append("\n");
    if (first ? arguments.flag(1, "first") : line.truthy() || arguments.flag(2, "blank")) {
      result.append(*margin.text());
    }
    result.append(*line.text());
  }
  return result;
}

// transformers' version, which leaves HTML and non-ASCII characters alone.
Value tojson(const Value& self, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.flag(0, "ensure_ascii"),
                  .sort_keys = arguments.flag(3, "sort_keys")};
  Value margin;
  if (const Value* width = arguments.given(1, "indent")) {
    margin = indent_of(*width);
    style.indent = margin.text()->view();
    style.item_separator = ",";
  }
  if (const Value* separators = arguments.given(2, "separators")) {
    const List* pair = separators->list();
    require(pair != nullptr && pair->items.size() == 2, "tojson needs two separators");
    style.item_separator = pair->items[0].as_text().view();
    style.key_separator = pair->items[1].as_text().view();
  }
  return to_json(self, style);
}

template <class Number>
std::optional<Number> parse_number(const Value& value) {
  if (value.text() == nullptr) return std::nullopt;
  std::string_view text = strip(value.text()->view(), Sides::kBoth);
  spend_steps(text.size());
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> real_of(const Value& value) {
  require(!value.is<Undefined>(), "cannot convert an undefined value to a number");
  return value.is_number() ? value.as_number() : parse_number<double>(value);
}

Value to_float(const Value& self, const Arguments& arguments) {
  if (const auto real = real_of(self)) return *real;
  const Value* fallback = arguments.find(0, "default");
  return fallback == nullptr ? Value(0.0) : *fallback;
}

Value to_int(const Value& self, const Arguments& arguments) {
  if (self.is_integral()) return self.as_integer();
  if (const auto integer = parse_number<int64_t>(self)) return *integer;
  if (const auto real = real_of(self); real && std::isfinite(*real)) {
    require(std::abs(*real) < 0x1p63, "an integer does not fit 64 bits");
    return static_cast<int64_t>(*real);
  }
  const Value* fallback = arguments.find(0, "default");
  return fallback == nullptr ? Value(int64_t{0}) : *fallback;
}

Value or_default(const Value& self, const Arguments& arguments) {
  if (arguments.flag(1, "boolean") ? self.truthy() : !self.is<Undefined>()) return self;
  const Value* fallback = arguments.find(0, "default_value");
  return fallback == nullptr ? Value(Text()) : *fallback;
}

// ---- Sequences

Value length(const Value& self, const Arguments& /*arguments*/) {
  if (self.text()) return static_cast<int64_t>(count_characters(self.text()->view()));
  return int64_t{std::ssize(self.to_list().list()->items)};
}

Value dict_items(const Value& self, const Arguments& /*arguments*/) {
  return generator(self.is<Undefined>() ? Items() : items_of(call_method(self, "items", {})));
}

Value reverse(const Value& self, const Arguments& /*arguments*/) {
  const Value reversed =
      get_slice(self.text() ? self : self.to_list(), None{}, None{}, int64_t{-1});
  return self.text() ? reversed : generator(items_of(reversed));
}

Value join(const Value& self, const Arguments& arguments) {
  Items items = items_of(self);
  for (Value& item : items) item = follow(item, arguments.given(1, "attribute"));
  const Value* separator = arguments.find(0, "d");
  return call_method(to_string(separator == nullptr ? Value() : *separator), "join",
                     {.positional = {Value(std::move(items))}});
}

Value map(const Value& self, const Arguments& arguments) {
  Items items = self.truthy() ? items_of(self) : Items();
  if (arguments.positional.empty()) {
    const Value* fallback = arguments.given(0, "default");
    for (Value& item : items) {
      item = follow(item, &arguments.required(0, "attribute"));
      if (item.is<Undefined>() && fallback != nullptr) item = *fallback;
    }
  } else {
    const Builtin filter = filter_named(arguments.positional[0].as_text().view());
    const Arguments rest = after(arguments, 1);
    for (Value& item : items) item = filter(item, rest);
  }
  return generator(std::move(items));
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& self, const Arguments& arguments) {
  const Value* path = kByAttribute ? &arguments.required(0, "") : nullptr;
  const size_t test_index = kByAttribute ? 1 : 0;
  Builtin test = [](const Value& value, const Arguments&) { return value; };
  Arguments rest;
  if (test_index < arguments.positional.size()) {
    test = test_named(arguments.positional[test_index].as_text().view());
    rest = after(arguments, test_index + 1);
  }
  Items items = self.truthy() ? items_of(self) : Items();
  std::erase_if(
      items, [&](const Value& item) { return test(follow(item, path), rest).truthy() != kKeep; });
  return generator(std::move(items));
}

// Items, each after the key that it is compared by.
using Keyed = Dict::Entries;

Keyed with_keys(const Value& iterable, const Value* path, bool case_sensitive) {
  Keyed keyed;
  for (const Value& item : items_of(iterable)) {
    Value key = follow(item, path);
    if (key.text() && !case_sensitive) key = change_case(*key.text(), Case::kLower);
    keyed.emplace_back(std::move(key), item);
  }
  return keyed;
}

Keyed with_keys(const Value& iterable, const Arguments& arguments, size_t first_index) {
  return with_keys(iterable, arguments.given(first_index + 1, "attribute"),
                   arguments.flag(first_index, "case_sensitive"));
}

Value sorted(Keyed keyed, bool descending) {
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& a, const auto& b) {
    return descending ? less(b.first, a.first) : less(a.first, b.first);
  });
  Items items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return Value(std::move(items));
}

Value sort(const Value& self, const Arguments& arguments) {
  return sorted(with_keys(self, arguments, 1), arguments.flag(0, "reverse"));
}

Value dictsort(const Value& self, const Arguments& arguments) {
  const Value* by = arguments.find(1, "by");
  const Value position = int64_t{by != nullptr && by->as_text().view() == "value" ? 1 : 0};
  return sorted(
      with_keys(call_method(self, "items", {}), &position, arguments.flag(0, "case_sensitive")),
      arguments.flag(2, "reverse"));
}

template <bool kLargest>
Value extreme(const Value& self, const Arguments& arguments) {
  return get_item(sorted(with_keys(self, arguments, 0), kLargest), int64_t{0});
}

Value unique(const Value& self, const Arguments& arguments) {
  Dict seen;
  for (const auto& [key, item] : with_keys(self, arguments, 0)) {
    if (seen.find(key) == nullptr) seen.set(key, item);
  }
  return generator(items_of(call_method(std::move(seen), "values", {})));
}

constexpr NamedBuiltin kFilters[] = {
    {"trim",
     [](const Value& v, const Arguments& a) { return call_method(to_string(v), "strip", a); }},
    {"length", length},
    {"count", length},
    {"tojson", tojson},
    {"string", [](const Value& v, const Arguments&) { return to_string(v); }},
    {"safe", [](const Value& v, const Arguments&) { return to_string(v); }},
    {"default", or_default},
    {"d", or_default},
    {"lower", case_filter<Case::kLower>},
    {"upper", case_filter<Case::kUpper>},
    {"capitalize", case_filter<Case::kCapitalized>},
    {"title", case_filter<Case::kTitle>},
    {"replace", replace_filter},
    {"indent", indent},
    {"int", to_int},
    {"float", to_float},
    {"abs", [](const Value& v, const Arguments&) { return v.as_number() < 0 ? negate(v) : v; }},
    {"list", [](const Value& v, const Arguments&) { return Value(items_of(v)); }},
    {"first", [](const Value& v, const Arguments&) { return get_item(v.to_list(), int64_t{0}); }},
    {"last", [](const Value& v, const Arguments&) { return get_item(v.to_list(), int64_t{-1}); }},
    {"items", dict_items},
    {"reverse", reverse},
    {"join", join},
    {"map", map},
    {"select", select<true, false>},
    {"reject", select<false, false>},
    {"selectattr", select<true, true>},
    {"rejectattr", select<false, true>},
    {"sort", sort},
    {"dictsort", dictsort},
    {"min", extreme<false>},
    {"max", extreme<true>},
    {"unique", unique},
};

}  // namespace

Builtin filter_named(std::string_view name) {
  const Builtin filter = find_builtin(kFilters, name);
  if (filter == nullptr) fail("the filter '{:.80}' is not supported", name);
  return filter;
}

}  // namespace godwit::jinja
