#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace godwit::jinja {

Value::Value(Text text) : data_(Shared<Text>(share(std::move(text)))) {}

Value::Value(Dict dict) : data_(Shared<Dict>(share(std::move(dict)))) {}

Value::Value(Items items, ListKind kind) {
  spend_steps(items.size());
  int nesting = 1;
  for (const Value& item : items) nesting = std::max(nesting, item.nesting_when_stored());
  data_ = Shared<List>(share(List{std::move(items), kind, nesting}));
}

Value::Value(Builtin builtin, Value self) {
  const int nesting = self.nesting_when_stored();
  data_ = Shared<BoundFunction>(share(BoundFunction{builtin, std::move(self), nesting}));
}

int64_t Value::as_integer() const {
  if (!is_integral()) fail("expected an integer, found {}", type_name());
  return is<bool>() ? static_cast<int64_t>(*get<bool>()) : *get<int64_t>();
}

double Value::as_number() const {
  if (!is_number()) fail("expected a number, found {}", type_name());
  return is<double>() ? *get<double>() : static_cast<double>(as_integer());
}

const Text& Value::as_text() const {
  if (text() == nullptr) fail("expected a string, found {}", type_name());
  return *text();
}

const Dict& Value::as_dict() const {
  if (dict() == nullptr) fail("expected a dict, found {}", type_name());
  return *dict();
}

bool Value::truthy() const {
  if (is_number()) return as_number() != 0;
  if (text()) return !text()->empty();
  if (list()) return !list()->items.empty() || list()->kind == ListKind::kGenerator;
  if (dict()) return !dict()->entries().empty();
  return !is<Undefined>() && !is<None>();
}

Value Value::to_list() const {
  if (list()) return *this;
  Items items;
  if (dict()) {
    for (const auto& entry : dict()->entries()) items.push_back(entry.first);
  } else if (text()) {
    const auto offsets = character_offsets(text()->view());
    for (size_t i = 1; i < offsets.size(); ++i) {
      items.emplace_back(text()->slice(offsets[i - 1], offsets[i]));
    }
  } else if (!is<Undefined>()) {
    fail("cannot iterate over {}", type_name());
  }
  return Value(std::move(items));
}

std::string_view Value::type_name() const {
  constexpr std::array<std::string_view, std::variant_size_v<decltype(data_)>> kNames = {
      "an undefined value",
      "none",
      "a boolean",
      "an integer",
      "a float",
      "an integer of over 64 bits",
      "a string",
      "a list",
      "a dict",
      "a function",
      "a namespace",
      "a loop",
      "a macro"};
  return kNames[data_.index()];
}

int Value::nesting_when_stored() const {
  if (is<Namespace>() || is<Loop>() || is<Macro>()) {
    fail("{} cannot be stored in a list, dict or namespace", type_name());
  }
  int nesting = 0;
  if (list()) nesting = list()->nesting;
  if (dict()) nesting = dict()->nesting();
  if (function()) nesting = function()->nesting;
  if (nesting >= kMaxNesting) fail("a value nests deeper than {} levels", kMaxNesting);
  return nesting + 1;
}

std::optional<Dict::Key> Dict::key_of(const Value& value) {
  if (value.text()) return value.text()->view();
  if (value.is_integral()) return value.as_integer();
  if (value.is<None>()) return Key();
  return std::nullopt;
}

const Value* Dict::find_key(const Key& key) const {
  if (const auto* text = std::get_if<std::string_view>(&key)) spend_on_scan(text->size());
  const auto found = index_.find(key);
  return found == index_.end() ? nullptr : &entries_[found->second].second;
}

const Value* Dict::find(const Value& key) const {
  const std::optional<Key> known = key_of(key);
  return known ? find_key(*known) : nullptr;
}

const Value* Dict::find(std::string_view key) const { return find_key(key); }

void Dict::set(const Value& key, Value value) {
  const std::optional<Key> known = key_of(key);
  if (!known) fail("{} cannot be a dict's key", key.type_name());
  nesting_ = std::max(nesting_, value.nesting_when_stored());
  if (key.text()) spend_on_scan(key.text()->size());
  const auto [found, is_new] = index_.try_emplace(*known, entries_.size());
  if (is_new) entries_.emplace_back(key, Value());
  entries_[found->second].second = std::move(value);
}

void Dict::set(std::string_view key, Value value) {
  set(Value(Text(key, Author::kTemplate)), std::move(value));
}

const Value* Arguments::find(size_t index, std::string_view name) const {
  if (index < positional.size()) return &positional[index];
  spend_steps(named.size());
  for (const auto& [key, value] : named) {
    if (key == name) return &value;
  }
  return nullptr;
}

const Value& Arguments::required(size_t index, std::string_view name) const {
  const Value* value = find(index, name);
  if (value == nullptr) fail("the argument '{}' is missing", name);
  return *value;
}

const Value* Arguments::given(size_t index, std::string_view name) const {
  const Value* value = find(index, name);
  return value != nullptr && value->is<None>() ? nullptr : value;
}

bool Arguments::flag(size_t index, std::string_view name) const {
  const Value* value = find(index, name);
  return value != nullptr && value->truthy();
}

int64_t Arguments::integer(size_t index, std::string_view name, int64_t fallback) const {
  const Value* value = given(index, name);
  return value == nullptr ? fallback : value->as_integer();
}

}  // namespace godwit::jinja
