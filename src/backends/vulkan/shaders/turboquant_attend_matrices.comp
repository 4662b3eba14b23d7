#version 460
// The spans of turboquant::Attend on cooperative matrices, for heads of 128 or 256.
//
// Mapping:  a workgroup takes one span for kSide queries, and an online softmax walks it in steps.
//           A subgroup fetches and scores some of a step's tokens, eight lanes weigh them all for
//           one query, and then each subgroup sums some of the values' planes.
// Planes:   packed bits are loaded as if they were f16, eight features to an element. Plane k of
//           such a fragment holds feature k of each element. It is made element by element, so it
//           needs neither the fragment's layout nor a trip through shared memory.
// Range:    a power of two scales each query, and weights are relative to the largest so far.
// Roofline: about 40 instructions for a token of 128, half of them for planes. Unrolling further
//           would take registers that another workgroup needs.

#include "lib/shader.glsl"

#include "args/turboquant.h"
#include "lib/matrices.glsl"
#include "lib/octets.glsl"
#include "lib/reduce.glsl"
#include "lib/turboquant.glsl"

ARGUMENTS(SpanArgs);

layout(constant_id = 1) const int kSide = 16;  // of a fragment
layout(constant_id = 2) const int kDim = 128;
layout(constant_id = 3) const int kStepTokens = 128;

const int kPlanes = 8;
const int kDeep = kDim / kPlanes / kSide;  // fragments of a token's codes, and of its signs
const int kSubgroups = kTokensAcross / kSide;
const int kOwnTokens = kStepTokens / kSubgroups, kOwnFragments = kOwnTokens / kSide;
const int kOwnPlanes = kPlanes / kSubgroups;
const int kPlanesAtOnce = 4, kFragmentsAtOnce = 4;   // in a turn of a rolled loop
const int kTeamLanes = 8;                            // keep a query's softmax
const int kOwnQuads = kStepTokens / kTeamLanes / 4;  // of a lane's scores

// Shared memory is counted in pieces of 16 bytes, and odd pitches spread lanes over the banks. A
// step has a row for each token, which first holds its key's codes and signs. Once those are in
// registers, the first four pieces of a fragment's rows take the queries' scores and then their
// weights, and the rest take the values' codes.
const int kCodePieces = kDim / 64, kScorePieces = 4;
const int kPitch = kScorePieces + kCodePieces + 1, kFragmentPitch = kSide * kPitch + 1;
const int kQueryPitch = kDim / 4 + 1;

shared uvec4 rows[kStepTokens / kSide * kFragmentPitch];
shared uvec4 queries[kSide * kQueryPitch];  // their operands, and in the end their sums
shared uvec4 residual_norms[kStepTokens / 8];
shared vec4 key_norms[kStepTokens / 4], value_norms[kStepTokens / 4];
shared vec4 factors[kSide / 4];  // what each query's sums must be multiplied by

Sums sums[kDeep * kOwnPlanes];

// This thread's place in the team of a query, and that query's softmax. Its sums are in `unit`s.
uint team, lane;
int visible;
float score_scale, top, total, unit;

// A thread moves a slice of 128 features of one token. Wide subgroups leave some threads none.
const int kSlices = kDim / 128, kOwnSlices = kOwnTokens * kSlices;

uint own_slice() { return gl_SubgroupID * kOwnSlices + gl_SubgroupInvocationID % kOwnSlices; }
bool has_slice() {
  return kThreads == kStepTokens * kSlices || gl_SubgroupInvocationID < kOwnSlices;
}

uint slice_in_rows() {
  const uint token = own_slice() / kSlices;
  return token * kPitch + token / kSide + own_slice() % kSlices * 2;
}

// Of the next step. The last token that is seen stands for those after it.
uvec4 next_keys[2], next_signs, next_values[2];
uvec2 next_norms;

void fetch(Record key, Record value, int first, int tokens) {
  const uint slice = min(first * kSlices + own_slice(), tokens * kSlices - 1);
  [[unroll]] for (int i = 0; i < 2; ++i) {
    next_keys[i] = WordQuads(key.codes).at[2 * slice + i];
    next_values[i] = WordQuads(value.codes).at[2 * slice + i];
  }
  next_signs = WordQuads(key.signs).at[slice];
  next_norms = uvec2(Words(key.norms).at[slice / kSlices], Words(value.norms).at[slice / kSlices]);
}

