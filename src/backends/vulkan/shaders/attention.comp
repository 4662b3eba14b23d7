#version 460
// Attention in float32, dense or sparse, over any cache.
//
// Mapping:  a workgroup takes up to 16 queries that see the same keys, and an online softmax walks
//           those in steps. Four to 16 lanes score a set of four keys against every query. Then
//           a thread weighs four columns of some of the sets' values, again for every query. So
//           each element goes from memory to the registers of one thread, and is decoded once.
//           A decoded row's steps are dealt out to many workgroups: see attention_merge.comp.
// Sync:     a step's addresses, scores and weights pass through shared memory, with four barriers.
// Roofline: a 16-byte read of shared memory feeds 16 multiply-adds. Prefill is bound by those, and
//           so is decoding with 12 heads to a cache head; with 4 it is bound by memory.

#include "lib/shader.glsl"

#include "lib/attention_tile.glsl"
#include "lib/online_softmax.glsl"

layout(constant_id = 5) const int kQueries = 16;
// At least a quarter of the features.
layout(constant_id = 6) const int kQuads = 64;

// Odd pitches spread the lanes over the banks.
const int kQueryPitch = kQueries + 1;
const int kSetPitch = kThreads / 4 + 1;

// [quad][query]: the queries, and after the last step their sums of values.
shared vec4 columns[kQuads * kQueryPitch];
// [query][set]: a step's scores, and then its weights.
shared vec4 scores[kQueries * kSetPitch];
shared Entry key_entries[kThreads], value_entries[kThreads];
// What each query's sums so far must be multiplied by.
shared float factors[kQueries];

// Four lanes keep each query's softmax.
float top, total;

vec4 sums[kQueries];

// A compressed set of four entries is decoded as if all were records, and then the rare exact ones
// are read again: a branch for each would keep their loads from overlapping. An exact entry is
// never shorter than a record's codes.

bool needs_second_look(Entry entries[4]) {
  return kCompressed && !all(bvec4(entries[0].is_coded, entries[1].is_coded, entries[2].is_coded,
                                   entries[3].is_coded));
}

// The eight features from 8 * octet on. An exact key has zeros after its elements.
mat2x4 read_key(Entry key, int octet, bool as_record) {
  const int dim = args.keys.plane.dim;
  if (as_record) {
    return mat2x4(decode_record(key_records(), key.data, key.tag, dim, octet, 0),
                  decode_record(key_records(), key.data, key.tag, dim, octet, 1));
  }
  if (key_records().coding >= kTurbo && 8 * octet >= dim) return mat2x4(0);
  if (!kAligned) {
    return mat2x4(read_elements(key.data, entry_type(), dim, 2 * octet),
                  read_elements(key.data, entry_type(), dim, 2 * octet + 1));
  }
  return load_octet(entry_type(), key.data, 8 * octet);
}

// The four elements from 4 * quad on.
vec4 read_value(Entry value, int quad, bool as_record) {
  const int dim = args.keys.plane.dim;
  if (as_record) {
    return decode_record(value_records(), value.data, value.tag, dim, quad >> 1, quad & 1);
  }
  return read_elements(value.data, entry_type(), dim, quad);
}

vec4 add_product(vec4 sum, mat4 matrix, vec4 vector) {
  [[unroll]] for (int i = 0; i < 4; ++i)
    sum = fma(matrix[i], vec4(vector[i]), sum);
  return sum;
}

// One of two vectors, summed with the same one of the lane `span` away, which keeps the other.
vec4 traded(vec4 low, vec4 high, int span) {
  const bool is_high = (thread & span) != 0;
  return (is_high ? high : low) + subgroupShuffleXor(is_high ? low : high, span);
}

void score(int sets) {
  const int lanes = 4 * kThreads / args.partials.step_keys;
  const int set = thread / lanes, lane = thread % lanes;
  Entry entries[4];
  [[unroll]] for (int k = 0; k < 4; ++k)
    entries[k] = key_entries[4 * set + k];
  vec4 dots[kQueries];
  [[unroll]] for (int q = 0; q < kQueries; ++q)
    dots[q] = vec4(0);

  const int octets = set < sets ? ceil_div(args.features, 8) : 0;
  for (int octet = lane; octet < octets; octet += lanes) {
    mat2x4 keys[4];
    [[unroll]] for (int k = 0; k < 4; ++k)
      keys[k] = read_key(entries[k], octet, kCompressed);
    if (needs_second_look(entries)) {
      [[unroll]] for (int k = 0; k < 4; ++k) {
        if (!entries[k].is_coded) keys[k] = read_key(entries[k], octet, false);
      }
    }
    [[unroll]] for (int i = 0; i < 2; ++i) {
      const mat4 by_feature = transpose(mat4(keys[0][i], keys[1][i], keys[2][i], keys[3][i]));
      [[unroll]] for (int q = 0; q < kQueries; ++q) {
        dots[q] = add_product(dots[q], by_feature, columns[(2 * octet + i) * kQueryPitch + q]);
      }
    }
  }
  [[unroll]] for (int q = 0; q < kQueries; q += 4) {
    vec4 sum = traded(traded(dots[q], dots[q + 1], 1), traded(dots[q + 2], dots[q + 3], 1), 2);
    for (int span = 4; span < lanes; span *= 2) sum += subgroupShuffleXor(sum, span);
    if (lane < 4) scores[(q + lane) * kSetPitch + set] = sum;
  }
}

