#pragma once

#include "backends/cuda/device.cuh"
#include "backends/cuda/kernels.h"

namespace godwit::cuda {

/// Applies the gate to element i of a head and stores it.
__device__ inline void store_attended(const Attention& op, int row, int head, int i, float value) {
  const int dim = op.keys.dim;
  if (op.gate) value *= sigmoid(op.gate.load(row, (2 * head + 1) * dim + i));
  op.out.store(row, head * dim + i, value);
}

/// For any types and head sizes.
void attention_f32(const Attention& op, Launcher& launcher);

}  // namespace godwit::cuda
