#version 460
// The selector's scores for one row on cooperative matrices: four heads of 128, and keys of 16
// bits.
// Mapping:  a workgroup takes 64 keys at a time, and a subgroup one fragment of them. The heads are
//           the first four rows of the other factor.
// Roofline: reading the keys, or latency while they are few.

#include "lib/shader.glsl"

#include "args/selector.h"

const int kGroupRows = 1, kTileBlocks = kMatrixRowBlocks;

#include "lib/matrix_ranks.glsl"

layout(constant_id = 4) const int kQueryType = kF16;

const int kStride = kOctets + 1;  // odd, which spreads vectors over the banks
const int kKeysAtOnce = kThreads / kKeyLanes, kOwnKeys = kTileBlocks / kKeysAtOnce;

shared uvec4 keys[kTileBlocks * kStride], queries[kSide * kStride];
shared float dots[kSide * kTileBlocks];
shared int key_exponents[kTileBlocks];

void rank_tile(int first_block) {
  const int thread = thread_by_subgroup();
  const int head = thread / kOctets % kMatrixHeads, octet = thread % kOctets;
  const mat2x4 query = load_octet(kQueryType, query_address(first_row, head, 0), 8 * octet);
  KeyPart parts[kOwnKeys];
  [[unroll]] for (int i = 0; i < kOwnKeys; ++i)
    parts[i] = fetch_key(key_address(first_block + i * kKeysAtOnce + thread / kKeyLanes));

  const int exponent = row_exponent(kQueryType, query);
  if (thread < kMatrixHeads * kOctets) queries[head * kStride + octet] = halved(query, exponent);
  [[unroll]] for (int i = 0; i < kOwnKeys; ++i) {
    const int key = i * kKeysAtOnce + thread / kKeyLanes, lane = thread % kKeyLanes;
    const int key_exponent = halve_key(parts[i]);
    keys[key * kStride + lane] = parts[i].low;
    keys[key * kStride + kKeyLanes + lane] = parts[i].high;
    if (lane == 0) key_exponents[key] = key_exponent;
  }
  barrier();

  const uint first = gl_SubgroupID * kSide;
  Sums sums = Sums(0);
  [[unroll]] for (int at = 0; at < kOctets; at += kSide / 8) {
    Left left;
    Right right;
    coopMatLoad(left, queries, at, kStride, kByRows);
    coopMatLoad(right, keys, first * kStride + at, kStride, kByColumns);
    sums = coopMatMulAdd(left, right, sums);
  }
  coopMatStore(sums, dots, first, kTileBlocks, kByRows);
  const int key_exponent = key_exponents[thread % kTileBlocks];
  barrier();

  const int block = first_block + thread;
  if (thread >= kTileBlocks) return;
  precise float sum = 0;
  [[unroll]] for (int i = 0; i < kMatrixHeads; ++i)
    sum += positive_part(dots[i * kTileBlocks + thread]);
  uint rank = rank_of_sum(sum, factors_of(exponent), factors_of(key_exponent), block);
  Words(rank_address(first_row, block)).at[0] = rank;
  if (!ranks_octets()) return;
  [[unroll]] for (int step = 1; step < 8; step *= 2)
    rank = max(rank, subgroupShuffleXor(rank, step));
  if (thread % 8 == 0) store_octet_rank(first_row, block, rank);
}
