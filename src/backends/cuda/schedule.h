#pragma once

#include <span>

#include "backends/cuda/launcher.h"
#include "ops/program.h"

namespace godwit::cuda {

/// Queues a program's kernels, fusing neighbouring ops where that saves a launch.
void queue_program(std::span<const Op> ops, Launcher& launcher);

}  // namespace godwit::cuda
