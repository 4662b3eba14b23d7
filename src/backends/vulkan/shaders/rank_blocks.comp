#version 460
// The selector's scores for any sizes, types and strides. A thread sums each dot in ascending
// order, so both schedules give the reference's bits.
// Mapping:  queries lie in shared memory, four heads to a vector, and keys go straight to registers
//           in pieces of 16 bytes. When decoding, a thread takes one block and fetches several
//           pieces at once. In prefill it takes 4 blocks by 4 rows, and four neighbours share keys.
// Roofline: decoding is bound by reading the keys, and prefill by 32-bit multiply-adds: 64 of them
//           for every four reads of shared memory.

#include "lib/shader.glsl"

#include "args/selector.h"
#include "lib/rounded.glsl"

layout(constant_id = 2) const int kKeyLayout = kF16;
layout(constant_id = 3) const int kSide = 1;       // 1 when decoding, or 4
layout(constant_id = 4) const bool kFused = true;  // whether a product need not be rounded
layout(constant_id = 5) const bool kTf32 = false;
layout(constant_id = 6) const bool kMayBeLong = true;

const int kGroupRows = kSide * kSide;
const int kTileBlocks = kThreads;
const int kPieceCols = kKeyLayout == kF16 || kKeyLayout == kBF16 ? 8 : 4;
const int kPieces = kSide > 1 || kKeyLayout == kAnyKeyLayout ? 1 : 8;  // fetched at once
const int kSlice = kSide > 1 ? 64 : 128;                               // of the queries' dimensions

#include "lib/block_ranks.glsl"

shared vec4 queries[kSlice][kGroupRows | 1];
shared uint octet_ranks[kGroupRows][kTileBlocks / 8];

uint kept_bits = ~0u;
uvec4 pieces[kPieces * kSide];  // [piece][block]
vec4 dots[kSide * kSide];       // [row][block], for four heads
uint ranks[kSide * kSide];      // [row][block]

int row_in_tile(int i) { return i * kSide + thread_index() % kSide; }
int block_in_tile(int i) { return i * (kThreads / kSide) + thread_index() / kSide; }

// Four elements `step` apart, with zeros after the first `count`.
uvec4 load_four(Address first, int type, int step, int count) {
  uvec4 bits;
  if (type == kF32) {
    [[unroll]] for (int i = 0; i < 4; ++i) {
      bits[i] = Words(advance(first, int64_t(step) * min(i, count - 1), 4)).at[0];
    }
  } else {
    [[unroll]] for (int i = 0; i < 4; ++i) {
      const uint stored = uint(Shorts(advance(first, int64_t(step) * min(i, count - 1), 2)).at[0]);
      bits[i] = type == kBF16 ? stored << 16 : floatBitsToUint(from_f16(stored));
    }
  }
  return mix(uvec4(0), bits, lessThan(ivec4(0, 1, 2, 3), ivec4(count)));
}

void stage_queries(int first_head, int first_col) {
  barrier();
  for (int i = thread_index(); i < kGroupRows * kSlice; i += kThreads) {
    const int col = first_col + i % kSlice;
    const Address first = query_address(first_row + i / kSlice, first_head, min(col, args.dim - 1));
    const uvec4 bits = load_four(first, args.q.type, args.head_stride, args.heads - first_head);
    queries[i % kSlice][i / kSlice] = uintBitsToFloat(bits & (col < args.dim ? kept_bits : 0));
  }
  barrier();
}

uvec4 load_piece(Address key, int col) {
  if (kKeyLayout != kAnyKeyLayout) return WordQuads(key).at[min(col, args.dim - 1) / kPieceCols];
  return load_four(advance(key, int64_t(col) * args.keys.step, float_bytes(args.keys.type)),
                   args.keys.type, args.keys.step, args.dim - col);
}

float element_of(uint word, int index) {
  if (kKeyLayout == kF16) return unpackHalf2x16(word)[index];
  if (kKeyLayout == kBF16) return uintBitsToFloat(index == 0 ? word << 16 : word & 0xffff0000u);
  return uintBitsToFloat(word & kept_bits);
}

