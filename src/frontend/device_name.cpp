#include "frontend/device_name.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

namespace godwit {

bool choose_device(std::string_view name, DeviceOptions& options) {
  constexpr std::array<std::string_view, 4> kKinds = {"auto", "cpu", "cuda", "vulkan"};
  const size_t colon = name.find(':');
  const auto* const found = std::ranges::find_if(kKinds, [&](std::string_view kind) {
    return std::ranges::equal(name.substr(0, colon), kind, {},
                              [](unsigned char letter) { return std::tolower(letter); });
  });
  if (found == kKinds.end()) return false;
  const auto kind = static_cast<DeviceKind>(found - kKinds.begin());

  uint8_t ordinal = 0;
  if (colon != std::string_view::npos) {
    const char* const end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + colon + 1, end, ordinal);
    if (kind != DeviceKind::kVulkan || error != std::errc() || stop != end) return false;
  }
  options.device = kind;
  options.vulkan_ordinal = ordinal;
  return true;
}

}  // namespace godwit