// In each pair of bits, sets the upper if the centroid is negative, and the lower if it is an outer
// one.
void stage_codes(uint at, uvec4 codes[2]) {
  [[unroll]] for (int i = 0; i < 2; ++i)
    rows[at + i] = ~(codes[i] ^ codes[i] >> 1 & 0x55555555u);
}

// An element's signs are its upper byte, so a slice's even bytes come first and then its odd ones.
void stage_keys() {
  const uint token = own_slice() / kSlices;
  const uint residuals = next_norms.x >> 16 | subgroupShuffleXor(next_norms.x, kSlices) & ~0xffffu;
  if (!has_slice()) return;
  stage_codes(slice_in_rows(), next_keys);
  rows[slice_in_rows() + kCodePieces] = next_signs << 8;
  rows[slice_in_rows() + kCodePieces + 1] = next_signs;
  if (own_slice() % kSlices > 0) return;
  key_norms[token / 4][token % 4] = from_f16(next_norms.x);
  value_norms[token / 4][token % 4] = from_f16(next_norms.y);
  if (token % 2 == 0) residual_norms[token / 8][token / 2 % 4] = residuals;
}

// Elements are handled in twos, as they lie in registers.
uint pair_of(Right fragment, int i) { return packFloat2x16(f16vec2(fragment[i], fragment[i + 1])); }

void set_pair(inout Right fragment, int i, uint bits) {
  const f16vec2 pair = unpackFloat2x16(bits);
  fragment[i] = pair.x;
  fragment[i + 1] = pair.y;
}

// Brings a lower plane to the top of each element.
Right shifted(Right bits, uint count) {
  [[unroll]] for (int i = 0; i < bits.length(); i += 2)
    set_pair(bits, i, pair_of(bits, i) << count);
  return bits;
}

const uint kSignBits = 0x80008000u;

// The top plane's centroids, over `high`. A code's lower bit lies where it makes an f16 of 2.
Right centroids_of(Right codes) {
  const f16vec2 inner = f16vec2(args.packing.low / args.packing.high);
  const f16vec2 half_gap = f16vec2((1 - float(inner.x)) / 2);
  [[unroll]] for (int i = 0; i < codes.length(); i += 2) {
    const uint bits = pair_of(codes, i);
    const f16vec2 sizes = fma(unpackFloat2x16(bits & 0x40004000u), half_gap, inner);
    set_pair(codes, i, packFloat2x16(sizes) | bits & kSignBits);
  }
  return codes;
}

Right residuals_of(Right signs, Right norms) {
  [[unroll]] for (int i = 0; i < signs.length(); i += 2)
    set_pair(norms, i, pair_of(norms, i) ^ ~pair_of(signs, i) & kSignBits);
  return norms;
}

// Of this subgroup's tokens, by [fragment][depth].
Right key_codes[kOwnFragments * kDeep], key_signs[kOwnFragments * kDeep];
Right key_residuals[kOwnFragments];  // their norms

uint own_fragment(int index) { return gl_SubgroupID * kOwnFragments + index; }

// Moves what was fetched: the keys on into fragments, and then the values into their place.
void stage() {
  stage_keys();
  subgroupBarrier();
  [[unroll]] for (int f = 0; f < kOwnFragments; ++f) {
    [[unroll]] for (int d = 0; d < kDeep; ++d) {
      const uint at = own_fragment(f) * kFragmentPitch + d * kSide / 8;
      coopMatLoad(key_codes[f * kDeep + d], rows, at, kPitch, kByColumns);
      coopMatLoad(key_signs[f * kDeep + d], rows, at + kCodePieces, kPitch, kByColumns);
    }
    // A stride of 0 makes every row the same.
    coopMatLoad(key_residuals[f], residual_norms, own_fragment(f) * kSide / 8, 0, kByRows);
  }
  subgroupBarrier();
  if (has_slice()) stage_codes(slice_in_rows() + kScorePieces, next_values);
}

