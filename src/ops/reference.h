// Scalar references for every op, over host memory and weights as stored. They follow the formulas
// in the op headers, sum in double, and accept tensors of any floating-point type.
#pragma once

#include "ops/program.h"

namespace godwit::reference {

void run(const Embed& op);
void run(const Linear& op);
void run(const FeedForward& op);
void run(const Route& op);
void run(const Experts& op);
void run(const Norm& op);
void run(const Accumulate& op);
void run(const MixStreams& op);
void run(const GatherRows& op);
void run(const Conv& op);
void run(const GatedDelta& op);
void run(const ReplayDelta& op);
void run(const GatedNorm& op);
void run(const NgramEmbed& op);
void run(const NgramGate& op);
void run(const PrepareAttention& op);
void run(const PrepareIndex& op);
void run(const SelectBlocks& op);
void run(const EnterCodec& op);
void run(const Attention& op);
void run(const LeaveCodec& op);
void run(const Sample& op);

}  // namespace godwit::reference
