#pragma once

#include "backends/cuda/device.cuh"
#include "backends/cuda/kernels.h"

namespace godwit::cuda {

/// How much of a pending update goes into a stream.
__device__ inline float update_weight(const Accumulate& pending, int row, int stream) {
  return pending.weights ? pending.weights.row<float>(row)[stream] : 1;
}

/// Four values of a stream that is `width` wide, as they are once `pending` is applied.
__device__ inline Quad updated_quad(const Tensor& residual, const Accumulate& pending, int row,
                                    int stream, int width, int col) {
  Quad x = load_quad(residual.row<float>(row) + stream * width + col);
  if (pending.update)
    x.add(update_weight(pending, row, stream), load_quad(pending.update, row, col));
  return x;
}

/// Threads for a row, with four values each, so that all their loads share one trip to memory.
int quad_threads(int width);

/// Applies `pending`, then `op` to each of `streams` slices of a row.
void norm_streams(const Norm& op, int streams, const Accumulate& pending, Launcher& launcher);

/// Whether the op decodes, with weights that the decoding kernels can split by stream.
bool mixes_in_two_launches(const MixStreams& op);
void mix_in_two_launches(const MixStreams& op, const Accumulate& pending, Launcher& launcher);

/// Whether the op is a prefill in bf16 on Hopper, of four streams and a rank of at most 320.
bool mixes_in_two_passes(const MixStreams& op, const Queue& queue);
void mix_in_two_passes(const MixStreams& op, const Accumulate& pending, Launcher& launcher);

}  // namespace godwit::cuda
