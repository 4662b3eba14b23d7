#version 460
// Prefill's product in f32.
//
// Mapping:  a workgroup takes a tile through its columns, 32 at a time. It decodes them into shared
//           memory once, and each thread multiplies them into 32 sums that it keeps in registers.
// Order:    every sum takes its products one by one, from the first column to the last.
// Roofline: the f32 units. A thread reads 12 vectors for 128 multiplications, and decoding a weight
//           costs an eighth of its 64.

#include "lib/shader.glsl"

#include "lib/tile.glsl"

#include "lib/register_tile.glsl"

const int kStep = 32;
const int kOctets = kStep / 8;
const int kStride = kStep / 4 + 1;  // odd, which spreads rows over the banks

shared vec4 weights[kTileOutputs][kStride];
shared vec4 inputs[kTileTokens][kStride];

void multiply_quad(int quad) {
  vec4 x[kOwnTokens];
  [[unroll]] for (int t = 0; t < kOwnTokens; ++t)
    x[t] = inputs[own_token(t)][quad];
  [[unroll]] for (int i = 0; i < kOwnOutputs; ++i) {
    const vec4 w = weights[own_output(i)][quad];
    [[unroll]] for (int t = 0; t < kOwnTokens; ++t) {
      precise float sum = sums[t * kOwnOutputs + i];
      [[unroll]] for (int k = 0; k < 4; ++k)
        sum = fma(w[k], x[t][k], sum);
      sums[t * kOwnOutputs + i] = sum;
    }
  }
}

void main() {
  const Tile tile = find_tile(kTileTokens, kTileOutputs);
  if (tile.tokens == 0) return;
  const int cols = args.x.values.cols;
  const int octet = thread_index() % kOctets;
  const int token = thread_index() / kOctets;
  const Address x_row = row_address(args.x.values, input_row(tile, token));

  clear_sums();
  for (int first = 0; first < cols; first += kStep) {
    const int col = first + 8 * octet;
    if (col < cols && token < tile.tokens) {
      const mat2x4 x = load_octet(kF32, x_row, col);
      inputs[token][2 * octet] = x[0];
      inputs[token][2 * octet + 1] = x[1];
    }
    for (int row = token; col < cols && row < tile.outputs; row += kThreads / kOctets) {
      const mat2x4 w = decode_octet(kFormat, weight_row(tile, row), col, args.weights.codebook);
      weights[row][2 * octet] = w[0];
      weights[row][2 * octet + 1] = w[1];
    }
    barrier();
    const int quads = has_work(tile) ? min(cols - first, kStep) / 4 : 0;
    for (int quad = 0; quad < quads; ++quad) multiply_quad(quad);
    barrier();
  }
  store_sums(tile);
}
