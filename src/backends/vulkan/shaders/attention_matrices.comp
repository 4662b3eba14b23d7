#version 460
// Prefill attention on cooperative matrices, in f16 with f32 sums, dense or sparse.
//
// Mapping:  a workgroup takes 16 to 64 queries that see the same keys, and an online softmax walks
//           those in steps of 64. A step's keys, and then its values, are gathered or decoded into
//           shared memory in slabs of 64 columns. A subgroup owns one strip of matrices: some of
//           the step's keys, and then some of each slab's columns, for every query.
// Sync:     two barriers for a slab, which is loaded while the last is multiplied. A matrix's
//           layout is opaque, so scores reach the softmax through the slab's memory.
// Roofline: each element that is gathered meets 64 queries at most, so the L2 cache and shared
//           memory bound it, well before the matrix units.

#include "lib/shader.glsl"

#include "lib/attention_tile.glsl"
#include "lib/matrices.glsl"
#include "lib/online_softmax.glsl"

layout(constant_id = 5) const int kQueries = 16;
layout(constant_id = 6) const int kSlabs = 4;
// Of a matrix. There are kSlab / kSide subgroups.
layout(constant_id = 7) const int kSide = 16;

const int kDim = kSlabs * kSlab;
const int kBands = kQueries / kSide;
const int kSlabOctets = kSlab / 8;
// In units of 16 bytes. Odd pitches spread the lanes over the banks.
const int kQueryPitch = kSlabs * kSlabOctets + 1;
const int kHalfPitch = kSlabOctets + 1;
const int kFloatPitch = kSlab / 4 + 1;
const int kHalvesSize = kSlab * kHalfPitch, kFloatsSize = kQueries * kFloatPitch;

shared uvec4 queries[kQueries * kQueryPitch];
// f16 [key][column], or f32 [query][key or column].
shared uvec4 slab[kHalvesSize > kFloatsSize ? kHalvesSize : kFloatsSize];
shared uvec4 weights[kQueries * kHalfPitch];
// The step's keys, and then its values.
shared Entry entries[kSlab];
// What each query's sums must be multiplied by.
shared vec4 factors[kQueries / 4];

// This many lanes keep each query's softmax: a power of two, with at least an octet each.
const int kMostLanes = kThreads / kQueries;
const int kLanes = kMostLanes >= 8 ? 8 : kMostLanes >= 4 ? 4 : kMostLanes >= 2 ? 2 : 1;
float top, total;

Sums sums[kSlabs][kBands];

// A thread's pieces of a slab are the same octet of several entries, as they are stored.
const int kPieces = kSlab * kSlabOctets / kThreads, kKeysAtOnce = kThreads / kSlabOctets;
uvec4 pieces[kPieces];

int key_of_piece(int piece) { return thread / kSlabOctets + piece * kKeysAtOnce; }

void fetch_slab(RecordLayout records, int index) {
  const int octet = index * kSlabOctets + thread % kSlabOctets;
  [[unroll]] for (int i = 0; i < kPieces; ++i) {
    const Entry entry = entries[key_of_piece(i)];
    pieces[i] = is_record(entry) ? octet_codes(records, entry.data, kDim, octet)
                                 : WordQuads(entry.data).at[octet];
  }
}

// Shares the slab that was fetched last, and starts to fetch the next.
void fill_slab(RecordLayout records, int index) {
  const int column = thread % kSlabOctets, octet = index * kSlabOctets + column;
  [[unroll]] for (int i = 0; i < kPieces; ++i) {
    const Entry entry = entries[key_of_piece(i)];
    if (!is_record(entry)) continue;
    pieces[i] = pack_f16(mat2x4(decode_codes(records, pieces[i], entry.tag, kDim, octet, 0),
                                decode_codes(records, pieces[i], entry.tag, kDim, octet, 1)));
  }
  barrier();
  [[unroll]] for (int i = 0; i < kPieces; ++i)
    slab[key_of_piece(i) * kHalfPitch + column] = pieces[i];
  if (index + 1 < kSlabs) fetch_slab(records, index + 1);
  barrier();
}

// Makes this subgroup's strip of sums visible to all, in the slab.
void publish(Sums strip[kBands]) {
  barrier();
  [[unroll]] for (int band = 0; band < kBands; ++band) {
    coopMatStore(strip[band], slab, band * kSide * kFloatPitch + gl_SubgroupID * kSide / 4,
                 kFloatPitch, kByRows);
  }
  barrier();
}

