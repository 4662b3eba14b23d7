// What the selector's two scoring shaders share. A workgroup takes `kGroupRows` rows, one run at a
// time, and every `across`-th tile of `kTileBlocks` blocks that they see. The shader declares those
// two constants, and defines rank_tile().

#include "lib/reduce.glsl"
#include "lib/ranks.glsl"
#include "lib/sight.glsl"

layout(constant_id = 1) const int kPageShift = 0;

ARGUMENTS(RankBlocksArgs);

int first_row, end_row, slot;  // of the run in hand
int candidates;                // of its last row

void rank_tile(int first_block);

// Blocks that no row sees may hold anything, or not exist. The last one stands in for them.
Address key_address(int block) {
  block = min(block, candidates - 1);
  int64_t entry = block;
  if (is_paged(args.sight)) {
    Ints pages = Ints(advance(args.pages, slot, 4 * args.pages_per_slot));
    entry =
        (int64_t(pages.at[block >> kPageShift]) << kPageShift) + (block & (1 << kPageShift) - 1);
  }
  return advance(args.keys.data, entry * args.block_stride, float_bytes(args.keys.type));
}

Address query_address(int row, int head, int col) {
  const int64_t element = int64_t(min(row, end_row - 1)) * args.row_stride +
                          int64_t(head) * args.head_stride + int64_t(col) * args.q.step;
  return advance(args.q.data, element, float_bytes(args.q.type));
}

// NaN adds nothing to a score, as a negative dot does.
float positive_part(float dot) { return floatBitsToUint(dot) <= kInfinityBits ? dot : 0; }

Address rank_address(int row, int block) {
  const int64_t at = int64_t(row - args.sight.first_row) * (args.sight.capacity + 3 & ~3) + block;
  return advance(args.ranks, at, 4);
}

uint adjusted_rank(float score, int block) {
  precise const float adjusted = score - float(block) * 1e-12;
  return rank_of(adjusted);
}

void main() {
  first_row = args.sight.first_row + group_index() / args.across * kGroupRows;
  const int end = min(first_row + kGroupRows, args.sight.first_row + args.rows);
  for (; first_row < end; first_row = end_row) {
    end_row = end;
    slot = 0;
    if (is_paged(args.sight)) {
      slot = paged_row(args.sight, first_row).slot;
      while (kGroupRows > 1 && paged_row(args.sight, end_row - 1).slot != slot) --end_row;
    }
    candidates = candidates_at(args.sight, position_of(args.sight, end_row - 1));
    for (int block = group_index() % args.across * kTileBlocks; block < candidates;
         block += args.across * kTileBlocks) {
      rank_tile(block);
    }
  }
}
