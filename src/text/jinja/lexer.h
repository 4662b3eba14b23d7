#pragma once

#include <string>
#include <string_view>

#include "text/jinja/budget.h"

namespace godwit::jinja {

struct Token {
  enum class Kind {
    kData,         ///< text outside any tag
    kOutputBegin,  ///< {{
    kBlockBegin,   ///< {%
    kTagEnd,       ///< }} or %}
    kName,
    kString,  ///< with its escapes resolved
    kInteger,
    kFloat,
    kSymbol,
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

/// Applies white space control, with `trim_blocks` and `lstrip_blocks` on, and drops comments. The
/// last token is kEnd.
MeteredVector<Token> tokenize(std::string_view source);

}  // namespace godwit::jinja
