#pragma once

#include <fmt/core.h>

#include <stdexcept>

namespace godwit {

/// What the library throws. The message is one line that names the input and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(format, fmt::make_format_args(args...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) throw_error(format, fmt::make_format_args(args...));
}

}  // namespace godwit
