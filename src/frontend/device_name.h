#pragma once

#include <string_view>

#include "backends/devices.h"

namespace godwit {

inline constexpr const char* kDeviceNames = "auto|cpu|cuda|vulkan[:N]";

/// Makes `options` ask for the device that `name` spells, in either case. Returns false, and
/// changes nothing, if it is none of kDeviceNames.
bool choose_device(std::string_view name, DeviceOptions& options);

}  // namespace godwit
