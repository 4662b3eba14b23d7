#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace godwit::jinja {
namespace {

void require_fits(bool overflowed) { require(!overflowed, "an integer does not fit 64 bits"); }

int64_t power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; --exponent) {
    spend_steps();
    require_fits(__builtin_mul_overflow(result, base, &result));
  }
  return result;
}

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  if (op == Operator::kAdd) {
    require_fits(__builtin_add_overflow(a, b, &result));
  } else if (op == Operator::kSubtract) {
    require_fits(__builtin_sub_overflow(a, b, &result));
  } else if (op == Operator::kMultiply) {
    require_fits(__builtin_mul_overflow(a, b, &result));
  } else if (op == Operator::kPower) {
    result = power(a, b);
  } else if (b == -1) {  // the one quotient that can overflow
    result = op == Operator::kModulo ? 0 : integer_arithmetic(Operator::kSubtract, 0, a);
  } else {
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == Operator::kModulo ? a % b + (rounded_up ? b : 0) : a / b - (rounded_up ? 1 : 0);
  }
  return result;
}

double float_arithmetic(Operator op, double a, double b) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kDivide) return a / b;
  if (op == Operator::kPower) return std::pow(a, b);
  spend_steps(64);  // fmod takes a turn for each bit between the exponents
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == Operator::kModulo ? remainder : std::round((a - remainder) / b);
}

// Appends the elements [begin, end) of a list, or those bytes of a string, to one like it.
class SequenceBuilder {
 public:
  explicit SequenceBuilder(const Value& like) : like_(like.list()) {}

  void append(const Value& from, size_t begin = 0, size_t end = std::string_view::npos) {
    spend_steps();
    if (like_ == nullptr) return text_.append(*from.text(), begin, end);
    const Items& items = from.list()->items;
    for (size_t i = begin; i < std::min(end, items.size()); ++i) items_.push_back(items[i]);
  }

  Value finish() {
    return like_ == nullptr ? Value(std::move(text_)) : Value(std::move(items_), like_->kind);
  }

 private:
  const List* like_;
  Text text_;
  Items items_;
};

bool is_sequence(const Value& value) { return value.text() != nullptr || value.list() != nullptr; }

Value repeat(const Value& sequence, int64_t count) {
  SequenceBuilder result(sequence);
  for (; count > 0; --count) result.append(sequence);
  return result.finish();
}

Value arithmetic(Operator op, const Value& a, const Value& b) {
  if (a.is_number() && b.is_number()) {
    const bool divides =
        op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
    require(!divides || b.truthy(), "division by zero");
    const bool fractional =
        op == Operator::kDivide || (op == Operator::kPower && b.as_number() < 0);
    if (a.is_integral() && b.is_integral() && !fractional) {
      return integer_arithmetic(op, a.as_integer(), b.as_integer());
    }
    return float_arithmetic(op, a.as_number(), b.as_number());
  }
  if (op == Operator::kAdd && ((a.text() && b.text()) || (a.list() && b.list()))) {
    SequenceBuilder result(a);
    result.append(a);
    result.append(b);
    return result.finish();
  }
  if (op == Operator::kMultiply && is_sequence(a)) return repeat(a, b.as_integer());
  if (op == Operator::kMultiply && is_sequence(b)) return repeat(b, a.as_integer());
  fail("cannot do this arithmetic on {} and {}", a.type_name(), b.type_name());
}

bool contains(const Value& container, const Value& element) {
  if (container.text()) {
    return find(container.text()->view(), element.as_text().view()) != std::string_view::npos;
  }
  if (container.dict()) return container.dict()->find(element) != nullptr;
  const Value list = container.to_list();
  return std::any_of(list.list()->items.begin(), list.list()->items.end(),
                     [&](const Value& item) { return equal(item, element); });
}

bool equal_dicts(const Dict& a, const Dict& b) {
  return a.entries().size() == b.entries().size() &&
         std::all_of(a.entries().begin(), a.entries().end(), [&](const auto& entry) {
           const Value* other = b.find(entry.first);
           return other != nullptr && equal(entry.second, *other);
         });
}

Value loop_attribute(const Loop& loop, std::string_view name) {
  const auto index = static_cast<int64_t>(loop.index);
  const int64_t length = std::ssize(*loop.items);
  if (name == "index0") return index;
  if (name == "index") return index + 1;
  if (name == "first") return index == 0;
  if (name == "last") return index == length - 1;
  if (name == "length") return length;
  if (name == "revindex0") return length - index - 1;
  if (name == "revindex") return length - index;
  if (name == "previtem" && index > 0) return (*loop.items)[loop.index - 1];
  if (name == "nextitem" && index < length - 1) return (*loop.items)[loop.index + 1];
  return {};
}

