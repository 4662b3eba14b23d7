#version 460
// Picks the selector's winners from their ranks, and lists them in ascending id without sorting.
// Mapping:  a workgroup takes a row, and picks among up to 8,192 items that it holds in registers.
//           A longer row first picks its best octets of blocks. Each of those has a block that
//           beats all of the other octets, so only their blocks need be read.
// Roofline: latency. The ranks below every thread's second best cannot win, and the rest spread so
//           well over a histogram that two passes usually find the cutoff.

#include "lib/shader.glsl"

#include "lib/reduce.glsl"
#include "lib/ranks.glsl"
#include "lib/cutoff.glsl"
#include "lib/sight.glsl"

layout(constant_id = 1) const int kQuads = 8;  // of a thread
layout(constant_id = 3) const bool kMayBeLong = true;

ARGUMENTS(PickBlocksArgs);

#include "lib/winners.glsl"

// A bit for each of a thread's items: whether it lies above the cutoff's window, and within it.
shared uvec2 item_bits[kThreads];

// The places of those that won the last pick, ascending.
shared int places[2 * kThreads];

// What one pick chooses among, in ascending id.
struct Items {
  Address ranks;
  int count;
  int first_new;     // the id of the first that does not come from the `winners` of the last pick
  bool from_octets;  // whether each of those stands for its eight blocks
};

// A row with too many octets for one pick carries its winners into the next, in this many places.
const int kCarried = 2 * kThreads;

bool is_carried(Items items, int place) {
  return !items.from_octets && items.first_new > 0 && place < kCarried;
}

// For a place that is not carried.
int id_at(Items items, int place) {
  if (!items.from_octets) return max(items.first_new - kCarried, 0) + place;
  const int octet = place >> 3;
  return (octet < args.sight.top_k ? 8 * winners[octet].id : items.first_new) + (place & 7);
}

int first_item(int quad) { return 4 * (quad * kThreads + thread_index()); }

// An empty place gets a rank of 0, which no item has.
void load_ranks(Items items, out uvec4 ranks[kQuads]) {
  [[unroll]] for (int i = 0; i < kQuads; ++i) {
    const int id = id_at(items, min(first_item(i), items.count - 1 & ~3));
    ranks[i] = WordQuads(advance(items.ranks, id, 4)).at[0];
  }
  const ivec4 left = ivec4(items.count - first_item(0));
  [[unroll]] for (int i = 0; i < kQuads; ++i)
    ranks[i] = mix(uvec4(0), ranks[i], lessThan(4 * kThreads * i + ivec4(0, 1, 2, 3), left));
  if (!is_carried(items, first_item(0))) return;
  [[unroll]] for (int i = 0; i < 4; ++i)
    ranks[0][i] = first_item(0) + i < args.sight.top_k ? winners[first_item(0) + i].rank : 0;
}

// Fills `places` with the best `top_k`, none of which is below `least`, and raises that.
void pick(Items items, inout uint least) {
  uvec4 ranks[kQuads];
  load_ranks(items, ranks);
  uint best = 0, second = 0;
  [[unroll]] for (int i = 0; i < 4 * kQuads; ++i) {
    second = max(second, min(best, ranks[i / 4][i % 4]));
    best = max(best, ranks[i / 4][i % 4]);
  }
  const uvec2 range = group_range(max(second, least), best);
  Cutoff cutoff = open_cutoff(args.sight.top_k, range.x, range.y);
  do {
    // Measured from the top, or a compiler would keep these differences in registers for the tally.
    const uint high = cutoff.low + cutoff.span;
    uint nearest = ~0u;
    [[unroll]] for (int i = 0; i < 4 * kQuads; ++i)
      nearest = min(nearest, high - ranks[i / 4][i % 4]);
    if (nearest <= cutoff.span) {
      [[unroll]] for (int i = 0; i < 4 * kQuads; ++i)
        tally_one(cutoff, ranks[i / 4][i % 4]);
    }
  } while (narrow(cutoff));
  least = cutoff.low;

  uint above = 0, reaching = 0;
  [[unroll]] for (int i = 0; i < 4 * kQuads; ++i) {
    if (ranks[i / 4][i % 4] > cutoff.low + cutoff.span) above |= 1u << i;
    if (ranks[i / 4][i % 4] >= cutoff.low) reaching |= 1u << i;
  }
  item_bits[thread_index()] = uvec2(above, reaching & ~above);
  barrier();

  // A thread goes on with 32 consecutive items, which are one quad of each of eight threads.
  const int word = thread_by_subgroup();
  uvec2 consecutive = uvec2(0);
  [[unroll]] for (int i = 0; i < 8; ++i)
    consecutive |= (item_bits[8 * word % kThreads + i] >> 8 * word / kThreads * 4 & 15) << 4 * i;
  above = consecutive.x;
  uint within = consecutive.y;

  // Among equal ranks the higher ids win.
  uint total;
  const uint before = group_prefix_sum(bitCount(above) | bitCount(within) << 16, total);
  const int losers_left = int(cutoff.found - cutoff.wanted) - int(before >> 16);
  for (int i = 0; i < losers_left && within != 0; ++i) within &= within - 1;
  int place = int(before & 0xffff) + max(-losers_left, 0);
  for (uint bits = above | within; bits != 0; bits &= bits - 1) {
    places[place++] = 32 * word + findLSB(bits);
  }
  barrier();
}

// Makes the `count` items at `places` the winners.
void keep(Items items, int count, bool needs_ranks) {
  Winner kept[2];
  [[unroll]] for (int i = 0; i < 2; ++i) {
    const int place = places[min(i * kThreads + thread_index(), count - 1)];
    kept[i].id = is_carried(items, place) ? winners[place].id : id_at(items, place);
    kept[i].rank = needs_ranks ? Words(advance(items.ranks, kept[i].id, 4)).at[0] : 0;
  }
  barrier();
  [[unroll]] for (int i = 0; i < 2; ++i)
    winners[i * kThreads + thread_index()] = kept[i];
  barrier();
}

// Leaves the best `count` of the row's candidates in `winners`.
void find_winners(int row, int candidates, int count) {
  const Address of_blocks = ranks_of_blocks(args.sight, args.ranks, row);
  const int octets = kMayBeLong && candidates > kPickItems ? candidates >> 3 : 0;
  Items items = Items(of_blocks, candidates, 0, false);
  if (octets > 0) {
    items = Items(ranks_of_octets(args.sight, args.ranks, row), min(octets, kPickItems), 0, false);
  }
  uint least = 1;
  [[dont_unroll]] for (int left = max(octets - kPickItems, 0);;) {
    if (candidates > count) {
      pick(items, least);
    } else {
      places[thread_index()] = thread_index();
      places[kThreads + thread_index()] = kThreads + thread_index();
      barrier();
    }
    const bool is_last = octets == 0 || items.from_octets;
    keep(items, count, is_last ? writes_ranks() : left > 0);
    if (is_last) return;
    if (left == 0) {
      // The unfinished octet has no rank of its own, so it always goes on.
      items = Items(of_blocks, 8 * count + (candidates & 7), 8 * octets, true);
    } else {
      items.first_new = octets - left;
      items.count = min(kCarried + left, kPickItems);
      left -= items.count - kCarried;
    }
  }
}

void main() {
  const int row = args.sight.first_row + group_index();
  const int position = position_of(args.sight, row);
  const int candidates = candidates_at(args.sight, position);
  if (candidates == 0 && is_paged(args.sight)) return;
  const int count = min(candidates, args.sight.top_k);
  if (count > 0) find_winners(row, candidates, count);
  write_winners(row, position, count);
}
