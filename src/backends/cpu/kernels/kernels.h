// Each op's planner: it claims workspace and returns the op ready to run. Activations are float32.
// Every sum is taken in an order that depends on the row alone, whatever its neighbours and however
// many threads share the work.
#pragma once

#include "backends/cpu/planner.h"
#include "backends/cpu/simd/simd.h"
#include "ops/program.h"

GODWIT_BEGIN_KERNELS

Kernel plan(const Embed& op, Planner& planner);
Kernel plan(const Linear& op, Planner& planner);
Kernel plan(const FeedForward& op, Planner& planner);
Kernel plan(const Route& op, Planner& planner);
Kernel plan(const Experts& op, Planner& planner);
Kernel plan(const Norm& op, Planner& planner);
Kernel plan(const Accumulate& op, Planner& planner);
Kernel plan(const MixStreams& op, Planner& planner);
Kernel plan(const GatherRows& op, Planner& planner);
Kernel plan(const Conv& op, Planner& planner);
Kernel plan(const GatedDelta& op, Planner& planner);
Kernel plan(const ReplayDelta& op, Planner& planner);
Kernel plan(const GatedNorm& op, Planner& planner);
Kernel plan(const NgramEmbed& op, Planner& planner);
Kernel plan(const NgramGate& op, Planner& planner);
Kernel plan(const PrepareAttention& op, Planner& planner);
Kernel plan(const PrepareIndex& op, Planner& planner);
Kernel plan(const SelectBlocks& op, Planner& planner);
Kernel plan(const EnterCodec& op, Planner& planner);
Kernel plan(const Attention& op, Planner& planner);
Kernel plan(const LeaveCodec& op, Planner& planner);
Kernel plan(const Sample& op, Planner& planner);

/// Leaves columns [col, col + count) of a run's last rows in `history`.
inline void remember(const History& history, const Tensor& x, const Run& run, int col, int count) {
  for (int i = std::max(0, run.rows - history.length); i < run.rows; ++i) {
    convert(history.at(run.slot, run.position + i) + col, x.row<float>(run.first_row + i) + col,
            count);
  }
}

/// The input at `position`, which is not negative: a row of `x`, or else of `history`.
inline const float* recall(const History& history, const Tensor& x, const Run& run, int position) {
  if (position < run.position) return history.at(run.slot, position);
  return x.row<float>(run.first_row + position - run.position);
}

GODWIT_END_KERNELS