// The elements of a list, or the characters of a string, by position.
class Positions {
 public:
  explicit Positions(const Value& sequence) {
    if (sequence.text()) offsets_ = character_offsets(sequence.text()->view());
    size_ = sequence.text() ? std::ssize(offsets_) - 1 : std::ssize(sequence.list()->items);
  }

  int64_t size() const { return size_; }
  size_t offset(int64_t position) const {
    return offsets_.empty() ? static_cast<size_t>(position) : offsets_[position];
  }

 private:
  MeteredVector<size_t> offsets_;
  int64_t size_;
};

Value element_at(const Value& sequence, int64_t index) {
  const Positions positions(sequence);
  if (index < 0) index += positions.size();
  if (index < 0 || index >= positions.size()) return {};
  if (sequence.list()) return sequence.list()->items[index];
  return sequence.text()->slice(positions.offset(index), positions.offset(index + 1));
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kConcatenate:
      return arithmetic(Operator::kAdd, to_string(left), to_string(right));
    case Operator::kEqual:
      return equal(left, right);
    case Operator::kNotEqual:
      return !equal(left, right);
    case Operator::kLess:
      return less(left, right);
    case Operator::kLessEqual:
      return less(left, right) || equal(left, right);
    case Operator::kGreater:
      return apply(Operator::kLess, right, left);
    case Operator::kGreaterEqual:
      return apply(Operator::kLessEqual, right, left);
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

Value negate(const Value& value) {
  if (value.is_integral()) return integer_arithmetic(Operator::kSubtract, 0, value.as_integer());
  return -value.as_number();
}

bool equal(const Value& left, const Value& right) {
  spend_steps();
  if (left.text() && right.text()) {
    spend_on_scan(std::min(left.text()->size(), right.text()->size()));
    return left.text()->view() == right.text()->view();
  }
  if (left.is_integral() && right.is_integral()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() == right.as_number();
  if (left.list() && right.list()) {
    const List& a = *left.list();
    const List& b = *right.list();
    return a.kind == b.kind &&
           std::equal(a.items.begin(), a.items.end(), b.items.begin(), b.items.end(), equal);
  }
  if (left.dict() && right.dict()) return equal_dicts(*left.dict(), *right.dict());
  return (left.is<None>() && right.is<None>()) || (left.is<Undefined>() && right.is<Undefined>());
}

bool less(const Value& left, const Value& right) {
  spend_steps();
  if (left.is_integral() && right.is_integral()) return left.as_integer() < right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() < right.as_number();
  if (left.text() && right.text()) {
    spend_on_scan(std::min(left.text()->size(), right.text()->size()));
    return left.text()->view() < right.text()->view();
  }
  if (!left.list() || !right.list()) {
    fail("cannot order {} and {}", left.type_name(), right.type_name());
  }
  const Items& a = left.list()->items;
  const Items& b = right.list()->items;
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end(), equal);
  return in_b != b.end() && (in_a == a.end() || less(*in_a, *in_b));
}

Value get_attribute(const Value& object, std::string_view name) {
  if (object.is<Undefined>()) fail("cannot read '{:.80}' of an undefined value", name);
  if (const auto* loop = object.get<Loop>()) return loop_attribute(*loop, name);
  if (const Builtin method = find_method(object, name)) return {method, object};
  const auto* space = object.get<Namespace>();
  const Dict* dict = space == nullptr ? object.dict() : space->attributes.get();
  const Value* entry = dict == nullptr ? nullptr : dict->find(name);
  return entry == nullptr ? Value() : *entry;
}

Value get_item(const Value& object, const Value& key) {
  if (const Value* entry = object.dict() ? object.dict()->find(key) : nullptr) return *entry;
  if (key.text()) return get_attribute(object, key.text()->view());
  require(!object.is<Undefined>(), "cannot index an undefined value");
  return is_sequence(object) && key.is_integral() ? element_at(object, key.as_integer()) : Value();
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(object)) fail("cannot slice {}", object.type_name());
  const Positions positions(object);
  const int64_t size = positions.size();
  const int64_t stride = step.is<None>() ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  require(stride != 0, "a slice's step is zero");

  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto position = [&](const Value& bound, int64_t fallback) {
    if (bound.is<None>()) return fallback;
    const int64_t index = bound.as_integer();
    return std::clamp(index < 0 ? index + size : index, lowest, highest);
  };
  const int64_t first = position(start, stride > 0 ? lowest : highest);
  const int64_t end = position(stop, stride > 0 ? highest : lowest);

  SequenceBuilder result(object);
  if (stride == 1) {
    result.append(object, positions.offset(first), positions.offset(std::max(first, end)));
  } else {
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) {
      result.append(object, positions.offset(i), positions.offset(i + 1));
    }
  }
  return result.finish();
}

}  // namespace godwit::jinja
