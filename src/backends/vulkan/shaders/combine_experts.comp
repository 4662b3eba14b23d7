#version 460
// The end of Experts in prefill: a thread adds eight columns of a row's experts, in the order of
// its choices. Memory bounds it.

#include "lib/shader.glsl"

#include "args/linear.h"
#include "lib/octets.glsl"

// Constants, so that a thread's loads wait together.
layout(constant_id = 1) const int kUsed = 1;
layout(constant_id = 2) const int kCarried = kF32;

ARGUMENTS(CombineArgs);

void main() {
  const int parts = ceil_div(args.y.cols, 8 * kThreads);
  const int row = group_index() / parts;
  const int col = (group_index() % parts * kThreads + thread_index()) * 8;
  if (col >= args.y.cols) return;

  ConstFloats weights = ConstFloats(row_address(args.weights, row));
  mat2x4 sum = load_octet(kCarried, row_address(args.always, row), col) *
               sigmoid(ConstFloats(args.shared_logits).at[row]);
  [[unroll]] for (int i = 0; i < kUsed; ++i)
    sum += load_octet(kCarried, row_address(args.routed, row * kUsed + i), col) * weights.at[i];
  store_octet(args.y, row, col, sum);
}
