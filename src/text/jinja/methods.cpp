// The methods of strings and dicts.

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace godwit::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// The part of `text` that `view` points into.
Text part_of(const Text& text, std::string_view view) {
  const auto begin = static_cast<size_t>(view.data() - text.view().data());
  return text.slice(begin, begin + view.size());
}

template <Sides kSides>
Value strip_method(const Value& self, const Arguments& arguments) {
  std::optional<std::string_view> characters;
  if (const Value* given = arguments.given(0, "chars")) characters = given->as_text().view();
  return part_of(*self.text(), strip(self.text()->view(), kSides, characters));
}

template <Sides kSide>
Value has_affix(const Value& self, const Arguments& arguments) {
  require(arguments.positional.size() == 1, "startswith and endswith take one argument");
  const std::string_view text = self.text()->view();
  const auto matches = [&](const Value& value) {
    const std::string_view affix = value.as_text().view();
    spend_on_scan(affix.size() + 16);
    return kSide == Sides::kLeft ? text.starts_with(affix) : text.ends_with(affix);
  };
  const List* choices = arguments.positional[0].list();
  if (choices == nullptr) return matches(arguments.positional[0]);
  return std::any_of(choices->items.begin(), choices->items.end(), matches);
}

template <Case kCase>
Value case_method(const Value& self, const Arguments& /*arguments*/) {
  return change_case(*self.text(), kCase);
}

Items split_words(const Text& text, int64_t max_splits) {
  Items words;
  std::string_view rest = strip(text.view(), Sides::kLeft);
  while (!rest.empty()) {
    const std::string_view word = std::ssize(words) == max_splits ? rest : first_word(rest);
    words.emplace_back(part_of(text, word));
    rest = strip(rest.substr(word.size()), Sides::kLeft);
  }
  return words;
}

Value split(const Value& self, const Arguments& arguments) {
  const Text& text = *self.text();
  const int64_t max_splits = arguments.integer(1, "maxsplit", -1);
  const Value* given = arguments.given(0, "sep");
  if (given == nullptr) return Value(split_words(text, max_splits));

  const std::string_view separator = given->as_text().view();
  require(!separator.empty(), "cannot split at an empty separator");
  Items parts;
  for (size_t begin = 0;;) {
    const size_t end =
        std::ssize(parts) == max_splits ? kNotFound : find(text.view(), separator, begin);
    parts.emplace_back(text.slice(begin, end));
    if (end == kNotFound) return Value(std::move(parts));
    begin = end + separator.size();
  }
}

Value replace_method(const Value& self, const Arguments& arguments) {
  return replace(*self.text(), arguments.required(0, "old").as_text().view(),
                 arguments.required(1, "new").as_text(), arguments.integer(2, "count", -1));
}

Value find_in_text(const Value& self, const Arguments& arguments) {
  require(arguments.positional.size() == 1, "find takes one argument");
  const std::string_view text = self.text()->view();
  const size_t at = find(text, arguments.positional[0].as_text().view());
  return at == kNotFound ? -1 : static_cast<int64_t>(count_characters(text.substr(0, at)));
}

Value join(const Value& self, const Arguments& arguments) {
  const Value list = arguments.required(0, "iterable").to_list();
  Text joined;
  for (const Value& item : list.list()->items) {
    if (&item != list.list()->items.data()) joined.append(*self.text());
    print(item, joined);
  }
  return joined;
}

// Fields are {}, {0} or {name}, without a format specification.
Value format(const Value& self, const Arguments& arguments) {
  const Text& pattern = *self.text();
  const std::string_view view = pattern.view();
  spend_steps(view.size());
  Text result;
  size_t next_index = 0;
  for (size_t at = 0; at < view.size(); ++at) {
    const bool doubled = view.substr(at, 2) == "{{" || view.substr(at, 2) == "}}";
    if (doubled || view[at] != '{') {
      result.append(pattern, at, at + 1);
      at += doubled ? 1 : 0;
      continue;
    }
    const size_t close = view.find('}', at);
    require(close != kNotFound, "a format field has no end");
    const std::string_view field = view.substr(at + 1, close - at - 1);
    require(field.find_first_of(":!.[") == kNotFound, "the format field '{:.40}' is not supported",
            field);
    size_t index = field.empty() ? next_index++ : kNotFound;
    std::from_chars(field.data(), field.data() + field.size(), index);
    print(arguments.required(index, field.substr(0, 256)), result);
    at = close;
  }
  return result;
}

constexpr NamedBuiltin kStringMethods[] = {
    {"strip", strip_method<Sides::kBoth>},
    {"lstrip", strip_method<Sides::kLeft>},
    {"rstrip", strip_method<Sides::kRight>},
    {"startswith", has_affix<Sides::kLeft>},
    {"endswith", has_affix<Sides::kRight>},
    {"lower", case_method<Case::kLower>},
    {"upper", case_method<Case::kUpper>},
    {"capitalize", case_method<Case::kCapitalized>},
    {"title", case_method<Case::kTitle>},
    {"split", split},
    {"replace", replace_method},
    {"find", find_in_text},
    {"join", join},
    {"format", format},
};

Value get(const Value& self, const Arguments& arguments) {
  const Value* value = self.dict()->find(arguments.required(0, "key"));
  if (value == nullptr) value = arguments.find(1, "default");
  return value == nullptr ? Value(None{}) : *value;
}

Value items(const Value& self, const Arguments& /*arguments*/) {
  Items pairs;
  for (const auto& [key, value] : self.dict()->entries()) {
    pairs.emplace_back(Items{key, value}, ListKind::kTuple);
  }
  return Value(std::move(pairs));
}

Value values(const Value& self, const Arguments& /*arguments*/) {
  Items all;
  for (const auto& entry : self.dict()->entries()) all.push_back(entry.second);
  return Value(std::move(all));
}

constexpr NamedBuiltin kDictMethods[] = {
    {"get", get},
    {"items", items},
    {"keys", [](const Value& self, const Arguments&) { return self.to_list(); }},
    {"values", values},
};

}  // namespace

Builtin find_method(const Value& object, std::string_view name) {
  if (object.text()) return find_builtin(kStringMethods, name);
  return object.dict() ? find_builtin(kDictMethods, name) : nullptr;
}

Value call_method(const Value& object, std::string_view name, const Arguments& arguments) {
  const Builtin method = find_method(object, name);
  if (method == nullptr) fail("{} has no {}", object.type_name(), name);
  return method(object, arguments);
}

}  // namespace godwit::jinja
