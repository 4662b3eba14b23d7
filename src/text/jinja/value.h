// The values of a template, which behave like Python's. All but namespaces are immutable, as they
// are in the sandbox that transformers uses.
#pragma once

#include <map>
#include <memory>
#include <utility>
#include <variant>

#include "text/jinja/text.h"

namespace godwit::jinja {

class Dict;
class Value;
struct Arguments;
struct BoundFunction;
struct List;
struct Scope;
struct Statement;

using Items = MeteredVector<Value>;

/// A filter, test, method or global function. `self` is what it is applied to.
using Builtin = Value (*)(const Value& self, const Arguments& arguments);

struct Undefined {};
struct None {};

/// An integer in JSON that does not fit 64 bits, as schemas give for bounds. It can only be
/// printed.
struct WideInteger {
  std::shared_ptr<const Text> digits;
};

// The next three cannot be stored in a list, dict or namespace. So values form no cycles, and none
// outlives the scope that it points into.
struct Namespace {
  std::shared_ptr<Dict> attributes;
};
struct Loop {
  const Items* items;
  size_t index;
};
struct Macro {
  const Statement* definition;
  const Scope* scope;
};

/// A generator, such as the result of `select`, is true even when empty.
enum class ListKind { kList, kTuple, kGenerator };

class Value {
 public:
  Value() = default;
  template <class T>
    requires std::same_as<T, None> || std::same_as<T, bool> || std::same_as<T, int64_t> ||
             std::same_as<T, double> || std::same_as<T, WideInteger> ||
             std::same_as<T, Namespace> || std::same_as<T, Loop> || std::same_as<T, Macro>
  Value(T value) : data_(std::move(value)) {}
  Value(Text text);
  Value(Dict dict);
  explicit Value(Items items, ListKind kind = ListKind::kList);
  Value(Builtin builtin, Value self);

  /// Each of these is null unless the value is of that type.
  template <class T>
  const T* get() const {
    return std::get_if<T>(&data_);
  }
  const Text* text() const { return shared<Text>(); }
  const List* list() const { return shared<List>(); }
  const Dict* dict() const { return shared<Dict>(); }
  const BoundFunction* function() const { return shared<BoundFunction>(); }

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(data_);
  }
  /// As in Python, booleans are integers.
  bool is_integral() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integral() || is<double>(); }

  /// These throw if the value is of another type.
  int64_t as_integer() const;
  double as_number() const;
  const Text& as_text() const;
  const Dict& as_dict() const;

  bool truthy() const;

  /// A list of what a `for` loop would visit.
  Value to_list() const;

  /// As in "a string", for errors.
  std::string_view type_name() const;

  /// The nesting of a container that holds this value. Throws if none may.
  int nesting_when_stored() const;

 private:
  template <class T>
  using Shared = std::shared_ptr<const T>;

  template <class T>
  const T* shared() const {
    const auto* pointer = get<Shared<T>>();
    return pointer == nullptr ? nullptr : pointer->get();
  }

  std::variant<Undefined, None, bool, int64_t, double, WideInteger, Shared<Text>, Shared<List>,
               Shared<Dict>, Shared<BoundFunction>, Namespace, Loop, Macro>
      data_;
};

struct List {
  Items items;
  ListKind kind;
  int nesting;
};

struct BoundFunction {
  Builtin function;
  Value self;
  int nesting;
};

/// Keeps its entries in the order of insertion.
class Dict {
 public:
  using Entries = MeteredVector<std::pair<Value, Value>>;

  const Entries& entries() const { return entries_; }
  int nesting() const { return nesting_; }

  const Value* find(const Value& key) const;
  const Value* find(std::string_view key) const;

  void set(const Value& key, Value value);
  void set(std::string_view key, Value value);

 private:
  // A string key is viewed in its own entry.
  using Key = std::variant<std::monostate, int64_t, std::string_view>;

  static std::optional<Key> key_of(const Value& value);
  const Value* find_key(const Key& key) const;

  Entries entries_;
  std::map<Key, size_t, std::less<>, Metered<std::pair<const Key, size_t>>> index_;
  int nesting_ = 1;
};

/// The arguments of a call.
struct Arguments {
  Items positional;
  MeteredVector<std::pair<std::string_view, Value>> named;

  /// The argument at `index` or called `name`, or null.
  const Value* find(size_t index, std::string_view name) const;
  /// Throws if it is absent.
  const Value& required(size_t index, std::string_view name) const;
  /// Null also when the argument is none.
  const Value* given(size_t index, std::string_view name) const;
  bool flag(size_t index, std::string_view name) const;
  int64_t integer(size_t index, std::string_view name, int64_t fallback) const;
};

template <class T>
std::shared_ptr<T> share(T value) {
  return std::allocate_shared<T>(Metered<T>(), std::move(value));
}

}  // namespace godwit::jinja
