#version 460
// Decode's products with a matrix or with each choice's expert, mapped as lib/matvec.glsl says. In
// a gated product the even slots are rows of the gate and the odd ones those of `up`.

#include "lib/shader.glsl"

#include "args/linear.h"

ARGUMENTS(MatvecArgs);

#include "lib/matvec.glsl"

layout(constant_id = 1) const bool kIsGated = false;

const int kSlotsPerOutput = kIsGated ? 2 : 1;
const int kGroupOutputs = kSlots / kSlotsPerOutput;
int first_output = weight_group * kGroupOutputs;

Weights even = args.weights, odd = args.weights;
Address inputs[kTokens];

Address weight_row(int slot) {
  const int row = min(first_output + slot / kSlotsPerOutput, even.rows - 1);
  return slot % 2 == 0 ? advance(even.data, row, even.row_bytes)
                       : advance(odd.data, row, odd.row_bytes);
}

mat2x4 input_octet(int token, uint col, bool counts) {
  return load_octet(kF32, inputs[token], col);
}

void main() {
  if (kIsGated) odd = args.up;
  if (args.ids != kAbsent) {
    const int expert = ConstInts(args.ids).at[first_row];
    even.data = ConstAddresses(even.data).at[expert];
    odd.data = ConstAddresses(odd.data).at[expert];
  }
  const Product product = Product(0, args.x.cols, even.codebook, odd.codebook);
  start_product(product);
  [[unroll]] for (int t = 0; t < kTokens; ++t)
    inputs[t] = advance(args.x.data, uint(row_of(t)) / args.uses, args.x.cols * 4);
  multiply(product, false);

  for (int i = thread_index(); i < token_count * kGroupOutputs; i += kThreads) {
    const int token = i / kGroupOutputs;
    const int place = i % kGroupOutputs;
    if (first_output + place >= even.rows) continue;
    precise float value = total(place * kSlotsPerOutput, token);
    if (kIsGated) value = silu(value) * total(2 * place + 1, token);
    Floats(row_address(args.y, first_row + token)).at[first_output + place] = value;
  }
}
