#version 460
// The first half of Experts in decoding: each choice's gated product, mapped as lib/matvec.glsl
// says. The even slots are rows of the gate and the odd ones those of `up`.
//
// Given the router's logits in place of the choices, every workgroup finds its own expert, which
// for a few rows is quicker than to wait for a stage that finds them all.

#include "lib/shader.glsl"

#include "args/linear.h"

ARGUMENTS(ExpertsUpArgs);

#include "lib/matvec.glsl"

layout(constant_id = 1) const int kUsed = 1;
layout(constant_id = 2) const int kGivenLogits = 0;  // for each thread

const int kLogitsEach = kGivenLogits > 0 ? kGivenLogits : 1;

#include "lib/best_experts.glsl"

const int kGroupOutputs = kSlots / 2;
int first_output = weight_group * kGroupOutputs;
int row = kRows == kUsed ? 0 : int(uint(first_row) / kUsed);
Address gate, up;

Address weight_row(int slot) {
  const int index = min(first_output + (slot >> 1), args.gate.rows - 1);
  return (slot & 1) == 0 ? advance(gate, index, args.gate.row_bytes)
                         : advance(up, index, args.up.row_bytes);
}

mat2x4 input_octet(int token, uint col, bool counts) {
  return load_octet(kF32, advance(args.x.data, row, args.x.cols * 4), col);
}

int find_expert() {
  if (kGivenLogits == 0) return ConstInts(args.choices.data).at[first_row];
  find_winners(args.choices, row, kUsed);
  return id_in(winner(first_row - row * kUsed));
}

void main() {
  const int expert = find_expert();
  gate = ConstAddresses(args.gate.data).at[expert];
  up = ConstAddresses(args.up.data).at[expert];
  const Product product = Product(0, args.x.cols, args.gate.codebook, args.up.codebook);
  start_product(product);
  multiply(product, false);

  if (first_output == 0 && thread_index() == kThreads - 1) {
    Addresses(args.chosen_downs).at[first_row] = ConstAddresses(args.downs).at[expert];
  }

  [[unroll]] for (int first = 0; first < kGroupOutputs; first += kThreads) {
    const int place = first + thread_index();
    if (place >= kGroupOutputs || first_output + place >= args.gate.rows) continue;
    precise const float value = silu(total(2 * place, 0)) * total(2 * place + 1, 0);
    Floats(advance(args.y, first_row, 4 * args.gate.rows)).at[first_output + place] = value;
  }
}
