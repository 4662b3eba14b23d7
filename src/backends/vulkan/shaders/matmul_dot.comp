#version 460
// Prefill's product of quantised weights with int8 inputs, for devices that have packed dot
// products and no cooperative matrices.
//
// Mapping:  as in matmul.comp, but shared memory holds codes, 64 columns at a time in runs of 16.
// Order:    the integer sum of each group of kRuns runs is scaled and added, from first to last.
// Roofline: arithmetic. 32 products take 11 instructions, or 14 in formats with a scale for each
//           16 weights.

#extension GL_EXT_integer_dot_product : require

#include "lib/shader.glsl"

#include "lib/tile.glsl"

#include "lib/register_tile.glsl"

layout(constant_id = 3) const int kRuns = 2;
layout(constant_id = 4) const bool kHasMinimum = false;

const int kStepRuns = 4;
const int kStride = kStepRuns + 1;  // odd, which spreads rows over the banks

shared ivec4 weights[kTileOutputs][kStride];
shared ivec4 inputs[kTileTokens][kStride];
shared vec2 weight_scales[kTileOutputs][kStride];  // and minimums
shared vec2 input_scales[kTileTokens][kStride];    // and scaled sums

int dot16(ivec4 a, ivec4 b) {
  return dotPacked4x8EXT(a.x, b.x) + dotPacked4x8EXT(a.y, b.y) + dotPacked4x8EXT(a.z, b.z) +
         dotPacked4x8EXT(a.w, b.w);
}

void multiply_group(int run) {
  ivec4 x[kOwnTokens][kRuns];
  vec2 x_scales[kOwnTokens];
  [[unroll]] for (int t = 0; t < kOwnTokens; ++t) {
    [[unroll]] for (int r = 0; r < kRuns; ++r)
      x[t][r] = inputs[own_token(t)][run + r];
    x_scales[t] = input_scales[own_token(t)][run];
    if (kHasMinimum && kRuns == 2) x_scales[t].y += input_scales[own_token(t)][run + 1].y;
  }
  [[unroll]] for (int i = 0; i < kOwnOutputs; ++i) {
    ivec4 w[kRuns];
    [[unroll]] for (int r = 0; r < kRuns; ++r)
      w[r] = weights[own_output(i)][run + r];
    const vec2 w_scales = weight_scales[own_output(i)][run];
    [[unroll]] for (int t = 0; t < kOwnTokens; ++t) {
      int whole = 0;
      [[unroll]] for (int r = 0; r < kRuns; ++r)
        whole += dot16(w[r], x[t][r]);
      precise float sum = fma(whole, w_scales.x * x_scales[t].x, sums[t * kOwnOutputs + i]);
      if (kHasMinimum) sum = fma(-w_scales.y, x_scales[t].y, sum);
      sums[t * kOwnOutputs + i] = sum;
    }
  }
}

void main() {
  const Tile tile = find_tile(kTileTokens, kTileOutputs);
  if (tile.tokens == 0) return;
  const int runs = args.x.values.cols / 16;
  const int own_run = thread_index() % kStepRuns;
  const int token = thread_index() / kStepRuns;
  const int x_row = input_row(tile, token);
  ConstWordQuads x_codes = ConstWordQuads(advance(args.x.values.data, x_row, runs * 16));
  ConstWordPairs x_scales = ConstWordPairs(advance(args.x.scales, x_row, runs * 8));

  clear_sums();
  for (int first = 0; first < runs; first += kStepRuns) {
    const int run = first + own_run;
    if (run < runs && token < tile.tokens) {
      inputs[token][own_run] = ivec4(x_codes.at[run]);
      input_scales[token][own_run] = uintBitsToFloat(x_scales.at[run]);
    }
    for (int row = token; run < runs && row < tile.outputs; row += kThreads / kStepRuns) {
      const Address stored = weight_row(tile, row);
      const Codes low = decode_codes(kFormat, stored, run * 16, args.weights.codebook);
      const Codes high = decode_codes(kFormat, stored, run * 16 + 8, args.weights.codebook);
      weights[row][own_run] = ivec4(uvec4(low.codes, high.codes) ^ 128 * kEachByte);
      weight_scales[row][own_run] = vec2(low.scale, low.minimum);
    }
    barrier();
    const int end = has_work(tile) ? min(runs - first, kStepRuns) : 0;
    for (int i = 0; i < end; i += kRuns) multiply_group(i);
    barrier();
  }
  store_sums(tile);
}
