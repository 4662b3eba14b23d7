#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace godwit::jinja {

/// Errors start with the line number.
Body parse(std::string_view source);

}  // namespace godwit::jinja
