// Reads Python values into C++ ones, with errors that name the argument.
#pragma once

#include <fmt/ranges.h>
#include <nanobind/nanobind.h>

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/error.h"

namespace godwit::python {

namespace nb = nanobind;

inline constexpr int kMaxThreads = 1024;

/// str(value), with any lone surrogate escaped. nb::str::c_str() gives null for such text.
std::string as_utf8(nb::handle value);

/// A named argument, or an attribute of one.
class Field {
 public:
  /// The keywords of a call to `function`.
  Field(const char* function, const nb::dict& keywords) : name_(function), value_(keywords) {}

  /// A keyword or an attribute, which is None if it is not there. It refers to this field.
  Field operator[](const char* name) const;

  const nb::object& value() const { return value_; }
  explicit operator bool() const { return !value_.is_none(); }
  /// The name of the keyword that it is, or is part of.
  const char* argument() const { return parent_->parent_ ? parent_->argument() : name_; }
  /// As in "linear: weight.rows".
  std::string path() const;

  bool truth() const;

  template <class Number>
  Number number(Number least = std::numeric_limits<Number>::lowest(),
                Number most = std::numeric_limits<Number>::max()) const {
    constexpr bool kWhole = std::is_integral_v<Number>;
    if (kWhole ? !PyIndex_Check(value_.ptr()) : !PyNumber_Check(value_.ptr())) {
      mistyped(kWhole ? "an int" : "a float");
    }
    Number found{};
    if (!nb::try_cast(value_, found) || !(found >= least && found <= most)) {
      unexpected(fmt::format("a number from {} to {}", least, most));
    }
    return found;
  }

  /// `spellings` are in the order of the enumerators.
  template <class Enum, class Spellings = std::initializer_list<std::string_view>>
  Enum choice(const Spellings& spellings) const {
    if (nb::isinstance<nb::str>(value_)) {
      const auto found = std::ranges::find(spellings, as_utf8(value_));
      if (found != spellings.end()) return static_cast<Enum>(found - spellings.begin());
    }
    unexpected(fmt::format("'{}'", fmt::join(spellings, "' or '")));
  }

  /// Raises TypeError.
  [[noreturn]] void mistyped(std::string_view expected) const;
  /// These throw Error.
  [[noreturn]] void unexpected(std::string_view expected) const;
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  Field(const Field* parent, const char* name, nb::object value)
      : parent_(parent), name_(name), value_(std::move(value)) {}

  const Field* parent_ = nullptr;
  const char* name_;
  nb::object value_;
};

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release unlocked;
  return work();
}

/// Valid UTF-8 whatever `bytes` holds, since messages quote files.
nb::str lenient_text(std::string_view bytes);

}  // namespace godwit::python
