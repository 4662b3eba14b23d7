#version 460
// The logprobs of one row, from its spans as they were given. A thread holds the leaders of a few
// spans. When the best of all is taken, the workgroup looks for its span's next. Latency bounds it:
// two reductions for each place.

#include "lib/shader.glsl"

#include "lib/sampler.glsl"

layout(constant_id = 1) const int kLikeliest = 20;

const int kSpansEach = kMostSpans / kThreads;

void main() {
  const int index = group_index();
  const int drawn = Ints(args.tokens).at[index];
  if (drawn == kBadLogits) return;
  Floats logits = Floats(row_address(args.logits, index));

  Entry leaders[kSpansEach];
  float masses[kSpansEach];
  Entry best = kNoEntry;
  [[unroll]] for (int i = 0; i < kSpansEach; ++i) {
    const Span span = span_at(index, i * kThreads + thread_index());
    leaders[i] = entry_of(span.rank, span.leader);
    masses[i] = span.mass;
    best = max(best, leaders[i]);
  }
  best = group_best(best);
  const float largest = value_of(rank_in(best));
  float total = 0;
  [[unroll]] for (int i = 0; i < kSpansEach; ++i) {
    if (leaders[i] != kNoEntry) total += masses[i] * exp(value_of(rank_in(leaders[i])) - largest);
  }
  const float spread = log1p(group_sum(total) - 1);

  // A Logprobs: that of the drawn token, then pairs of a token and its own.
  Words words = Words(advance(args.logprobs, index, 4 + 8 * kLikeliest));
  precise const float of_drawn = logits.at[drawn] - largest - spread;
  if (thread_index() == 0) words.at[0] = floatBitsToUint(of_drawn);
  for (int place = 0; place < kLikeliest; ++place) {
    precise const float logprob = value_of(rank_in(best)) - largest - spread;
    if (thread_index() == 0) {
      words.at[1 + 2 * place] = id_in(best);
      words.at[2 + 2 * place] = best == kNoEntry ? kMinusInfinityBits : floatBitsToUint(logprob);
    }
    const int first = max(id_in(best), 0) / args.span_tokens * args.span_tokens;
    const int end = min(first + args.span_tokens, args.logits.cols);
    Entry next = kNoEntry;
    for (int token = first + thread_index(); token < end; token += kThreads) {
      const Entry entry = entry_of(rank_of_logit(logits.at[token]), token);
      if (entry < best) next = max(next, entry);
    }
    next = group_best(next);
    Entry own = kNoEntry;
    [[unroll]] for (int i = 0; i < kSpansEach; ++i) {
      if (leaders[i] == best) leaders[i] = next;
      own = max(own, leaders[i]);
    }
    best = group_best(own);
  }
}
