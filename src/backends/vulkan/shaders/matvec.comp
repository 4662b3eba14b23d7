#version 460
// Decode's products with a matrix, mapped as lib/matvec.glsl says. In a gated product the even
// slots are rows of the gate and the odd ones those of `up`.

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
  const int row = min(first_output + int(uint(slot) / kSlotsPerOutput), even.rows - 1);
  return (slot & 1) == 0 ? advance(even.data, row, even.row_bytes)
                         : advance(odd.data, row, odd.row_bytes);
}

mat2x4 input_octet(int token, uint col, bool counts) {
  return load_octet(kF32, inputs[token], col);
}

void main() {
  if (kIsGated) odd = args.up;
  const Product product = Product(0, args.x.cols, even.codebook, odd.codebook);
  start_product(product);
  [[unroll]] for (int t = 0; t < kTokens; ++t)
    inputs[t] = advance(args.x.data, row_of(t), args.x.cols * 4);
  multiply(product, false);

  [[unroll]] for (int first = 0; first < kTokens * kGroupOutputs; first += kThreads) {
    const uint i = first + gl_LocalInvocationIndex;
    const int token = int(i / kGroupOutputs), place = int(i % kGroupOutputs);
    if (token >= token_count || first_output + place >= even.rows) continue;
    precise float value = total(place * kSlotsPerOutput, token);
    if (kIsGated) value = silu(value) * total(2 * place + 1, token);
    Floats(advance(args.y.data, first_row + token, args.y.cols * 4)).at[first_output + place] =
        value;
  }
}
