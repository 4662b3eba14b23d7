// The queries that a workgroup of attention takes, and how it finds their keys and values in any
// type of cache. Declares `args`, constants 1 to 4 and 8 to 14, and main().

#include "lib/attention.glsl"
#include "lib/cache.glsl"
#include "lib/octets.glsl"
#include "lib/records.glsl"
#include "lib/reduce.glsl"
#include "lib/rows.glsl"

STASHED_ARGUMENTS(AttentionArgs);

// Of a cache that is not compressed: f16 or f32.
layout(constant_id = 1) const int kPlaneType = kF16;
// Whether a head is a multiple of eight wide, and so starts on a multiple of 16 bytes.
layout(constant_id = 2) const bool kAligned = true;
// 16 times the coding, plus the bits.
layout(constant_id = 3) const int kKeyFormat = 0;
layout(constant_id = 4) const int kValueFormat = 0;

// A sparse row in decoding has so little work that dividing by these would be most of its code, so
// it knows them as constants. They are 0 for other rows.
layout(constant_id = 8) const int kKnownDim = 0;
layout(constant_id = 9) const int kKnownFeatures = 0;
layout(constant_id = 10) const int kKnownCacheHeads = 0;
layout(constant_id = 11) const int kKnownGroup = 0;
layout(constant_id = 12) const int kKnownTileHeads = 0;
layout(constant_id = 13) const int kKnownStepKeys = 0;
layout(constant_id = 14) const int kKnownBlockTokens = 0;

const bool kIsShort = kKnownDim > 0;
const bool kCompressed = kKeyFormat != 0;

// So few entries of a compressed cache are exact that their type is not worth a pipeline.
int entry_type() { return (kCompressed ? args.keys.fresh.type : kPlaneType) == kF32 ? kF32 : kF16; }

// Consecutive rows of one run, by some of a cache head's query heads. Query i is of row i / heads.
// Each row sees the keys that the last one does, less one for each row between them.
struct Tile {
  int first_row, rows;
  int first_head, heads;
  int cache_head;
  Run run;
  int position;  // of the last row, like the two below
  int selected, keys;
};

// A workgroup's share of the op: a split of the keys, for the tiles from `first_row` to `end_row`.
struct Share {
  int first_row, end_row;
  int cache_head, head_tile;
  int split;
};

// The last rows come first, since they have the most keys.
Share share_of(int index) {
  const int head_tiles = ceil_div(args.group, args.tile_heads);
  Share share;
  share.split = index % args.partials.splits;
  index /= args.partials.splits;
  share.head_tile = index % head_tiles;
  index /= head_tiles;
  share.cache_head = index % args.keys.plane.heads;
  index /= args.keys.plane.heads;
  share.first_row = (ceil_div(args.table.row_count, args.tile_rows) - 1 - index) * args.tile_rows;
  share.end_row = min(share.first_row + args.tile_rows, args.table.row_count);
  return share;
}

// A tile ends with its run, or where the window's edge moves.
Tile tile_at(Share share, int first_row) {
  const Row row = row_at(args.table, first_row);
  Tile tile;
  tile.run = run_at(args.table, row.run);
  tile.run.slot = row.slot;  // the same, but a trip to memory sooner
  tile.first_row = first_row;
  tile.rows = min(share.end_row, tile.run.first_row + tile.run.rows) - first_row;
  if (kCompressed && args.window.span > 0) {
    tile.rows = min(tile.rows, args.window.grain - (row.position & args.window.grain - 1));
  }
  if (kIsShort) tile.rows = 1;
  tile.cache_head = share.cache_head;
  tile.first_head = share.cache_head * args.group + share.head_tile * args.tile_heads;
  tile.heads = min(args.tile_heads, args.group - share.head_tile * args.tile_heads);
  if (kIsShort && args.group % args.tile_heads == 0) tile.heads = args.tile_heads;
  tile.position = row.position + tile.rows - 1;
  tile.selected = selected_keys(args.blocks, tile.position);
  tile.keys = visible_keys(args.blocks, tile.position);
  return tile;
}

