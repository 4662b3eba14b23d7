#pragma once

#include <cstdint>
#include <functional>

namespace godwit {

/// Told how far a long task has come. May be empty, and may throw to cancel the task.
using Progress = std::function<void(uint64_t done, uint64_t total)>;

}  // namespace godwit
