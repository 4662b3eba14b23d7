#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace godwit::jinja {

/// Parses JSON as Python does: keys keep their order, and 1 stays apart from 1.0.
Value from_json(std::string_view json);

}  // namespace godwit::jinja
