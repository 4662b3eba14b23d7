#version 460
// Picks the selector's winners from their ranks, and lists them in ascending id without sorting.
// Mapping:  a workgroup keeps the best of a segment of up to 8,192 items, held in registers. What
//           the segments of a longer row keep are the items of the next round. The round in which
//           a row has one segment writes its outputs.
// Roofline: latency. The ranks below every thread's second best cannot win, and the rest spread so
//           well over a histogram that two passes usually find the cutoff.

#include "lib/shader.glsl"

#include "lib/reduce.glsl"
#include "lib/ranks.glsl"
#include "lib/cutoff.glsl"
#include "lib/sight.glsl"

layout(constant_id = 1) const int kQuads = 8;  // of a thread

ARGUMENTS(PickBlocksArgs);

#include "lib/winners.glsl"

// A bit for each of a thread's items: whether it lies above the cutoff's window, and within it.
shared uvec2 item_bits[kThreads];

int first_item(int quad) { return 4 * (quad * kThreads + thread_index()); }

// Leaves the places of the best `top_k` of `count` in the ids of `winners`, ascending.
void pick(Address items, int count) {
  uvec4 ranks[kQuads];
  [[unroll]] for (int i = 0; i < kQuads; ++i) {
    const uvec4 loaded = WordQuads(items).at[min(first_item(i), count - 1) >> 2];
    ranks[i] = mix(uvec4(0), loaded, lessThan(first_item(i) + ivec4(0, 1, 2, 3), ivec4(count)));
  }
  uint best = 0, second = 0;
  [[unroll]] for (int i = 0; i < 4 * kQuads; ++i) {
    second = max(second, min(best, ranks[i / 4][i % 4]));
    best = max(best, ranks[i / 4][i % 4]);
  }
  const uvec2 range = group_range(max(second, 1), best);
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
    winners[place++].id = 32 * word + findLSB(bits);
  }
  barrier();
}

// Leaves the best of one segment of a row's `items` in `winners`, and returns how many there are.
int take_segment(int index, int first, int items) {
  const int64_t row_start = int64_t(index) * args.item_stride * (args.round > 0 ? 2 : 1);
  const Address ranks = advance(args.items, row_start + first, 4);
  const int count = min(items - first, kSegmentItems);
  const int kept = min(count, args.sight.top_k);
  if (count > kept) pick(ranks, count);
  for (int i = thread_index(); i < kept; i += kThreads) {
    const int item = count > kept ? winners[i].id : i;
    const int id = args.round > 0 ? Ints(ranks).at[args.item_stride + item] : first + item;
    winners[i] = Winner(Words(ranks).at[item], id);
  }
  barrier();
  return kept;
}

void keep_for_next_round(int index, int segment, int count) {
  const int64_t first = int64_t(index) * 2 * args.kept_stride + segment * args.sight.top_k;
  Words kept = Words(advance(args.kept, first, 4));
  for (int i = thread_index(); i < count; i += kThreads) {
    kept.at[i] = winners[i].rank;
    kept.at[args.kept_stride + i] = winners[i].id;
  }
}

void main() {
  const int top_k = args.sight.top_k;
  const int index = group_index() / args.across;  // of the row in the workspace
  const int row = args.sight.first_row + index;
  const int position = position_of(args.sight, row);
  int items = candidates_at(args.sight, position);
  if (items == 0 && is_paged(args.sight)) return;
  for (int round = 0; round < args.round; ++round) {
    if (items <= kSegmentItems) return;
    items = items / kSegmentItems * top_k + min(items % kSegmentItems, top_k);
  }
  const int segments = max(ceil_div(items, kSegmentItems), 1);
  for (int segment = group_index() % args.across; segment < segments; segment += args.across) {
    const int count = take_segment(index, segment * kSegmentItems, items);
    if (segments > 1) {
      keep_for_next_round(index, segment, count);
    } else {
      write_winners(row, position, count);
    }
  }
}
