#version 460
// The second half of Experts in decoding: the products with `down`, mapped as lib/matvec.glsl says,
// and their weighted sum. A workgroup takes a few outputs of one row, with a team for each choice.

#include "lib/shader.glsl"

#include "args/linear.h"

ARGUMENTS(ExpertsDownArgs);

#include "lib/matvec.glsl"

layout(constant_id = 1) const int kUsed = 1;

shared float shares[kUsed], gated_always[kTeamSlots];

// A team past the last stands for that one.
int choice = first_row * kUsed + min(int(uint(thread_by_subgroup()) / kLanes), kUsed - 1);
int first_output = weight_group * kTeamSlots;
Address expert;

Address weight_row(int slot) {
  const int row = min(first_output + int(uint(slot) % kTeamSlots), args.weights.rows - 1);
  return advance(expert, row, args.weights.row_bytes);
}

mat2x4 input_octet(int token, uint col, bool counts) {
  return load_octet(kF32, advance(args.x.data, choice, args.x.cols * 4), col);
}

void main() {
  expert = ConstAddresses(args.weights.data).at[choice];
  const int thread = thread_index();
  const float share = ConstFloats(args.shares).at[first_row * kUsed + min(thread, kUsed - 1)];
  const int col = min(first_output + thread, args.weights.rows - 1);
  const float always = ConstFloats(advance(args.always, first_row, 4 * args.weights.rows)).at[col];
  const float logit = ConstFloats(args.shared_logits).at[first_row];

  const Address codebook = args.weights.codebook;
  const Product product = Product(0, args.x.cols, codebook, codebook);
  start_product(product);
  // Held in registers, these would be loaded only when they are needed.
  if (thread < kUsed) shares[thread] = share;
  if (thread < kTeamSlots) gated_always[thread] = always * sigmoid(logit);
  multiply(product, false);

  if (thread >= kTeamSlots || first_output + thread >= args.weights.rows) return;
  precise float sum = gated_always[thread];
  [[unroll]] for (int i = 0; i < kUsed; ++i)
    sum = fma(team_total(i, thread), shares[i], sum);
  Floats(advance(args.y, first_row, 4 * args.weights.rows)).at[col] = sum;
}
