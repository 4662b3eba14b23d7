#version 460
// The spans of turboquant::Attend on cooperative matrices, for heads of 128 or 256.
//
// Mapping:  a workgroup takes one span for kSide queries, and an online softmax walks it in steps
//           of 64 tokens. A subgroup scores some of a step's tokens, and then sums some of the
//           values' planes.
// Planes:   packed bits are loaded as if they were f16, eight features to an element. Plane k of
//           such a fragment holds feature k of each element. It is made element by element, so it
//           needs neither the fragment's layout nor a trip through shared memory.
// Range:    a power of two scales each query, and weights are relative to the largest so far.
// Roofline: about 40 instructions for a token of 128, half of them for planes.

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

#include "lib/shader.glsl"

#include "args/turboquant.h"
#include "lib/octets.glsl"
#include "lib/reduce.glsl"
#include "lib/turboquant.glsl"

ARGUMENTS(SpanArgs);

layout(constant_id = 1) const int kSide = 16;  // of a fragment
layout(constant_id = 2) const int kDim = 128;

#define Left coopmat<float16_t, gl_ScopeSubgroup, kSide, kSide, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, kSide, kSide, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, kSide, kSide, gl_MatrixUseAccumulator>
const int kByRows = gl_CooperativeMatrixLayoutRowMajor;
const int kByColumns = gl_CooperativeMatrixLayoutColumnMajor;

const int kPlanes = 8;
const int kSubgroups = kStepTokens / kSide;
const int kOwnPlanes = kPlanes / kSubgroups;
const int kFragments = kDim / kPlanes / kSide;  // of a token's codes, and of its signs
const int kLanes = 8;                           // keep a query's softmax, each for eight tokens

// In pieces of 16 bytes. Odd pitches spread the lanes over the banks.
const int kPieces = kDim / 64;  // of a token's codes
const int kKeyPitch = 2 * kPieces + 1, kValuePitch = kPieces == 2 ? 2 : kPieces + 1,
          kQueryPitch = kDim / 8 + 1;
const int kWeightPitch = kStepTokens / 8 + 1;
const int kOwnPieces = (kStepTokens * kPieces + kThreads - 1) / kThreads;

// The codes, then a byte of signs to an element. A subgroup's sums later replace its tokens here.
shared uvec4 keys[kStepTokens * kKeyPitch];
shared uvec4 values[kStepTokens * kValuePitch];
shared uvec4 residual_norms[kStepTokens / 8];
shared vec4 key_norms[kStepTokens / 4], value_norms[kStepTokens / 4];
// f16 by [plane][element]: the first rotation on its way to registers, and then the second.
shared uvec4 by_query[kSide * kQueryPitch];
shared uvec4 weights[kSide * kWeightPitch];
shared vec4 factors[kSide / 4];  // what each query's sums must be multiplied by

Left queries[kFragments * kPlanes];
Sums sums[kFragments * kOwnPlanes];

int thread, lane, team;
int head, span, first_query, query_count;

// Of this team's query. Its sums are in units of `unit`.
int visible;
float score_scale, top, total, unit;

const float kLowest = -3e38;
const float kLargestHalf = 16384;  // that a query or a weight is scaled to, within a factor of two

// In [rows, query_heads]. A query past the last stands for that one.
int query_index(int query) {
  query = first_query + min(query, query_count - 1);
  const int group = args.sight.group;
  return (query / group * args.packing.heads + head) * group + query % group;
}

int tokens_seen_by(int query) {
  const int row = (first_query + min(query, query_count - 1)) / args.sight.group;
  return clamp(visible_tokens(args.packing, args.sight, row) - span * kSpanTokens, 0, kSpanTokens);
}

