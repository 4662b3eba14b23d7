// What a template can call: filters, tests, global functions and methods.
#pragma once

#include <span>
#include <string_view>

#include "text/jinja/value.h"

namespace godwit::jinja {

/// These throw if there is none of that name.
Builtin filter_named(std::string_view name);
Builtin test_named(std::string_view name);

/// These return null if there is none.
Builtin find_global(std::string_view name);
Builtin find_method(const Value& object, std::string_view name);

struct NamedBuiltin {
  std::string_view name;
  Builtin function;
};

Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name);

/// Throws if there is no such method. Several filters are methods by another name.
Value call_method(const Value& object, std::string_view name, const Arguments& arguments);

}  // namespace godwit::jinja