int query_count(Tile tile) { return tile.rows * tile.heads; }
int row_of(Tile tile, int query) { return tile.first_row + query / tile.heads; }
int head_of(Tile tile, int query) { return tile.first_head + query % tile.heads; }
int keys_of(Tile tile, int query) { return tile.keys - (tile.rows - 1 - query / tile.heads); }

// Neither a key past the last nor a bad block id leads past the tile's position.
int token_of(Tile tile, int key) {
  uint token = key + tile.position + 1 - tile.keys;
  if (key < tile.selected) {
    const Address ids = advance(args.blocks.ids, tile.first_row, 4 * args.blocks.count);
    token = Words(ids).at[key / args.blocks.tokens] * args.blocks.tokens + key % args.blocks.tokens;
  }
  return int(min(token, tile.position));
}

// One head of a token's key or value: its elements, or a record's codes.
struct Entry {
  Address data;
  uint tag;
  bool is_coded;
};

bool is_record(Entry entry) { return kCompressed && entry.is_coded; }

Entry find_entry(CacheSide side, Tile tile, int token, int64_t index) {
  if (!kCompressed) return Entry(entry_address(side.plane, index), 0, false);
  if (is_exact(args.window, token, tile.position)) {
    const int in_run = token - tile.run.position;
    const Address row = in_run >= 0 ? row_address(side.fresh, tile.run.first_row + in_run)
                                    : kept_address(side, args.window, tile.run.slot, token);
    return Entry(row + tile.cache_head * side.plane.dim * float_bytes(entry_type()), 0, false);
  }
  const RecordPlace place = record_place(side, index);
  return Entry(place.codes, read_tag(side.records, place), true);
}

void find_entries(Tile tile, int key, out Entry key_entry, out Entry value_entry) {
  const int token = token_of(tile, key);
  const int64_t index =
      entry_index(args.keys.plane, args.table, tile.run.slot, tile.cache_head, token);
  key_entry = find_entry(args.keys, tile, token, index);
  value_entry = find_entry(args.values, tile, token, index);
}

// The four elements from 4 * quad on. If rows are not aligned, those from `count` on are zeros.
vec4 read_elements(Address data, int type, int count, int quad) {
  if (kAligned) {
    return type == kF32 ? FloatQuads(data).at[quad] : four_halves(kF16, WordPairs(data).at[quad]);
  }
  vec4 elements = vec4(0);
  for (int i = 4 * quad; i < min(4 * quad + 4, count); ++i) {
    elements[i & 3] = load_element(data, type, i);
  }
  return elements;
}

vec4 read_query(Tile tile, int query, int quad) {
  if (query >= query_count(tile)) return vec4(0);
  const Address row = row_address(args.q, row_of(tile, query));
  return read_elements(row + 4 * head_of(tile, query) * args.features, kF32, args.features, quad);
}

RecordLayout with_format(RecordLayout records, int format) {
  records.coding = format / 16;
  records.bits = format % 16;
  return records;
}

RecordLayout key_records() { return with_format(args.keys.records, kKeyFormat); }
RecordLayout value_records() { return with_format(args.values.records, kValueFormat); }

int thread;

// Works through one split of a tile's keys. The shader defines it.
void attend(Tile tile, int split);

void use_known_shape() {
  args.keys.plane.dim = args.values.plane.dim = kKnownDim;
  args.features = kKnownFeatures;
  args.keys.plane.heads = kKnownCacheHeads;
  args.group = kKnownGroup;
  args.tile_rows = 1;
  args.tile_heads = kKnownTileHeads;
  args.partials.step_keys = kKnownStepKeys;
  args.blocks.tokens = kKnownBlockTokens;
  if (!kCompressed) args.keys.plane.type = args.values.plane.type = kPlaneType;
}

void main() {
  if (kIsShort) use_known_shape();
  thread = thread_by_subgroup();
  const Share share = share_of(group_index());
  // With the test at the top, lavapipe 26 reads one row too many, and follows it to a run.
  int row = share.first_row;
  do {
    const Tile tile = tile_at(share, row);
    if (share.split * args.partials.step_keys < tile.keys) attend(tile, share.split);
    row += tile.rows;
  } while (!kIsShort && row < share.end_row);
}