// Leaves the queries' rotations in `queries` and in `by_query`. Codes stand for centroids over
// `high`.
void load_queries() {
  const int kOctets = kDim / 8 / kLanes;  // elements of a plane that a lane takes
  const int64_t all = int64_t(args.sight.rows) * args.packing.heads * args.sight.group;
  float features[2 * kPlanes * kOctets];
  float peak = 1e-30;
  [[unroll]] for (int i = 0; i < 2 * kPlanes * kOctets; ++i) {
    const int part = i / (kPlanes * kOctets);
    ConstFloats query =
        ConstFloats(advance(args.rotated, part * all + query_index(team), 4 * kDim));
    features[i] = query.at[lane * kPlanes * kOctets + i % (kPlanes * kOctets)] *
                  (part == 0 ? args.packing.high : args.residual_scale);
    peak = max(peak, abs(features[i]));
  }
  peak = uintBitsToFloat(floatBitsToUint(team_max(peak, kLanes)) & kInfinityBits);
  score_scale = args.scale * peak / kLargestHalf;

  [[unroll]] for (int part = 0; part < 2; ++part) {
    [[unroll]] for (int i = 0; i < kPlanes * kOctets / 2; ++i) {
      const int plane = i % kPlanes, pair = i / kPlanes;
      const int first = (part * kOctets + 2 * pair) * kPlanes + plane;
      const int word = (plane * kLanes + lane) * kOctets / 2 + pair;
      const vec2 two = vec2(features[first], features[first + kPlanes]) * (kLargestHalf / peak);
      if (team < kSide) by_query[team * kQueryPitch + word / 4][word % 4] = packHalf2x16(two);
    }
    barrier();
    if (part == 1) break;
    [[unroll]] for (int i = 0; i < kFragments * kPlanes; ++i) {
      coopMatLoad(queries[i], by_query, i * kSide / 8, kQueryPitch, kByRows);
    }
    barrier();
  }
}

// This thread's part of the next step. The last token that is seen stands for those after it.
uvec4 next_keys[kOwnPieces], next_values[kOwnPieces];
uvec2 next_signs[kOwnPieces], next_norms;

void fetch(Record key, Record value, int first, int tokens) {
  [[unroll]] for (int i = 0; i < kOwnPieces; ++i) {
    const int piece = min(first * kPieces + i * kThreads + thread, tokens * kPieces - 1);
    next_keys[i] = ConstWordQuads(key.codes).at[piece];
    next_signs[i] = ConstWordPairs(key.signs).at[piece];
    next_values[i] = ConstWordQuads(value.codes).at[piece];
  }
  const int token = min(first + thread % kStepTokens, tokens - 1);
  next_norms = uvec2(ConstWords(key.norms).at[token], ConstWords(value.norms).at[token]);
}

// In each pair of bits, sets the upper if the centroid is negative, and the lower if it is an outer
// one.
uvec4 recoded(uvec4 codes) { return ~(codes ^ codes >> 1 & 0x55555555u); }

void stage_keys() {
  [[unroll]] for (int i = 0; i < kOwnPieces; ++i) {
    const uint piece = i * kThreads + thread;
    if (piece >= kStepTokens * kPieces) break;
    const uint at = piece / kPieces * kKeyPitch + piece % kPieces;
    const uvec4 pairs = next_signs[i].xxyy >> uvec4(0, 16, 0, 16);
    keys[at] = recoded(next_keys[i]);
    keys[at + kPieces] = pairs & 0xff | (pairs & 0xff00) << 8;
  }
  const uint neighbour = subgroupShuffleXor(next_norms.x, 1);
  if (thread >= kStepTokens) return;
  key_norms[thread / 4][thread % 4] = from_f16(next_norms.x);
  value_norms[thread / 4][thread % 4] = from_f16(next_norms.y);
  if (thread % 2 == 0) {
    residual_norms[thread / 8][thread / 2 % 4] = next_norms.x >> 16 | neighbour & 0xffff0000u;
  }
}

void stage_values() {
  [[unroll]] for (int i = 0; i < kOwnPieces; ++i) {
    const uint piece = i * kThreads + thread;
    if (piece >= kStepTokens * kPieces) break;
    values[piece / kPieces * kValuePitch + piece % kPieces] = recoded(next_values[i]);
  }
}

// Elements are handled in twos, as they lie in registers.
uint pair_of(Right fragment, int i) { return packFloat2x16(f16vec2(fragment[i], fragment[i + 1])); }

