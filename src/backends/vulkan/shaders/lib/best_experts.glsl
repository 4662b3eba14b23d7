// A workgroup of 32 threads or more finds the best of a row of logits, in Route's order. The shader
// defines kLogitsEach, the most that a thread takes, and includes lib/reduce.glsl before this.
//
// Ranking every pair would take long, and so would drawing the largest again and again. But of 32
// sets' leaders, the k-th best is a bound that at least k logits reach, and seldom many more. Only
// those are ranked.

#include "args/route.h"
#include "lib/ranks.glsl"

shared uint leaders[kMostUsed];
shared uint bound;
shared uvec2 finalists[kThreads * kLogitsEach];
shared int finalist_count;
shared uvec2 winners[kMostUsed];

uint own_ranks[kLogitsEach];  // 0 past the last

int own_id(int i) { return i * kThreads + thread_index(); }

void find_bound(int used) {
  const int thread = thread_index();
  if (thread < kMostUsed) leaders[thread] = 0;
  if (thread == 0) {
    bound = ~0u;
    finalist_count = 0;
  }
  barrier();
  uint best = 0;
  [[unroll]] for (int i = 0; i < kLogitsEach; ++i)
    best = max(best, own_ranks[i]);
  atomicMax(leaders[gl_LocalInvocationIndex % kMostUsed], best);
  barrier();
  if (thread < kMostUsed) {
    int place = 0;
    [[unroll]] for (int i = 0; i < kMostUsed; ++i)
      place += int(leaders[i] > leaders[thread]);
    if (place < used) atomicMin(bound, leaders[thread]);
  }
  barrier();
}

void find_winners(Matrix logits, int row, int used) {
  ConstFloats values = ConstFloats(advance(logits.data, row, 4 * logits.cols));
  [[unroll]] for (int i = 0; i < kLogitsEach; ++i) {
    const uint rank = rank_of(values.at[min(own_id(i), logits.cols - 1)]);
    own_ranks[i] = own_id(i) < logits.cols ? rank : 0;
  }
  find_bound(used);
  [[unroll]] for (int i = 0; i < kLogitsEach; ++i) {
    if (own_ranks[i] < bound || own_id(i) >= logits.cols) continue;
    finalists[atomicAdd(finalist_count, 1)] = unpackUint2x32(entry_of(own_ranks[i], own_id(i)));
  }
  barrier();
  [[dont_unroll]] for (int own = thread_index(); own < finalist_count; own += kThreads) {
    int place = 0;
    [[dont_unroll]] for (int i = 0; i < finalist_count; ++i)
      place += int(packUint2x32(finalists[i]) > packUint2x32(finalists[own]));
    if (place < used) winners[place] = finalists[own];
  }
  barrier();
}

Entry winner(int place) { return packUint2x32(winners[place]); }
