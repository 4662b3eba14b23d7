#include "backends/vulkan/launcher.h"

#include "core/error.h"

namespace godwit::vulkan {

void need(bool condition, const char* requirement) {
  require(condition, "the Vulkan kernels need {}", requirement);
}

std::byte* Launcher::pinned(size_t /*bytes*/) { fail("only a program has pinned memory"); }

Address Launcher::address_of(const void* /*pinned*/) const {
  fail("only a program has pinned memory");
}

void Launcher::ask_host(const Question& /*question*/, const Answer& /*answer*/) {
  fail("only a program can call the host");
}

}  // namespace godwit::vulkan