void set_pair(inout Right fragment, int i, uint bits) {
  const f16vec2 pair = unpackFloat2x16(bits);
  fragment[i] = pair.x;
  fragment[i + 1] = pair.y;
}

const uint kSignBits = 0x80008000u;

// The lower bit lands where it makes an f16 of 2.
Right centroid_plane(Right codes, uint plane) {
  const f16vec2 inner = f16vec2(args.packing.low / args.packing.high);
  const f16vec2 half_gap = f16vec2((1 - float(inner.x)) / 2);
  Right centroids = codes;
  [[unroll]] for (int i = 0; i < codes.length(); i += 2) {
    const uint bits = pair_of(codes, i) << 14 - 2 * plane;
    const f16vec2 sizes = fma(unpackFloat2x16(bits & 0x40004000u), half_gap, inner);
    set_pair(centroids, i, packFloat2x16(sizes) | bits & kSignBits);
  }
  return centroids;
}

Right residual_plane(Right signs, Right norms, uint plane) {
  [[unroll]] for (int i = 0; i < signs.length(); i += 2)
    set_pair(norms, i, pair_of(norms, i) ^ ~(pair_of(signs, i) << 15 - plane) & kSignBits);
  return norms;
}

void publish(Sums fragment) {
  coopMatStore(fragment, keys, gl_SubgroupID * kSide * kKeyPitch, kKeyPitch, kByRows);
}

// Where this team's query has column `col` of what the subgroups published side by side.
int published_at(int col) { return (col / kSide * kSide + team) * kKeyPitch + col % kSide / 4; }

void score() {
  const uint first = gl_SubgroupID * kSide;
  Right norms;  // a stride of 0 makes every row the same
  coopMatLoad(norms, residual_norms, first / 8, 0, kByRows);
  Sums polar = Sums(0), residual = Sums(0);
  [[unroll]] for (int f = 0; f < kFragments; ++f) {
    Right codes, signs;
    coopMatLoad(codes, keys, first * kKeyPitch + f * kSide / 8, kKeyPitch, kByColumns);
    coopMatLoad(signs, keys, first * kKeyPitch + kPieces + f * kSide / 8, kKeyPitch, kByColumns);
    [[unroll]] for (int plane = 0; plane < kPlanes; ++plane) {
      polar = coopMatMulAdd(queries[plane * kFragments + f], centroid_plane(codes, plane), polar);
      Left twice;
      coopMatLoad(twice, by_query, (plane * kFragments + f) * kSide / 8, kQueryPitch, kByRows);
      residual = coopMatMulAdd(twice, residual_plane(signs, norms, plane), residual);
    }
  }
  subgroupBarrier();
  publish(polar + residual);
}

float largest_of(vec4 a, vec4 b) {
  const vec4 larger = max(a, b);
  return team_max(max(max(larger.x, larger.y), max(larger.z, larger.w)), kLanes);
}

// A step of which a query sees nothing leaves its bits as they were.
void weigh(int first) {
  bvec4 is_seen[2];
  vec4 scores[2], shares[2];
  [[unroll]] for (int i = 0; i < 2; ++i) {
    const int quad = 2 * lane + i;
    const vec4 dots = uintBitsToFloat(keys[published_at(4 * quad)]);
    is_seen[i] = lessThan(first + 4 * quad + ivec4(0, 1, 2, 3), ivec4(visible));
    scores[i] = mix(vec4(kLowest), dots * score_scale * key_norms[quad], is_seen[i]);
  }
  const float new_top = max(top, largest_of(scores[0], scores[1]));
  const float decay = new_top == top ? 1 : exp(top - new_top);
  top = new_top;
  total *= decay;
  [[unroll]] for (int i = 0; i < 2; ++i) {
    const vec4 odds = exp(scores[i] - top);
    total += dot(mix(vec4(0), odds, is_seen[i]), vec4(1));
    shares[i] = mix(vec4(0), odds * value_norms[2 * lane + i], is_seen[i]);
  }

  const float old_unit = unit * decay;
  unit = max(max(old_unit, largest_of(shares[0], shares[1]) / kLargestHalf), 1e-30);
  if (lane == 0) factors[team / 4][team % 4] = old_unit == unit ? 1 : old_unit / unit;
  weights[team * kWeightPitch + lane] = pack_f16(mat2x4(shares[0], shares[1]) * (1 / unit));
}

