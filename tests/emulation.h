// Tells a GPU that the CPU plays, for which the heaviest cases shrink or are skipped.
#pragma once

#include <string_view>

namespace godwit::test {

/// Debian's lavapipe gives its device this name.
inline bool names_emulated_gpu(std::string_view device) { return device.starts_with("llvmpipe"); }

}  // namespace godwit::test
