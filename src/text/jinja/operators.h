// Python's operators, with Jinja's rules for attributes and undefined values.
#pragma once

#include "text/jinja/value.h"

namespace godwit::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kIn,
  kNotIn,
};

Value apply(Operator op, const Value& left, const Value& right);

Value negate(const Value& value);

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

/// `object.name`: a method, or else an entry.
Value get_attribute(const Value& object, std::string_view name);

/// `object[key]`: an entry, or else a method.
Value get_item(const Value& object, const Value& key);

/// `object[start:stop:step]`, where a bound that was left out is none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace godwit::jinja
