#version 460
// MixStreams in decoding, second half: the product with `up`, mapped as lib/matvec.glsl says. A
// workgroup first adds up the streams' terms of the low-rank vector. Its slots are the gates of
// every stream for a few columns, so it can finish those columns of the output.

#include "lib/shader.glsl"

#include "args/mix_streams.h"

ARGUMENTS(MixUpArgs);

#include "lib/matvec.glsl"
#include "lib/streams.glsl"

shared vec4 low_rank[kTokens][kMaxRank / 4];
shared float normed[kTokens][kSlots];

const int kGroupOutputs = kSlots / kStreams;
int first_output = weight_group * kGroupOutputs;

Address weight_row(int slot) {
  const int col = min(first_output + slot / kStreams, args.streams.width - 1);
  return advance(args.weights.data, slot % kStreams * args.streams.width + col,
                 args.weights.row_bytes);
}

mat2x4 input_octet(int token, uint col, bool counts) {
  return mat2x4(low_rank[token][col / 4], low_rank[token][col / 4 + 1]);
}

Address terms_of(int row, int stream) {
  return advance(args.terms.data, row * kStreams + stream, args.terms.cols * 4);
}

vec4 mean_terms(int row, int quad) {
  precise vec4 sum = vec4(0);
  [[unroll]] for (int s = 0; s < kStreams; ++s)
    sum += ConstFloatQuads(terms_of(row, s)).at[quad];
  return sum / kStreams;
}

// Also stores the updated residual, whose columns no other workgroup reads.
void norm_slot(int token, uint slot) {
  const int row = first_row + token, stream = int(slot % kStreams);
  const int col = first_output + int(slot / kStreams);
  if (slot >= kGroupOutputs * kStreams || col >= args.streams.width) return;
  precise float x = Floats(stream_address(row, stream)).at[col];
  if (kHasUpdate) x += ConstFloats(update_address(row)).at[col] * update_weight(row, stream);
  precise const float value = x *
                              ConstFloats(args.streams.gain).at[stream * args.streams.width + col] *
                              ConstFloats(terms_of(row, stream)).at[args.terms.cols - 1];
  normed[token][slot] = value;
  if (kHasUpdate) Floats(stream_address(row, stream)).at[col] = x;
}

void store_inject_weight(int row, int stream) {
  precise float sum = 0;
  [[unroll]] for (int s = 0; s < kStreams; ++s)
    sum += ConstFloats(terms_of(row, s)).at[args.rank + stream];
  Floats(args.inject_weights).at[row * kStreams + stream] = 2 * sigmoid(sum / kStreams);
}

void finish(int token, int place) {
  precise float sum = 0;
  [[unroll]] for (int s = 0; s < kStreams; ++s) {
    const int slot = place * kStreams + s;
    sum += sigmoid(total(slot, token)) * normed[token][slot];
  }
  Floats(row_address(args.y, first_row + token)).at[first_output + place] = sum / kStreams;
}

void main() {
  const Product product = Product(0, args.rank, args.weights.codebook, args.weights.codebook);
  start_product(product);

  // These loops start from opposite ends of the workgroup, so that their loads wait together.
  const uint thread = gl_LocalInvocationIndex, from_end = kThreads - 1 - thread;
  const uint quads = uint(args.rank) / 4;
  for (uint i = thread; i < token_count * quads; i += kThreads) {
    const int token = kTokens == 1 ? 0 : int(i / quads);
    const int quad = int(i - token * quads);
    const vec4 mean = mean_terms(first_row + token, quad);
    low_rank[token][quad] = mean * sigmoid(mean);
  }
  [[unroll]] for (uint first = 0; first < kTokens * kSlots; first += kThreads) {
    const uint i = first + from_end;
    if (i < token_count * kSlots) norm_slot(int(i / kSlots), i % kSlots);
  }
  barrier();
  multiply(product, false);

  [[unroll]] for (uint first = 0; first < kTokens * kGroupOutputs; first += kThreads) {
    const int token = int((first + thread) / kGroupOutputs);
    const int place = int((first + thread) % kGroupOutputs);
    if (token < token_count && first_output + place < args.streams.width) finish(token, place);
  }
  if (args.inject_weights != kAbsent && first_output == 0 && from_end < token_count * kStreams) {
    store_inject_weight(first_row + int(from_end / kStreams), int(from_end % kStreams));
  }
}
