#version 460
// Prefill's product on cooperative matrices: f16 factors and f32 sums. Each row of the input has a
// scale of its own, and weights are taken to be within f16's range.
//
// Mapping:  a workgroup takes a tile of 128 tokens through its columns, a step at a time, which it
//           decodes into shared memory while the next is on its way. A subgroup keeps the sums of
//           half the outputs for every kBands-th fragment of tokens.
// Order:    the device's within a fragment, then from the first column to the last.
// Roofline: at 128 tokens, staging a step costs about as much as multiplying by it.

#include "lib/shader.glsl"

#include "lib/matrices.glsl"
#include "lib/tile.glsl"

layout(constant_id = 3) const int kSide = 16;  // of a fragment
layout(constant_id = 4) const int kSubgroupSize = 32;
layout(constant_id = 5) const int kOutputs = 128;        // or 64
layout(constant_id = 6) const bool kSkips = false;       // fragments that have no tokens
layout(constant_id = 7) const bool kWholeOctets = true;  // in a row of the output

const int kTokens = kMatrixTileTokens;
const int kOctets = 512 / kOutputs;  // in a step
const int kStride = kOctets + 1;     // odd, which spreads rows over the banks
const int kPassRows = kThreads / kOctets;
const int kTokenPasses = kTokens / kPassRows, kWeightPasses = kOutputs / kPassRows;

const int kStrips = 2;
const int kBands = kThreads / kSubgroupSize / kStrips;
const int kAcross = kOutputs / kStrips / kSide;
const int kDown = kTokens / kBands / kSide;
const int kDeep = 32 / kSide;

// The inputs, then the weights. In the end, a fragment of sums for each subgroup.
shared uvec4 stage[(kTokens + kOutputs) * kStride];
shared int output_rows[kTokens];
shared float row_scales[kTokens];

Sums sums[kDown * kAcross];

int first_token(int i) { return (i * kBands + int(gl_SubgroupID / kStrips)) * kSide; }
int first_output(int i) { return (int(gl_SubgroupID % kStrips) * kAcross + i) * kSide; }

// The 32 columns that start at `first` in the stage.
void multiply(Tile tile, int first) {
  Right w[kDeep * kAcross];
  [[unroll]] for (int i = 0; i < kDeep * kAcross; ++i) {
    coopMatLoad(w[i], stage,
                first + (kTokens + first_output(i % kAcross)) * kStride + i / kAcross * kSide / 8,
                kStride, kByColumns);
  }
  [[unroll]] for (int t = 0; t < kDown; ++t) {
    if (kSkips && first_token(t) >= tile.tokens) continue;
    [[unroll]] for (int k = 0; k < kDeep; ++k) {
      Left x;
      coopMatLoad(x, stage, first + first_token(t) * kStride + k * kSide / 8, kStride, kByRows);
      [[unroll]] for (int i = 0; i < kAcross; ++i) {
        sums[t * kAcross + i] = coopMatMulAdd(x, w[k * kAcross + i], sums[t * kAcross + i]);
      }
    }
  }
}

// A fragment's layout is the device's secret, so its rows are scattered from shared memory. All
// subgroups come here together, as lavapipe takes their barriers for the workgroup's.
void store_fragment(Tile tile, int index) {
  const int kPitch = kSide / 4 + 1, kRowOctets = kSide / 8;
  const int first = int(gl_SubgroupID) * kSide * kPitch;
  subgroupBarrier();
  coopMatStore(sums[index], stage, first, kPitch, kByRows);
  subgroupBarrier();
  const int lane = int(gl_SubgroupInvocationID);
  [[unroll]] for (int i = 0; i < kSide * kRowOctets; i += kSubgroupSize) {
    const int row = (i + lane) / kRowOctets, octet = (i + lane) % kRowOctets;
    const int token = first_token(index / kAcross) + row;
    const int col = first_output(index % kAcross) + 8 * octet;
    if (row >= kSide || token >= tile.tokens || col >= tile.outputs) continue;
    const int at = first + row * kPitch + 2 * octet;
    const Matrix y = Matrix(args.y.data, kOutput, args.y.cols);
    if (kWholeOctets) {
      const mat2x4 values = mat2x4(uintBitsToFloat(stage[at]), uintBitsToFloat(stage[at + 1]));
      store_octet(y, output_rows[token], tile.first_output + col, values * row_scales[token]);
      continue;
    }
    [[dont_unroll]] for (int j = 0; j < min(8, tile.outputs - col); ++j) {
      store(y, output_rows[token], tile.first_output + col + j,
            uintBitsToFloat(stage[at + j / 4][j % 4]) * row_scales[token]);
    }
  }
}

