#pragma once

#include "text/jinja/syntax.h"

namespace godwit::jinja {

/// Runs a template, within the thread's `Budget`. Errors start with the line number.
Text render(const Body& body, const Dict& variables);

}  // namespace godwit::jinja
