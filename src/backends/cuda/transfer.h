#pragma once

#include <span>

#include "backends/backend.h"
#include "backends/cuda/launcher.h"

namespace godwit::cuda {

/// `transfers` is in device memory. Each takes one block, so none should be long.
void transfer(std::span<const Transfer> transfers, Launcher& launcher);

/// See Backend::relay_tokens.
void relay(const int32_t* drawn, int count, int32_t* pinned, Row* rows, Launcher& launcher);

}  // namespace godwit::cuda
