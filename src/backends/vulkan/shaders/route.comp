#version 460
// Route. A workgroup takes one row, and is bound by latency.

#include "lib/shader.glsl"

layout(constant_id = 1) const int kLogitsEach = 4;

#include "lib/reduce.glsl"
#include "lib/best_experts.glsl"

ARGUMENTS(RouteArgs);

void main() {
  const int row = group_index();
  const int thread = thread_index();
  find_winners(args.logits, row, args.used);

  const float largest = value_of(rank_in(winner(0)));
  const Entry chosen = winner(min(thread, args.used - 1));
  const float weight = thread < args.used ? exp(value_of(rank_in(chosen)) - largest) : 0;
  float share = weight;
  if (args.renormalize == 0) {
    share = 0;
    [[unroll]] for (int i = 0; i < kLogitsEach; ++i) {
      if (own_id(i) < args.logits.cols) share += exp(value_of(own_ranks[i]) - largest);
    }
  }
  const float total = group_sum(share);
  if (thread >= args.used) return;
  Ints(advance(args.ids, row, 4 * args.used)).at[thread] = id_in(chosen);
  Floats(advance(args.weights, row, 4 * args.used)).at[thread] = weight / total;
}