void weigh(int query, int sets, int visible) {
  float largest = top;
  for (int set = thread & 3; set < sets; set += 4) {
    largest = max(largest, largest_of(masked(scores[query * kSetPitch + set], set, visible)));
  }
  const float factor = raise_top(top, largest, 4);
  if ((thread & 3) == 0) factors[query] = factor;

  total *= factor;
  for (int set = thread & 3; set < sets; set += 4) {
    const vec4 weights = weights_of(masked(scores[query * kSetPitch + set], set, visible), top);
    scores[query * kSetPitch + set] = weights;
    total += dot(weights, vec4(1));
  }
}

// Threads form teams, each of which spans a value and takes its turn at the sets.
int value_quads() { return ceil_div(args.keys.plane.dim, 4); }
int teams() { return kThreads / value_quads(); }

void add_values(int sets) {
  [[unroll]] for (int q = 0; q < kQueries; ++q)
    sums[q] *= factors[q];
  const int team = thread / value_quads(), quad = thread % value_quads();
  for (int set = team < teams() ? team : sets; set < sets; set += teams()) {
    Entry entries[4];
    [[unroll]] for (int k = 0; k < 4; ++k)
      entries[k] = value_entries[4 * set + k];
    mat4 values;
    [[unroll]] for (int k = 0; k < 4; ++k)
      values[k] = read_value(entries[k], quad, kCompressed);
    if (needs_second_look(entries)) {
      [[unroll]] for (int k = 0; k < 4; ++k) {
        if (!entries[k].is_coded) values[k] = read_value(entries[k], quad, false);
      }
    }
    [[unroll]] for (int q = 0; q < kQueries; ++q) {
      sums[q] = add_product(sums[q], values, scores[q * kSetPitch + set]);
    }
  }
}

void gather_sums() {
  const int first = thread % value_quads() * kQueryPitch;
  for (int team = 0; team < teams(); ++team) {
    if (thread / value_quads() == team) {
      [[unroll]] for (int q = 0; q < kQueries; ++q) {
        columns[first + q] = team == 0 ? sums[q] : columns[first + q] + sums[q];
      }
    }
    barrier();
  }
}

int64_t partial_index(Tile tile, int query, int split) {
  const int head = row_of(tile, query) * args.group * args.keys.plane.heads + head_of(tile, query);
  return int64_t(head) * args.partials.splits + split;
}

void finish(Tile tile, int split) {
  const bool is_partial = kIsShort || args.partials.sums != kAbsent;
  total = team_sum(total, 4);
  if ((thread & 3) == 0 && thread / 4 < query_count(tile)) {
    factors[thread / 4] = 1 / total;
    if (is_partial) {
      WordPairs(advance(args.partials.scales, partial_index(tile, thread / 4, split), 8)).at[0] =
          floatBitsToUint(vec2(top, total));
    }
  }
  barrier();

  const int dim = args.keys.plane.dim;
  for (int i = thread; i < query_count(tile) * value_quads(); i += kThreads) {
    const int query = i / value_quads(), quad = i % value_quads();
    const vec4 sum = columns[quad * kQueryPitch + query];
    if (is_partial) {
      const int64_t index = partial_index(tile, query, split);
      FloatQuads(advance(args.partials.sums, index, 16 * value_quads())).at[quad] = sum;
      continue;
    }
    for (int col = 4 * quad; col < min(4 * quad + 4, dim); ++col) {
      store_gated(args.result, row_of(tile, query), head_of(tile, query), dim, col,
                  sum[col & 3] * factors[query]);
    }
  }
  barrier();
}

void attend(Tile tile, int split) {
  const int quads = 2 * ceil_div(args.features, 8);
  for (int i = thread; i < kQueries * quads; i += kThreads) {
    columns[i % quads * kQueryPitch + i / quads] = read_query(tile, i / quads, i % quads);
  }
  top = kNoScore;
  total = 0;
  [[unroll]] for (int q = 0; q < kQueries; ++q)
    sums[q] = vec4(0);

  const int step_keys = args.partials.step_keys;
  for (int first = split * step_keys; first < tile.keys;
       first += args.partials.splits * step_keys) {
    const int sets = ceil_div(min(step_keys, tile.keys - first), 4);
    if (thread < 4 * sets) {
      find_entries(tile, first + thread, key_entries[thread], value_entries[thread]);
    }
    barrier();
    score(sets);
    barrier();
    if (thread < 4 * kQueries) weigh(thread / 4, sets, keys_of(tile, thread / 4) - first);
    barrier();
    add_values(sets);
    barrier();
  }
  gather_sums();
  finish(tile, split);
}
