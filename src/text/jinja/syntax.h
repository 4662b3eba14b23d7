// A parsed template.
#pragma once

#include <string>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace godwit::jinja {

struct Expression {
  /// The comments list each kind's operands.
  enum class Kind {
    kConstant,
    kVariable,
    kList,         ///< items
    kTuple,        ///< items
    kDict,         ///< key, value, key, value...
    kAttribute,    ///< object
    kItem,         ///< object, key
    kSlice,        ///< object, start, stop, step
    kCall,         ///< callee, arguments
    kFilter,       ///< subject, arguments
    kTest,         ///< subject, arguments
    kNamed,        ///< value: an argument passed by name
    kNot,          ///< value
    kNegate,       ///< value
    kBinary,       ///< left, right
    kAnd,          ///< left, right
    kOr,           ///< left, right
    kConditional,  ///< value if true, condition, value if false
  };

  Kind kind = Kind::kConstant;
  MeteredVector<Expression> operands;
  /// Of a variable, attribute, filter, test or named argument.
  std::string name;
  Value constant;
  Operator op = Operator::kAdd;
  /// The levels of the tree below, which evaluation and destruction recurse through.
  int height = 0;
};

using Body = MeteredVector<Statement>;

struct Statement {
  /// The comments list each kind's expressions, and then its bodies.
  enum class Kind {
    kOutput,   ///< value
    kIf,       ///< conditions; a body for each, and one for `else`
    kFor,      ///< target, sequence, condition; body, `else`
    kSet,      ///< target, value
    kCapture,  ///< target, a value computed from the variable kCaptured; body
    kFilter,   ///< a value computed from the variable kCaptured; body
    kMacro,    ///< its name, then each parameter as a kNamed default; body
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kOutput;
  int line = 0;
  MeteredVector<Expression> expressions;
  MeteredVector<Body> bodies;
};

/// Holds what a block rendered while its filters run. No template can spell this name.
inline constexpr std::string_view kCaptured = "<block>";

}  // namespace godwit::jinja
