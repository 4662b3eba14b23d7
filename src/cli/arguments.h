#pragma once

#include <functional>

#include "core/error.h"

namespace godwit::cli {

class UsageError : public Error {
 public:
  using Error::Error;
};

/// Returns what the command line asks for, which may be to print help. Throws UsageError.
std::function<void()> parse_arguments(int argc, const char* const* argv);

}  // namespace godwit::cli