// Ends by fetching the first slab of values, of which this thread may have found one.
void score(Entry value) {
  Sums dots[kBands];
  [[unroll]] for (int band = 0; band < kBands; ++band)
    dots[band] = Sums(0);
  fetch_slab(key_records(), 0);
  [[unroll]] for (int index = 0; index < kSlabs; ++index) {
    fill_slab(key_records(), index);
    for (int octet = 0; octet < kSlabOctets; octet += kSide / 8) {
      Right keys;
      coopMatLoad(keys, slab, gl_SubgroupID * kSide * kHalfPitch + octet, kHalfPitch, kByColumns);
      [[unroll]] for (int band = 0; band < kBands; ++band) {
        Left q;
        coopMatLoad(q, queries, band * kSide * kQueryPitch + index * kSlabOctets + octet,
                    kQueryPitch, kByRows);
        dots[band] = coopMatMulAdd(q, keys, dots[band]);
      }
    }
  }
  if (thread < kSlab) entries[thread] = value;
  publish(dots);
  fetch_slab(value_records(), 0);
}

vec4 published(int query, int quad) { return uintBitsToFloat(slab[query * kFloatPitch + quad]); }

void weigh(int query, int visible) {
  const int kOctets = kSlabOctets / kLanes;
  const int first = thread % kLanes * kOctets;
  vec4 scores[2 * kOctets];
  float largest = top;
  [[unroll]] for (int i = 0; i < 2 * kOctets; ++i) {
    scores[i] = masked(published(query, 2 * first + i), 2 * first + i, visible);
    largest = max(largest, largest_of(scores[i]));
  }
  const float factor = raise_top(top, largest, kLanes);
  if (first == 0) factors[query / 4][query % 4] = factor;

  total *= factor;
  [[unroll]] for (int i = 0; i < kOctets; ++i) {
    const mat2x4 octet = mat2x4(weights_of(scores[2 * i], top), weights_of(scores[2 * i + 1], top));
    weights[query * kHalfPitch + first + i] = pack_f16(octet);
    total += dot(octet[0] + octet[1], vec4(1));
  }
}

void scale_sums() {
  [[unroll]] for (int band = 0; band < kBands; ++band) {
    Sums by_query;  // a stride of 0 makes every column the same
    coopMatLoad(by_query, factors, band * kSide / 4, 0, kByColumns);
    [[unroll]] for (int index = 0; index < kSlabs; ++index) {
      sums[index][band] = sums[index][band] * by_query;
    }
  }
}

void add_values() {
  scale_sums();
  [[unroll]] for (int index = 0; index < kSlabs; ++index) {
    fill_slab(value_records(), index);
    for (int key = 0; key < kSlab; key += kSide) {
      Right values;
      coopMatLoad(values, slab, key * kHalfPitch + gl_SubgroupID * kSide / 8, kHalfPitch, kByRows);
      [[unroll]] for (int band = 0; band < kBands; ++band) {
        Left shares;
        coopMatLoad(shares, weights, band * kSide * kHalfPitch + key / 8, kHalfPitch, kByRows);
        sums[index][band] = coopMatMulAdd(shares, values, sums[index][band]);
      }
    }
  }
}

void finish(Tile tile) {
  total = team_sum(total, kLanes);
  const int own = thread / kLanes;
  if (thread % kLanes == 0 && own < kQueries) factors[own / 4][own % 4] = 1 / total;
  [[unroll]] for (int index = 0; index < kSlabs; ++index) {
    publish(sums[index]);
    for (int i = thread; i < query_count(tile) * kSlab; i += kThreads) {
      const int query = i / kSlab, col = i % kSlab;
      store_gated(args.result, row_of(tile, query), head_of(tile, query), kDim, index * kSlab + col,
                  published(query, col / 4)[col % 4] * factors[query / 4][query % 4]);
    }
  }
}

vec4 saturated(vec4 x) {
  return mix(x, sign(x) * kLargestHalf, greaterThan(abs(x), vec4(kLargestHalf)));
}

void attend(Tile tile, int split) {
  const int kOctets = kSlabs * kSlabOctets;
  for (int i = thread; i < kQueries * kOctets; i += kThreads) {
    const int query = i / kOctets, octet = i % kOctets;
    queries[query * kQueryPitch + octet] =
        pack_f16(mat2x4(saturated(read_query(tile, query, 2 * octet)),
                        saturated(read_query(tile, query, 2 * octet + 1))));
  }
  top = kNoScore;
  total = 0;
  [[unroll]] for (int i = 0; i < kSlabs * kBands; ++i)
    sums[i / kBands][i % kBands] = Sums(0);

  for (int first = 0; first < tile.keys; first += kSlab) {
    Entry value;
    if (thread < kSlab) find_entries(tile, first + thread, entries[thread], value);
    barrier();
    score(value);
    if (thread < kLanes * kQueries) weigh(thread / kLanes, keys_of(tile, thread / kLanes) - first);
    barrier();
    add_values();
  }
  finish(tile);
}