void score() {
  Sums dots[kOwnFragments];
  [[unroll]] for (int f = 0; f < kOwnFragments; ++f)
    dots[f] = Sums(0);
  [[dont_unroll]] for (int left = kPlanes; left > 0; left -= kPlanesAtOnce) {
    [[unroll]] for (int turn = 0; turn < kPlanesAtOnce * kDeep; ++turn) {
      const int plane = left - 1 - turn / kDeep, d = turn % kDeep;
      const int at = plane * (kDim / 64) + d * kSide / 8;
      Left once, twice;
      coopMatLoad(once, queries, at, kQueryPitch, kByRows);
      coopMatLoad(twice, queries, kDim / 8 + at, kQueryPitch, kByRows);
      [[unroll]] for (int f = 0; f < kOwnFragments; ++f) {
        const int i = f * kDeep + d;
        dots[f] = coopMatMulAdd(once, centroids_of(key_codes[i]), dots[f]);
        dots[f] = coopMatMulAdd(twice, residuals_of(key_signs[i], key_residuals[f]), dots[f]);
        key_codes[i] = shifted(key_codes[i], 2);
        key_signs[i] = shifted(key_signs[i], 1);
      }
    }
  }
  [[unroll]] for (int f = 0; f < kOwnFragments; ++f)
    coopMatStore(dots[f], rows, own_fragment(f) * kFragmentPitch, kPitch, kByRows);
}

float largest_of(vec4 quads[kOwnQuads]) {
  vec4 larger = quads[0];
  [[unroll]] for (int i = 1; i < kOwnQuads; ++i)
    larger = max(larger, quads[i]);
  return team_max(max(max(larger.x, larger.y), max(larger.z, larger.w)), kTeamLanes);
}

// A step of which a query sees nothing leaves its bits as they were.
void weigh(int first) {
  const uint token = 4 * kOwnQuads * lane;
  const uint row = token / kSide * kFragmentPitch + team * kPitch;
  const int seen = visible - first - int(token);
  bvec4 is_seen[kOwnQuads];
  vec4 scores[kOwnQuads], shares[kOwnQuads];
  [[unroll]] for (int i = 0; i < kOwnQuads; ++i) {
    const vec4 dots = uintBitsToFloat(rows[row + token % kSide / 4 + i]);
    is_seen[i] = lessThan(4 * i + ivec4(0, 1, 2, 3), ivec4(seen));
    scores[i] = mix(vec4(kLowest), dots * score_scale * key_norms[token / 4 + i], is_seen[i]);
  }
  const float new_top = max(top, largest_of(scores));
  const float decay = new_top == top ? 1 : exp(top - new_top);
  top = new_top;
  total *= decay;
  [[unroll]] for (int i = 0; i < kOwnQuads; ++i) {
    const vec4 odds = exp(scores[i] - top);
    total += dot(odds, vec4(1));
    // A hidden token's norm may be infinite.
    shares[i] = mix(vec4(0), odds * value_norms[token / 4 + i], is_seen[i]);
  }

  const float old_unit = unit * decay;
  unit = max(max(old_unit, largest_of(shares) / kScaledPeak), 1e-30);
  if (lane == 0) factors[team / 4][team % 4] = old_unit == unit ? 1 : old_unit / unit;
  if (4 * kOwnQuads < kSide) subgroupBarrier();  // two lanes share a row
  [[unroll]] for (int i = 0; i < kOwnQuads / 2; ++i) {
    rows[row + token % kSide / 8 + i] =
        pack_f16(mat2x4(shares[2 * i], shares[2 * i + 1]) * (1 / unit));
  }
}

uint own_plane(int index) { return gl_SubgroupID * kOwnPlanes + index; }

void add_values() {
  Sums by_row;  // a stride of 0 makes every column the same
  coopMatLoad(by_row, factors, 0, 0, kByColumns);
  [[unroll]] for (int i = 0; i < kDeep * kOwnPlanes; ++i)
    sums[i] = sums[i] * by_row;
  [[dont_unroll]] for (int first = 0; first < kStepTokens / kSide; first += kFragmentsAtOnce) {
    [[unroll]] for (int f = 0; f < kFragmentsAtOnce; ++f) {
      const int at = (first + f) * kFragmentPitch;
      Left weights;
      coopMatLoad(weights, rows, at, kPitch, kByRows);
      [[unroll]] for (int d = 0; d < kDeep; ++d) {
        Right codes;
        coopMatLoad(codes, rows, at + kScorePieces + d * kSide / 8, kPitch, kByRows);
        codes = shifted(codes, 14 - 2 * own_plane(kOwnPlanes - 1));
        [[unroll]] for (int i = kOwnPlanes - 1; i >= 0; --i) {
          sums[i * kDeep + d] = coopMatMulAdd(weights, centroids_of(codes), sums[i * kDeep + d]);
          codes = shifted(codes, 2);
        }
      }
    }
  }
}

