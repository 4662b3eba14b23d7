#include "core/error.h"

#include <string>

namespace godwit {

void throw_error(fmt::string_view format, fmt::format_args args) {
  // Messages quote names from untrusted files, which must not break the line or steer a terminal.
  std::string line;
  for (const char c : fmt::vformat(format, args)) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      line += fmt::format("\\x{:02x}", byte);
    } else {
      line += c;
    }
  }
  throw Error(line);
}

}  // namespace godwit
