// Neighbouring ops that run in fewer stages together. Each stage that is saved spares decoding a
// barrier, and a launch from cold caches.
#pragma once

#include "backends/vulkan/launcher.h"
#include "ops/attention_ops.h"
#include "ops/linear_ops.h"
#include "ops/recurrent_ops.h"
#include "ops/residual_ops.h"

namespace godwit::vulkan {

/// `mix` applies `update` as it reads the residual.
bool can_fuse(const Accumulate& update, const MixStreams& mix);
void queue_fused(const Accumulate& update, const MixStreams& mix, Launcher& launcher);

/// The shared expert starts while the others are chosen.
bool can_fuse(const Route& route, const Experts& experts);
void queue_fused(const Route& route, const Experts& experts, Launcher& launcher);

/// It starts beside the router, and the others' workgroups each choose their own expert.
bool can_fuse(const Linear& router, const Route& route, const Experts& experts);
void queue_fused(const Linear& router, const Route& route, const Experts& experts,
                 Launcher& launcher);

/// One kernel does all three, and the tensors between them hold nothing afterwards.
bool can_fuse(const Conv& conv, const GatedDelta& delta, const GatedNorm& norm);
void queue_fused(const Conv& conv, const GatedDelta& delta, const GatedNorm& norm,
                 Launcher& launcher);

/// The two run side by side.
bool can_fuse(const PrepareAttention& attention, const PrepareIndex& index);
void queue_fused(const PrepareAttention& attention, const PrepareIndex& index, Launcher& launcher);

}  // namespace godwit::vulkan
