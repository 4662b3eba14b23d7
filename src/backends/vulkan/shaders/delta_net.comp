#version 460
// Conv, GatedDelta and GatedNorm in decoding, for heads of 128 and four taps.
// Mapping:  a workgroup takes one head of one run, since the norm joins its columns. A thread keeps
//           four columns of a band of 16 rows of the state in registers. The first 96 also convolve
//           four channels each of the head's query, key and value.
// Sync:     S^T k and S^T q are taken before the update and before the vectors are normalised, so
//           one exchange between the bands serves them all. A token has three barriers.
// Roofline: 3.1 MB of state for a sequence of 48 heads. Latency bounds a lone one.

#include "lib/shader.glsl"

layout(constant_id = 1) const int kKeyHeads = 1;
layout(constant_id = 2) const int kValueHeads = 1;
layout(constant_id = 3) const bool kIsTiled = false;
layout(constant_id = 4) const bool kHasSigmoidGate = false;
layout(constant_id = 5) const int kRingRows = 4;
// Whether to store the inputs in the ring, which must then have room beside what others still read.
layout(constant_id = 6) const bool kRemembers = true;
layout(constant_id = 7) const int kJournalRows = 0;

#include "lib/delta.glsl"

ARGUMENTS(DeltaNetArgs);

const uint kQuads = kDeltaNetDim / 4;
const uint kBands = 8;
const uint kBandRows = kDeltaNetDim / kBands;
const uint kQuery = 0, kKey = 1, kValue = 2;
const uint kChannels = (2 * kKeyHeads + kValueHeads) * kDeltaNetDim;

shared vec4 vectors[3][kQuads];
shared vec4 expected_parts[kBands][kQuads], recalled_parts[kBands][kQuads];
shared vec4 length_parts[kBands];  // q . q, k . k and q . k
shared float output_squares[kQuads];

uint band = gl_LocalInvocationIndex / kQuads, quad = gl_LocalInvocationIndex % kQuads;
uint head = uint(group_index()) % kValueHeads;
Run run;
vec4 state[kBandRows];

// Of the four channels that this thread convolves.
uint channel;
mat4 taps;  // a column for each
vec4 window[kDeltaNetTaps];

FloatQuads state_at(int slot) {
  const Address whole =
      advance(args.rule.state, slot * kValueHeads + head, 4 * kDeltaNetDim * kDeltaNetDim);
  return FloatQuads(whole + 16 * (band * kBandRows * kQuads + quad));
}

void store_state() {
  [[unroll]] for (uint i = 0; i < kBandRows; ++i)
    state_at(run.slot).at[i * kQuads] = state[i];
}

// In quads: k, then u, then the decay.
FloatQuads journal_at(int position) {
  return FloatQuads(
      entry_at(args.rule.journal, run.slot, position, int(head), kValueHeads, kDeltaNetDim));
}

void learn(uint row, float decay, float key, vec4 update) {
  precise const vec4 updated = fma(vec4(key), update, decay * state[row]);
  state[row] = updated;
}

void replay(int position) {
  FloatQuads entry = journal_at(position);
  const vec4 update = entry.at[kQuads + quad];
  const float decay = entry.at[2 * kQuads].x;
  [[unroll]] for (uint i = 0; i < kBandRows; ++i)
    learn(i, decay, entry.at[band * kBandRows / 4 + i / 4][i % 4], update);
}

FloatQuads in_ring(uint position) {
  const uint entry = run.slot * kRingRows + position % kRingRows;
  return FloatQuads(advance(args.history + 4 * channel, entry, 4 * int(kChannels)));
}

// Where this thread's columns of the gate or the output lie.
Address in_head(Address tensor, int row) {
  return advance(tensor + 16 * quad, row * kValueHeads + head, 4 * kDeltaNetDim);
}

// Of the value heads that share a query and a key, one stores their inputs.
bool owns_channels() {
  return band == kValue || (kIsTiled ? head < kKeyHeads : head % (kValueHeads / kKeyHeads) == 0);
}

// The later bands load the same as the third, since a branch would wait for its loads.
void start_convolution() {
  const uint key_head = kIsTiled ? head % kKeyHeads : head / (kValueHeads / kKeyHeads);
  channel = (min(band, kValue) * kKeyHeads + (band >= kValue ? head : key_head)) * kDeltaNetDim +
            4 * quad;
  [[unroll]] for (int i = 0; i < 4; ++i)
    taps[i] = ConstFloatQuads(args.taps + 16 * channel).at[i];
  [[unroll]] for (int back = 1; back < kDeltaNetTaps; ++back)
    window[kDeltaNetTaps - back] = in_ring(max(run.position - back, 0)).at[0];
}

