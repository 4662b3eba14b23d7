// Pieces that the recurrent ops share with their fused forms, so that both give the same bits.
#pragma once

#include "backends/cuda/device.cuh"
#include "backends/cuda/kernels.h"

namespace godwit::cuda {

inline constexpr int kDeltaDim = 128;
inline constexpr int kUsualTaps = 4;
inline constexpr int kUsualReach = kUsualTaps - 1;

__device__ inline Quad unpack_quad(uint32_t low, uint32_t high) {
  return {unpack_bf16(low).x, unpack_bf16(low).y, unpack_bf16(high).x, unpack_bf16(high).y};
}

/// Four neighbouring f32 or bf16 elements on their way from memory. Nothing waits for them before
/// unpacked(), so whatever is loaded in between shares their trip.
struct StoredQuad {
  uint2 first, second;  ///< only f32 needs both

  __device__ void load(const Tensor& x, int row, int col) {
    const auto* at = reinterpret_cast<const uint2*>(Element(x, row, col).halves);
    first = at[0];
    second = x.type == DType::kF32 ? at[1] : uint2{};
  }
  __device__ Quad unpacked(DType type) const {
    return type == DType::kF32 ? bits_as<Quad>(*this) : unpack_quad(first.x, first.y);
  }
};

// The convolution.

inline bool is_usual(const Conv& op) {
  return op.taps == kUsualTaps && op.x.cols % 4 == 0 && op.x.type == op.out.type;
}

/// The weights of four neighbouring channels of the usual convolution.
struct Taps {
  Quad of_channel[4];

  __device__ void load(const Conv& op, int col) {
#pragma unroll
    for (int i = 0; i < 4; ++i) of_channel[i] = load_quad(op.kernel + (col + i) * kUsualTaps);
  }

  /// Takes kUsualTaps rows, from the oldest on.
  __device__ Quad convolve(const Quad* rows) const {
    Quad out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float sum = of_channel[i][0] * rows[0][i];
      for (int tap = 1; tap < kUsualTaps; ++tap) sum = fmaf(of_channel[i][tap], rows[tap][i], sum);
      out[i] = sum * quick_sigmoid(sum);
    }
    return out;
  }
};

/// Runs the usual convolution, but past the first `cols` channels only for the rows that reach into
/// the history.
void convolve_partly(const Conv& op, int cols, Launcher& launcher);

// The gated norm. A head's squares are summed as a binary tree over its quads, neighbours first.

__device__ inline float quad_dot(const Quad& x, const Quad& y) {
  return fmaf(x[0], y[0], fmaf(x[1], y[1], fmaf(x[2], y[2], x[3] * y[3])));
}

template <int kLanes>
__device__ float sum_of_neighbours(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

/// Of heads that a warp holds, a quad to a lane and zeros past their end.
__device__ inline float head_dot(const Quad& x, const Quad& y) {
  return sum_of_neighbours<kWarp>(quad_dot(x, y));
}

__device__ inline float head_inverse_rms(const GatedNorm& op, float squares) {
  return rsqrtf(fmaf(squares, __fdividef(1, float(op.head_dim)), op.epsilon));
}

/// What an element is multiplied by, after its head's inverse rms.
__device__ inline float gain_and_gate(const GatedNorm& op, float gain, float gate) {
  float factor = gain * quick_sigmoid(gate);
  if (!op.sigmoid_gate) factor *= gate;
  return factor;
}

// The delta rule.

/// What a token's gates are made from, for one head.
struct GateInputs {
  float a, b, decay_rate, a_bias;

  __device__ void load(const GatedDelta& op, int row, int head) {
    a = op.a.row<float>(row)[head], b = op.b.row<float>(row)[head];
    decay_rate = op.decay_rate[head], a_bias = op.a_bias[head];
  }
  __device__ float log_decay() const {
    const float x = a + a_bias;
    return decay_rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
  }
  __device__ float strength() const { return quick_sigmoid(b); }
};

/// For bf16 activations and heads of kDeltaDim.
void delta_by_chunks(const GatedDelta& op, Launcher& launcher);

/// The same between the usual convolution, undilated, and the norm. Needs Queue::warpgroup_mma.
void delta_block_by_chunks(const Conv& conv, const GatedDelta& op, const GatedNorm& norm,
                           Launcher& launcher);

}  // namespace godwit::cuda
