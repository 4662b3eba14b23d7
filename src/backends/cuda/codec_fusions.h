// A compressed cache's ops, fused with their neighbours. They give the bits that they give apart.
#pragma once

#include "backends/cuda/kernels.h"

namespace godwit::cuda {

/// prepare_heads(), and then `enter` on the outputs of `attention`, whose q may stay unwritten.
void prepare_and_enter(const PrepareAttention& attention, const PrepareIndex& index,
                       const EnterCodec& enter, Launcher& launcher);

/// Attention with no gate of its own, and then `leave` on its output.
void attend_and_leave(const Attention& op, const LeaveCodec& leave, Launcher& launcher);

}  // namespace godwit::cuda
