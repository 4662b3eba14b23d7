#pragma once

#include <string>
#include <string_view>

namespace godwit {

/// Unicode normalisation form C, in O(n log n). Bytes that are not UTF-8 stay as they are.
std::string to_nfc(std::string_view text);

}  // namespace godwit
