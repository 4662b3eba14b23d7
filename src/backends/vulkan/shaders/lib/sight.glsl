// The BlockSearch of ops/block_search.h: where its rows are, and which blocks compete for them.

#include "args/selector.h"
#include "lib/optional.glsl"
#include "lib/rows.glsl"

int scalar_value(uint64_t scalar) {
  return uint(scalar) == 1 ? int(scalar >> 32) : Ints(guarded(scalar)).at[0];
}

bool is_paged(Sight sight) { return sight.rows != kAbsent; }

Row paged_row(Sight sight, int row) { return Rows(guarded(sight.rows)).at[row]; }

int position_of(Sight sight, int row) {
  if (is_paged(sight)) return paged_row(sight, row).position;
  return clamp(scalar_value(sight.pos_start), 0, 0x7ffffffe - row) + row;
}

int logical_blocks(Sight sight) {
  return clamp(scalar_value(sight.logical_blocks), 0, sight.capacity);
}

int candidates_at(Sight sight, int position) {
  const int visible = min(logical_blocks(sight), (position + 1) / sight.ratio);
  return is_paged(sight) && visible <= sight.top_k ? 0 : visible;
}

uint rank_stride(Sight sight) { return (uint(sight.capacity) + kRankUnit - 1) & ~(kRankUnit - 1); }

uint64_t rank_rows_bytes(Sight sight, uint rows) {
  return uint64_t(rows) * (rank_stride(sight) + rank_stride(sight) / 8) * 4;
}

Address ranks_of_blocks(Sight sight, Address workspace, int row) {
  return workspace + rank_rows_bytes(sight, row - sight.first_row);
}

Address ranks_of_octets(Sight sight, Address workspace, int row) {
  return advance(ranks_of_blocks(sight, workspace, row), rank_stride(sight), 4);
}
