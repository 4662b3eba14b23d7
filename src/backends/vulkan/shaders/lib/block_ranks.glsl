// What the selector's scoring shaders share. A workgroup takes `kGroupRows` rows, one run at a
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

// Rows have room for whole tiles.
Address rank_address(int row, int block) {
  return advance(ranks_of_blocks(args.sight, args.ranks, row), block, 4);
}

bool ranks_octets() { return candidates > kPickItems; }

void store_octet_rank(int row, int block, uint rank) {
  Words(ranks_of_octets(args.sight, args.ranks, row)).at[block >> 3] = rank;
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