// Here and below the rounding is spelt out, as a token's bits must not depend on its place in a
// run.
void convolve(int token, vec4 newest) {
  precise vec4 sum = vec4(0);
  [[unroll]] for (int tap = 0; tap < kDeltaNetTaps; ++tap) {
    window[tap] = tap + 1 < kDeltaNetTaps ? window[min(tap + 1, kDeltaNetTaps - 1)] : newest;
    const bool exists = run.position + token + tap >= kDeltaNetTaps - 1;
    sum = fma(transpose(taps)[tap], exists ? window[tap] : vec4(0), sum);
  }
  vectors[band][quad] = sum * sigmoid(sum);
  if (kRemembers && owns_channels()) in_ring(run.position + token).at[0] = newest;
}

float in_band(uint vector, uint row) {
  return vectors[vector][band * kBandRows / 4 + row / 4][row % 4];
}

void share_products() {
  precise vec4 expected = vec4(0), recalled = vec4(0);
  precise vec3 lengths = vec3(0);
  [[unroll]] for (uint i = 0; i < kBandRows; ++i) {
    const float q = in_band(kQuery, i), k = in_band(kKey, i);
    expected = fma(state[i], vec4(k), expected);
    recalled = fma(state[i], vec4(q), recalled);
    lengths = fma(vec3(q, k, q), vec3(q, k, k), lengths);
  }
  expected_parts[band][quad] = expected;
  recalled_parts[band][quad] = recalled;
  if (quad == 0) length_parts[band] = vec4(lengths, 0);
}

// Returns this thread's columns of the delta rule's output.
vec4 update_state(int token, vec2 gates, bool is_journaled) {
  precise vec4 expected = vec4(0), recalled = vec4(0);
  precise vec3 lengths = vec3(0);
  [[dont_unroll]] for (uint i = 0; i < kBands; ++i) {
    expected += expected_parts[i][quad];
    recalled += recalled_parts[i][quad];
    lengths += length_parts[i].xyz;
  }
  precise const vec2 padded = (lengths.xy + kLengthEpsilon) * vec2(kDeltaNetDim, 1);
  const vec2 scales = inversesqrt(padded);
  precise const vec4 error =
      gates.y * scales.y * fma(vec4(-gates.x * scales.y), expected, vectors[kValue][quad]);
  [[unroll]] for (uint i = 0; i < kBandRows; ++i)
    learn(i, gates.x, in_band(kKey, i), error);
  if (is_journaled && gl_LocalInvocationIndex <= 2 * kQuads) {
    journal_at(run.position + token).at[gl_LocalInvocationIndex] =
        band == 0 ? vectors[kKey][quad] : (band == 1 ? error : vec4(gates.x));
  }
  precise const vec4 result = scales.x * fma(vec4(lengths.z), error, gates.x * recalled);
  return result;
}

vec4 normed(vec4 result, vec4 gate, vec4 gain) {
  precise float squares = 0;
  [[unroll]] for (uint i = 0; i < kQuads; ++i)
    squares += output_squares[i];
  precise const float mean = squares / kDeltaNetDim + args.epsilon;
  precise const vec4 gated =
      result * inversesqrt(mean) * gain * sigmoid(gate) * (kHasSigmoidGate ? vec4(1) : gate);
  return gated;
}

void main() {
  const uint run_index = uint(group_index()) / kValueHeads;
  run = Runs(args.rule.runs).at[run_index];
  const ivec2 positions = state_positions(args.rule.positions, run, int(run_index));
  const bool is_journaled = kJournalRows > 0 && positions.y <= run.position;
  const float decay_rate = ConstFloats(args.rule.decay_rate).at[head];
  const float a_bias = ConstFloats(args.rule.a_bias).at[head];
  const vec4 gain = ConstFloatQuads(args.gain).at[quad];
  [[unroll]] for (uint i = 0; i < kBandRows; ++i)
    state[i] = positions.x > 0 ? state_at(run.slot).at[i * kQuads] : vec4(0);
  start_convolution();
  for (int position = positions.x; position < run.position; ++position) replay(position);
  if (is_journaled && positions.y > positions.x) store_state();

  int token = 0;
  do {
    const int row = run.first_row + token;
    const float a = ConstFloats(args.rule.a).at[row * kValueHeads + head];
    const float b = ConstFloats(args.rule.b).at[row * kValueHeads + head];
    const vec4 gate = ConstFloatQuads(in_head(args.gate, row)).at[0];
    if (band <= kValue) {
      convolve(token,
               ConstFloatQuads(advance(args.x + 4 * channel, row, 4 * int(kChannels))).at[0]);
    }
    const vec2 gates = delta_gates(a + a_bias, b, decay_rate);
    barrier();
    share_products();
    barrier();
    const vec4 result = update_state(token, gates, is_journaled);
    precise const vec4 squares = result * result;
    precise const float sum = (squares.x + squares.y) + (squares.z + squares.w);
    if (band == kBands - 1) output_squares[quad] = sum;
    if (token + 1 == run.rows && !is_journaled) store_state();
    barrier();
    if (band == kBands - 1) FloatQuads(in_head(args.y, row)).at[0] = normed(result, gate, gain);
  } while (++token < run.rows);
}