// Takes the first piece of each block, which starts at `col` of the slice.
void multiply(int col) {
  for (int word = 0; word < 4; ++word) {
    [[unroll]] for (int i = 0; i < kPieceCols / 4; ++i, ++col) {
      [[unroll]] for (int r = 0; r < kSide; ++r) {
        const vec4 query = queries[col][row_in_tile(r)];
        [[unroll]] for (int b = 0; b < kSide; ++b) {
          const vec4 key = vec4(element_of(pieces[b].x, i));
          const vec4 before = dots[r * kSide + b];
          precise const vec4 sum = kFused ? fma(query, key, before) : before + query * key;
          dots[r * kSide + b] = sum;
        }
      }
    }
    [[unroll]] for (int b = 0; b < kSide; ++b)
      pieces[b] = pieces[b].yzwx;
  }
}

void take_dots(Address keys[kSide], int first_head) {
  [[unroll]] for (int i = 0; i < kSide * kSide; ++i)
    dots[i] = vec4(0);
  for (int col = 0; col < args.dim; col += kPieces * kPieceCols) {
    [[unroll]] for (int i = 0; i < kPieces * kSide; ++i) {
      pieces[i] = load_piece(keys[i % kSide], col + i / kSide * kPieceCols);
    }
    if (col % kSlice == 0) stage_queries(first_head, col);
    // Pieces move up as words do, since an index that varies would take them out of registers.
    const int end = kPieces == 1 ? kPieceCols : min(kPieces * kPieceCols, args.dim - col);
    for (int done = 0; done < end; done += kPieceCols) {
      multiply(col % kSlice + done);
      [[unroll]] for (int i = 1; i < kPieces; ++i)
        pieces[i - 1] = pieces[i];
    }
  }
}

// NaN adds nothing to a score, as a negative dot does.
float positive_part(float dot) { return floatBitsToUint(dot) <= kInfinityBits ? dot : 0; }

void store_octet_ranks(int first_block) {
  const int kOctets = kTileBlocks / 8;
  for (int i = thread_index(); i < kGroupRows * kOctets; i += kThreads) {
    octet_ranks[i / kOctets][i % kOctets] = 0;
  }
  barrier();
  [[unroll]] for (int i = 0; i < kSide * kSide; ++i)
    atomicMax(octet_ranks[row_in_tile(i / kSide)][block_in_tile(i % kSide) / 8], ranks[i]);
  barrier();
  for (int i = thread_index(); i < (end_row - first_row) * kOctets; i += kThreads) {
    store_octet_rank(first_row + i / kOctets, first_block + i % kOctets * 8,
                     octet_ranks[i / kOctets][i % kOctets]);
  }
}

void rank_tile(int first_block) {
  if (kTf32 && logical_blocks(args.sight) > 1) kept_bits = 0xffffe000u;
  Address keys[kSide];
  [[unroll]] for (int b = 0; b < kSide; ++b)
    keys[b] = key_address(first_block + block_in_tile(b));
  precise float sums[kSide * kSide];
  [[unroll]] for (int i = 0; i < kSide * kSide; ++i)
    sums[i] = 0;
  for (int head = 0; head < args.heads; head += 4) {
    take_dots(keys, head);
    [[unroll]] for (int i = 0; i < 4 * kSide * kSide; ++i)
      sums[i / 4] += positive_part(dots[i / 4][i % 4]);
  }
  [[unroll]] for (int i = 0; i < kSide * kSide; ++i) {
    const int row = first_row + row_in_tile(i / kSide);
    const int block = first_block + block_in_tile(i % kSide);
    ranks[i] = adjusted_rank(divide(sums[i], square_root(float(args.dim))), block);
    if (row < end_row) Words(rank_address(row, block)).at[0] = ranks[i];
  }
  if (kMayBeLong && ranks_octets()) store_octet_ranks(first_block);
}
