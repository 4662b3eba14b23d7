#include "text/jinja/budget.h"

#include <limits>

#include "core/error.h"

namespace godwit::jinja {
namespace {

constexpr Limits kUnlimited{.steps = std::numeric_limits<int64_t>::max() / 2,
                            .memory = std::numeric_limits<int64_t>::max() / 2};

thread_local Limits allowed = kUnlimited;
thread_local Limits used;

}  // namespace

Budget::Budget(Limits limits) {
  allowed = limits;
  used = {};
}

Budget::~Budget() { allowed = kUnlimited; }

void spend_steps(size_t steps) {
  used.steps += static_cast<int64_t>(steps);
  if (used.steps > allowed.steps) fail("the template runs for over {} steps", allowed.steps);
}

void spend_on_scan(size_t bytes) { spend_steps(bytes / 16); }

void reserve_memory(size_t bytes) {
  if (static_cast<int64_t>(bytes) > allowed.memory - used.memory) {
    fail("the template needs over {} MiB of memory", allowed.memory >> 20);
  }
  spend_steps(1 + bytes / 64);
  used.memory += static_cast<int64_t>(bytes);
}

void release_memory(size_t bytes) noexcept { used.memory -= static_cast<int64_t>(bytes); }

Descent::Descent(int& depth, int limit) : depth_(&depth) {
  if (depth >= limit) fail("the template nests or recurses deeper than {} levels", limit);
  ++depth;
}

}  // namespace godwit::jinja
