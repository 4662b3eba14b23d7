#pragma once

#include <cstddef>

#include "backends/backend.h"

namespace godwit::cuda {

/// Pinned memory that kernels reach at the host's address, or null where the system refuses.
/// cudaMallocHost faults small pages in on one thread, which takes half a minute for a model's
/// experts. This has every core fault huge ones in, and then hands them to the driver.
Buffer pin_huge_pages(size_t bytes);

}  // namespace godwit::cuda