// This thread's part of each step: one octet of every kPassRows-th row. Eight threads that store
// together take one row, or two that are four apart, and so meet in no bank.
int own_octet = thread_index() % kOctets;
int own_row = kOctets == 8
                  ? thread_index() / 8
                  : thread_index() / 32 * 8 + thread_index() / 4 % 2 * 4 + thread_index() / 8 % 4;
uint x_starts[kTokenPasses];  // in octets
uvec4 next_x[kTokenPasses];
Fetched next_w[kWeightPasses];

bool has_token(Tile tile, int pass) { return !kSkips || pass * kPassRows < tile.tokens; }

void fetch(Tile tile, int first_octet) {
  const uint col = 8 * min(first_octet + own_octet, args.x.values.cols / 8 - 1);
  [[unroll]] for (int i = 0; i < kTokenPasses; ++i) {
    const Address row = advance(args.x.values.data, x_starts[i] + col / 8, 16);
    if (has_token(tile, i)) next_x[i] = ConstWordQuads(row).at[0];
  }
  [[unroll]] for (int i = 0; i < kWeightPasses; ++i) {
    const Address row = weight_row(tile, min(own_row + i * kPassRows, tile.outputs - 1));
    next_w[i] = fetch_octet(kFormat, row, col, 0, args.weights.codebook);
  }
}

void stage_fetched(Tile tile, bool is_past_end) {
  const int at = own_row * kStride + own_octet;
  [[unroll]] for (int i = 0; i < kTokenPasses; ++i) {
    if (has_token(tile, i)) stage[at + i * kPassRows * kStride] = next_x[i];
  }
  [[unroll]] for (int i = 0; i < kWeightPasses; ++i) {
    stage[at + (kTokens + i * kPassRows) * kStride] =
        pack_f16(weights_of(kFormat, next_w[i], args.weights.codebook));
  }
  if (!is_past_end) return;
  for (int row = 0; row < kTokens + kOutputs; row += kPassRows)
    stage[at + row * kStride] = uvec4(0);
}

void main() {
  const Tile tile = find_tile(kTokens, kOutputs);
  if (tile.tokens == 0) return;
  [[unroll]] for (int i = 0; i < kTokenPasses; ++i)
    x_starts[i] = uint(input_row(tile, own_row + i * kPassRows)) * uint(args.x.values.cols / 8);
  fetch(tile, 0);
  if (thread_index() < kTokens) {
    output_rows[thread_index()] = output_row(tile, thread_index());
    row_scales[thread_index()] = ConstFloats(args.x.scales).at[input_row(tile, thread_index())];
  }
  [[unroll]] for (int i = 0; i < kDown * kAcross; ++i)
    sums[i] = Sums(0);

  const int octets = args.x.values.cols / 8;
  [[dont_unroll]] for (int octet = 0; octet < octets; octet += kOctets) {
    barrier();
    stage_fetched(tile, octet + own_octet >= octets);
    barrier();
    fetch(tile, octet + kOctets);
    if (first_output(0) >= tile.outputs) continue;
    [[unroll]] for (int i = 0; i < kOctets; i += 4)
      multiply(tile, i);
  }

  barrier();
  [[unroll]] for (int i = 0; i < kDown * kAcross; ++i) {
    if (i / kAcross * kBands * kSide < tile.tokens) store_fragment(tile, i);
  }
}
