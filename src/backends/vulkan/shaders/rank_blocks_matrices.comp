#version 460
// The selector's scores for many rows on cooperative matrices: four heads of 128, and keys of 16
// bits. The queries are those of halve_queries.comp.
// Mapping:  a workgroup keeps 128 keys in its subgroups' fragments, and queries pass through shared
//           memory 16 rows at a time. Each head's dots have their own fragments, so the sum over
//           heads goes element by element.
// Roofline: turning sums into ranks takes about as long as the products do.

#include "lib/shader.glsl"

#include "args/selector.h"

layout(constant_id = 5) const int kGroupRows = 128;
const int kTileBlocks = kMatrixTileBlocks;

#include "lib/matrix_ranks.glsl"

layout(constant_id = 4) const int kAcross = 2;  // a subgroup's fragments of blocks

const int kTileRows = 16;
const int kRowLanes = kTileBlocks / kTileRows;  // stage one row of queries
const int kTileQuads = kTileBlocks / 4, kTileOctets = kTileBlocks / 8;
const int kRowOctets = kMatrixHeads * kOctets;

// In pieces of 16 bytes, and padded to spread rows over the banks.
const int kKeyStride = kOctets / 2 + 1, kQueryStride = kOctets + 1, kSumStride = kTileQuads + 2;

shared uvec4 stage[kTileBlocks * kKeyStride];  // half of each key, or queries by [head][row]
shared vec4 tile_sums[kTileRows * kSumStride];
shared ivec4 key_exponents[kTileQuads];
shared vec2 row_factors[2][kTileRows];  // of even and odd tiles of rows

Right keys[kSteps * kAcross];

// A thread for each block moves the data. Wide subgroups leave some threads with only products.
bool moves_data() { return kThreads == kTileBlocks || thread_by_subgroup() < kTileBlocks; }
int fragment_block(int i) { return (int(gl_SubgroupID) * kAcross + i) * kSide; }

// Neighbouring lanes read each of their keys together.
void load_keys(int first_block) {
  const int thread = thread_by_subgroup(), lane = thread % kKeyLanes;
  const uvec2 own = unpackUint2x32(key_address(first_block + thread % kTileBlocks));
  KeyPart parts[kKeyLanes];
  [[unroll]] for (int i = 0; i < kKeyLanes; ++i)
    parts[i] = fetch_key(packUint2x32(subgroupShuffle(own, gl_SubgroupInvocationID - lane + i)));
  int key_exponent;
  [[unroll]] for (int i = 0; i < kKeyLanes; ++i) {
    const int exponent = halve_key(parts[i]);
    if (i == lane) key_exponent = exponent;
  }
  [[unroll]] for (int part = 0; part < 2; ++part) {
    barrier();
    if (moves_data()) {
      [[unroll]] for (int i = 0; i < kKeyLanes; ++i) {
        stage[(thread - lane + i) * kKeyStride + lane] = part == 0 ? parts[i].low : parts[i].high;
      }
      if (part == 0) key_exponents[thread / 4][thread % 4] = key_exponent;
    }
    barrier();
    [[unroll]] for (int i = 0; i < kSteps / 2 * kAcross; ++i) {
      coopMatLoad(keys[part * kSteps / 2 * kAcross + i], stage,
                  fragment_block(i % kAcross) * kKeyStride + i / kAcross * kSide / 8, kKeyStride,
                  kByColumns);
    }
  }
  barrier();
}

// This thread's part of the next tile of rows.
uvec4 next_queries[kRowOctets / kRowLanes];
int next_exponent;

void fetch_queries(int tile_row) {
  const int row = min(tile_row + thread_by_subgroup() / kRowLanes, end_row - 1);
  const Address halves = advance(args.q.data, row, 2 * kHalvedRowSize);
  ConstWordQuads own = ConstWordQuads(halves + uint(thread_by_subgroup()) % kRowLanes * 16);
  [[unroll]] for (int i = 0; i < kRowOctets / kRowLanes; ++i)
    next_queries[i] = own.at[i * kRowLanes];
  next_exponent = ConstInts(halves).at[4 * kRowOctets];
}

void stage_queries(int parity) {
  const int row = thread_by_subgroup() / kRowLanes, lane = thread_by_subgroup() % kRowLanes;
  [[unroll]] for (int first = 0; first < kRowOctets; first += kRowLanes) {
    stage[(first / kOctets * kTileRows + row) * kQueryStride + first % kOctets + lane] =
        next_queries[first / kRowLanes];
  }
  if (lane == 0) row_factors[parity][row] = factors_of(next_exponent);
}

// Leaves the sums of kSide rows in tile_sums.
void multiply(int row) {
  Sums sums[kAcross], dots[kAcross];
  [[unroll]] for (int i = 0; i < kAcross; ++i)
    sums[i] = Sums(0);
  for (int head = 0; head < kMatrixHeads; ++head) {
    [[unroll]] for (int i = 0; i < kAcross; ++i)
      dots[i] = Sums(0);
    [[unroll]] for (int step = 0; step < kSteps; ++step) {
      Left queries;
      coopMatLoad(queries, stage, (head * kTileRows + row) * kQueryStride + step * kSide / 8,
                  kQueryStride, kByRows);
      [[unroll]] for (int i = 0; i < kAcross; ++i) {
        dots[i] = coopMatMulAdd(queries, keys[step * kAcross + i], dots[i]);
      }
    }
    [[unroll]] for (int i = 0; i < kAcross; ++i) {
      [[unroll]] for (int j = 0; j < dots[i].length(); ++j)
        sums[i][j] += positive_part(dots[i][j]);
    }
  }
  [[unroll]] for (int i = 0; i < kAcross; ++i) {
    coopMatStore(sums[i], tile_sums, row * kSumStride + fragment_block(i) / 4, kSumStride, kByRows);
  }
}

// A thread takes an octet of blocks in a row or two.
void store_ranks(int tile_row, int first_block, int parity) {
  const uint thread = thread_by_subgroup(), octet = thread % kTileOctets;
  const int block = first_block + 8 * int(octet);
  [[unroll]] for (int first = 0; first < kTileRows; first += kThreads / kTileOctets) {
    const int row = first + int(thread / kTileOctets);
    uvec4 ranks[2];
    [[unroll]] for (int quad = 0; quad < 2; ++quad) {
      const ivec4 exponents = kKeyType == kF16 ? ivec4(0) : key_exponents[2 * octet + quad];
      const vec4 sums = tile_sums[row * kSumStride + 2 * octet + quad];
      [[unroll]] for (int i = 0; i < 4; ++i) {
        ranks[quad][i] = rank_of_sum(sums[i], row_factors[parity][row], factors_of(exponents[i]),
                                     block + 4 * quad + i);
      }
    }
    if (tile_row + row >= end_row) continue;
    WordQuads to = WordQuads(rank_address(tile_row + row, block));
    to.at[0] = ranks[0];
    to.at[1] = ranks[1];
    const uvec4 best = max(ranks[0], ranks[1]);
    if (!ranks_octets()) continue;
    store_octet_rank(tile_row + row, block, max(max(best.x, best.y), max(best.z, best.w)));
  }
}

void rank_tile(int first_block) {
  load_keys(first_block);
  fetch_queries(first_row);
  for (int tile_row = first_row, parity = 0; tile_row < end_row;
       tile_row += kTileRows, parity ^= 1) {
    if (moves_data()) stage_queries(parity);
    barrier();
    fetch_queries(tile_row + kTileRows);
    [[unroll]] for (int row = 0; row < kTileRows; row += kSide)
      multiply(row);
    barrier();
    store_ranks(tile_row, first_block, parity);
  }
}
