// Pieces that the recurrent ops share with their fused form, so that both give the same bits.
#pragma once

#include "backends/cuda/device.cuh"
#include "backends/cuda/kernels.h"

namespace godwit::cuda {

/// Leaves each run's last rows of `x` in `history`.
void remember(const RowTable& table, const Tensor& x, const History& history, Launcher& launcher);

inline constexpr int kUsualTaps = 4;

__device__ inline float convolve(const Conv& op, const Run& run, int position, int col) {
  float sum = 0;
#pragma unroll kUsualTaps
  for (int tap = 0; tap < op.taps; ++tap) {
    const int source = position - op.reach() + tap * op.dilation;
    sum = fmaf(op.kernel[col * op.taps + tap], op.history.recall(op.x, run, source, col), sum);
  }
  return silu(sum);
}

/// One warp norms and gates one head, whose element i is x(i).
template <class Head>
__device__ void norm_and_gate(const GatedNorm& op, int row, int head, Head x) {
  float squares = 0;
#pragma unroll 4
  for (int i = lane_id(); i < op.head_dim; i += kWarp) squares = fmaf(x(i), x(i), squares);
  const float scale = inverse_rms(warp_sum(squares), op.head_dim, op.epsilon);
#pragma unroll 4
  for (int i = lane_id(); i < op.head_dim; i += kWarp) {
    const int col = head * op.head_dim + i;
    const float gate = op.gate.load(row, col);
    op.out.store(row, col,
                 x(i) * scale * op.gain[i] * (op.sigmoid_gate ? sigmoid(gate) : silu(gate)));
  }
}

__device__ inline float log_decay(const GatedDelta& op, int row, int head) {
  const float x = op.a.row<float>(row)[head] + op.a_bias[head];
  return op.decay_rate[head] * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
}

__device__ inline float write_strength(const GatedDelta& op, int row, int head) {
  return sigmoid(op.b.row<float>(row)[head]);
}

inline constexpr int kDeltaDim = 128;

/// For bf16 activations and heads of kDeltaDim.
void delta_by_chunks(const GatedDelta& op, Launcher& launcher);

}  // namespace godwit::cuda
