// Neighbouring ops that run in fewer dispatches together.
#pragma once

#include "backends/vulkan/launcher.h"
#include "ops/linear_ops.h"
#include "ops/residual_ops.h"

namespace godwit::vulkan {

/// Whether `mix` can apply `update` as it reads the residual, which saves decoding a barrier.
bool can_fuse(const Accumulate& update, const MixStreams& mix);
void queue_fused(const Accumulate& update, const MixStreams& mix, Launcher& launcher);

/// Whether the shared expert can start while the others are chosen, which saves another.
bool can_fuse(const Route& route, const Experts& experts);
void queue_fused(const Route& route, const Experts& experts, Launcher& launcher);

}  // namespace godwit::vulkan
