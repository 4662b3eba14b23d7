// The WinnerWriter of ops/block_search.h, for a workgroup whose `args` are PickBlocksArgs.

layout(constant_id = 2) const int kMode = kListBlocks;

struct Winner {
  uint rank;
  int id;
};

shared Winner winners[2 * kThreads];  // in ascending id
shared int ids_by_rank[2 * kThreads];

// A mask is cleared and then marked by different threads.
layout(buffer_reference, buffer_reference_align = 1) coherent buffer Flag { uint8_t value; };
layout(buffer_reference, buffer_reference_align = 16) coherent buffer SixteenFlags { uvec4 value; };

// Adds zero, as dispatches are flat, lest glslc make a constant of 8 bits, which needs shaderInt8.
void set_flag(int64_t at, bool value) {
  Flag(args.flags + at).value = uint8_t(uint(value) + gl_NumWorkGroups.y - 1);
}

void set_id(int64_t at, int id) { Ints(advance(args.ids, at, 4)).at[0] = id; }

int tail_start(int position) { return (position + 1) / args.sight.ratio * args.sight.ratio; }

void list_blocks(int row, int count) {
  for (int i = thread_index(); i < args.sight.top_k; i += kThreads) {
    const int64_t at = int64_t(row) * args.sight.top_k + i;
    const bool valid = i < count;
    set_id(at, valid ? winners[i].id : 0);
    if (args.flags != kAbsent) set_flag(at, valid);
    if (args.scores == kAbsent) continue;
    Words(advance(args.scores, at, 4)).at[0] =
        valid ? floatBitsToUint(value_of(winners[i].rank)) : kMinusInfinityBits;
  }
}

void clear_flags(int64_t first, int count) {
  const int head = min(count, -int(args.flags + first) & 15);
  const int pieces = (count - head) / 16;
  for (int i = thread_index(); i < pieces; i += kThreads) {
    SixteenFlags(advance(args.flags + first + head, i, 16)).value = uvec4(0);
  }
  if (thread_index() < head) set_flag(first + thread_index(), false);
  if (thread_index() < (count - head) % 16) set_flag(first + count - 1 - thread_index(), false);
}

void mark_tokens(int row, int position, int count) {
  const int ratio = args.sight.ratio;
  const int64_t first = int64_t(row) * args.mask_width;
  const int end = min(min(position + 1, scalar_value(args.total_tokens)), args.mask_width);
  clear_flags(first, args.mask_width);
  memoryBarrierBuffer();
  barrier();
  for (int i = thread_index(); i < (count + 1) * ratio; i += kThreads) {
    const int start = i / ratio < count ? winners[i / ratio].id * ratio : tail_start(position);
    if (start < end && i % ratio < end - start) set_flag(first + start + i % ratio, true);
  }
}

void list_tokens(int row, int position, int count) {
  for (int i = thread_index(); i < count; i += kThreads) {
    const uint rank = winners[i].rank;
    int place = 0;
    for (int other = 0; other < count; ++other) {
      place += int(winners[other].rank < rank + uint(other < i));
    }
    ids_by_rank[place] = winners[i].id;
  }
  barrier();

  const int ratio = args.sight.ratio;
  const int top_k = args.sight.top_k;
  const int tail = tail_start(position);
  const int fillers = min(top_k, logical_blocks(args.sight)) - count;
  const int width = (top_k + 1) * ratio;
  for (int i = thread_index(); i < width; i += kThreads) {
    const int winner = i / ratio - fillers;
    const bool in_tail = i / ratio == top_k;
    const bool valid = in_tail ? i % ratio <= position - tail : winner >= 0 && winner < count;
    const int64_t at = int64_t(row) * width + i;
    set_flag(at, valid);
    set_id(at, valid ? (in_tail ? tail : ids_by_rank[winner] * ratio) + i % ratio : 0);
  }
}

bool writes_ranks() { return kMode == kListTokens || args.scores != kAbsent; }

void write_winners(int row, int position, int count) {
  if (kMode == kListBlocks) list_blocks(row, count);
  if (kMode == kMarkTokens) mark_tokens(row, position, count);
  if (kMode == kListTokens) list_tokens(row, position, count);
}
