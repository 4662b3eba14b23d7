#version 460
// The spans of turboquant::Attend, one to a workgroup. All of a span is scored first, a token to a
// thread, so its softmax needs no rescaling, and the weights take the place of the tables.
//
// With four queries of 128, a token's 88 bytes cost 384 lookups in shared memory and about 1,900
// instructions in all. Those bound it, nearly alike, at about twice the time of its bytes.

#include "lib/shader.glsl"

#include "lib/turboquant_span.glsl"

#include "lib/reduce.glsl"
#include "lib/turboquant_keys.glsl"
#include "lib/turboquant_values.glsl"

void main() {
  const Share share = own_share();
  if (share.tokens.w == 0) return;
  tabulate_queries(share);

  vec4 scores[kOwnTokens];
  vec4 top = vec4(kLowest);
  for (int i = 0, token = thread_index(); token < share.tokens.w; ++i, token += kThreads) {
    scores[i] = mix(vec4(kLowest), score(share, token), lessThan(ivec4(token), share.tokens));
    top = max(top, scores[i]);
  }
  // Past these barriers, nothing reads the tables.
  [[unroll]] for (int lane = 0; lane < kQueries; ++lane)
    top[lane] = group_max(top[lane]);

  precise vec4 total = vec4(0);
  for (int i = 0, token = thread_index(); token < share.tokens.w; ++i, token += kThreads) {
    const vec4 weights = exp(scores[i] - top);
    total += mix(vec4(0), weights, lessThan(ivec4(token), share.tokens));
    set_weights(share, token, weights);
  }
  [[unroll]] for (int lane = 0; lane < kQueries; ++lane) {
    const float sum = group_sum(total[lane]);
    if (thread_index() == 0 && lane < share.count) {
      Floats totals = Floats(advance(args.partials.totals, partial_index(share, lane), 8));
      totals.at[0] = top[lane];
      totals.at[1] = sum;
    }
  }
  write_partial_sums(share);
}