int own_plane(int index) { return index * kSubgroups + int(gl_SubgroupID); }

void add_values() {
  Sums by_row;  // a stride of 0 makes every column the same
  coopMatLoad(by_row, factors, 0, 0, kByColumns);
  [[unroll]] for (int i = 0; i < kFragments * kOwnPlanes; ++i)
    sums[i] = sums[i] * by_row;
  [[unroll]] for (int token = 0; token < kStepTokens; token += kSide) {
    Left shares;
    coopMatLoad(shares, weights, token / 8, kWeightPitch, kByRows);
    [[unroll]] for (int f = 0; f < kFragments; ++f) {
      Right codes;
      coopMatLoad(codes, values, token * kValuePitch + f * kSide / 8, kValuePitch, kByRows);
      [[unroll]] for (int i = 0; i < kOwnPlanes; ++i) {
        const int at = f * kOwnPlanes + i;
        sums[at] = coopMatMulAdd(shares, centroid_plane(codes, own_plane(i)), sums[at]);
      }
    }
  }
}

void write_partials() {
  const int64_t index = int64_t(query_index(team)) * args.spans + span;
  Floats partial = Floats(advance(args.partials.sums, index, 4 * kDim));
  [[unroll]] for (int i = 0; i < kFragments * kOwnPlanes; ++i) {
    barrier();
    publish(sums[i]);
    barrier();
    [[dont_unroll]] for (int at = lane; team < query_count && at < kStepTokens; at += kLanes) {
      const int subgroup = at % kSubgroups, element = at / kSubgroups;
      const int col = subgroup * kSide + element;
      partial.at[(i / kOwnPlanes * kSide + element) * kPlanes + i % kOwnPlanes * kSubgroups +
                 subgroup] =
          uintBitsToFloat(keys[published_at(col)][col % 4]) * unit * args.packing.high;
    }
  }
  total = team_sum(total, kLanes);
  if (team < query_count && lane == 0) {
    WordPairs(advance(args.partials.totals, index, 8)).at[0] = floatBitsToUint(vec2(top, total));
  }
}

void main() {
  thread = thread_by_subgroup();
  lane = thread % kLanes;
  // Few queries keep only one subgroup weighing, so workgroups choose different ones.
  team = (thread / kLanes + group_index() % kSubgroups * (kThreads / kLanes / kSubgroups)) %
         (kThreads / kLanes);
  // Workgroups that read the same span are neighbours, so that they meet in the L2 cache.
  const int head_queries = args.sight.rows * args.sight.group;
  const int tiles = ceil_div(head_queries, kSide);
  first_query = group_index() % tiles * kSide;
  query_count = min(head_queries - first_query, kSide);
  span = group_index() / tiles % args.spans;
  head = group_index() / tiles / args.spans;
  const int tokens = tokens_seen_by(query_count - 1);
  if (tokens == 0) return;

  const Record key = record_at(args.packing, args.keys, kKeys, head, span * kSpanTokens);
  const Record value = record_at(args.packing, args.values, kValues, head, span * kSpanTokens);
  fetch(key, value, 0, tokens);
  load_queries();
  visible = tokens_seen_by(team);
  top = kLowest;
  total = unit = 0;
  [[unroll]] for (int i = 0; i < kFragments * kOwnPlanes; ++i)
    sums[i] = Sums(0);

  [[dont_unroll]] for (int first = 0; first < tokens; first += kStepTokens) {
    stage_keys();
    barrier();
    stage_values();
    fetch(key, value, first + kStepTokens, tokens);
    score();
    barrier();
    if (team < query_count) weigh(first);
    barrier();
    add_values();
  }
  write_partials();
}
