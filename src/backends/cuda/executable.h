#pragma once

#include <memory>
#include <span>

#include "backends/backend.h"
#include "backends/cuda/launcher.h"

namespace godwit::cuda {

/// `pinned` holds as much as a measuring Launcher took for these ops.
std::unique_ptr<Executable> make_executable(std::span<const Op> ops, const Queue& queue,
                                            void* workspace, Buffer pinned);

}  // namespace godwit::cuda