void load_query(uint query) {
  const Address operands = advance(args.rotated, query, 4 * kDim + kOperandTailBytes);
  [[unroll]] for (int i = 0; i < kDim / 4; i += kTeamLanes)
    queries[team * kQueryPitch + lane + i] = ConstWordQuads(operands + 16 * lane).at[i];
  score_scale = args.scale * ConstFloats(operands).at[kDim];
}

void write_partial(int64_t index) {
  FloatQuads partial = FloatQuads(advance(args.partials.sums, index, 4 * kDim));
  [[dont_unroll]] for (uint octet = lane; octet < kDim / 8; octet += kTeamLanes) {
    mat2x4 features;
    [[unroll]] for (int plane = 0; plane < kPlanes; ++plane) {
      const uint bits = queries[team * kQueryPitch + plane * (kDim / 32) + octet / 4][octet % 4];
      features[plane / 4][plane % 4] = uintBitsToFloat(bits) * unit * args.packing.high;
    }
    partial.at[2 * octet] = features[0];
    partial.at[2 * octet + 1] = features[1];
  }
  if (lane == 0) {
    WordPairs(advance(args.partials.totals, index, 8)).at[0] = floatBitsToUint(vec2(top, total));
  }
}

void main() {
  // Workgroups that read the same span are neighbours, so that they meet in the L2 cache. The last
  // spans are the longest, so they go first.
  const uint group = args.sight.group, heads = args.packing.heads;
  const uint head_queries = args.sight.rows * group, tiles = (head_queries + kSide - 1) / kSide;
  const uint head_span = uint(group_index()) / tiles;
  const uint first_query = (group_index() - head_span * tiles) * kSide;
  const int head = int(head_span % heads), span = args.spans - 1 - int(head_span / heads);
  const uint query_count = min(head_queries - first_query, kSide);
  const int start = span_start(span, kShortSpans);
  const int last_row = int((first_query + query_count - 1) / group);
  const int tokens = min(visible_tokens(args.packing, args.sight, last_row) - start,
                         span < kShortSpans ? kShortSpanTokens : kSpanTokens);
  if (tokens <= 0) return;

  const Record key = record_at(args.packing, args.keys, kKeys, head, start);
  const Record value = record_at(args.packing, args.values, kValues, head, start);
  fetch(key, value, 0, tokens);

  // Few queries keep only one subgroup weighing, so workgroups choose different ones.
  const uint thread = thread_by_subgroup() + group_index() * (kThreads / kSubgroups);
  team = thread % kThreads / kTeamLanes;
  lane = thread % kTeamLanes;
  const uint of_head = first_query + min(team, query_count - 1), row = of_head / group;
  const uint query = (row * heads + head) * group + of_head - row * group;
  const bool has_query = team < query_count;
  if (has_query) load_query(query);
  visible = visible_tokens(args.packing, args.sight, int(row)) - start;
  top = kLowest;
  total = unit = 0;
  [[unroll]] for (int i = 0; i < kDeep * kOwnPlanes; ++i)
    sums[i] = Sums(0);

  [[dont_unroll]] for (int first = 0; first < tokens; first += kStepTokens) {
    barrier();
    stage();
    score();
    barrier();
    fetch(key, value, first + kStepTokens, tokens);
    if (has_query) weigh(first);
    barrier();
    add_values();
  }

  [[unroll]] for (int i = 0; i < kDeep * kOwnPlanes; ++i) {
    const uint at = (own_plane(0) * kDeep + i) * kSide / 4;
    coopMatStore(sums[i], queries, at, kQueryPitch, kByRows);
  }
  total = team_sum(total, kTeamLanes);
  barrier();
  if (has_query) write_partial(int64_t(query) * args.spans + span);
}
