#version 460
// Sampling's pass over the whole vocabulary. A workgroup masks and penalises one span of a row,
// usually of 256 tokens, and sums it up for sample_draw.comp or sample_logprobs.comp. Latency
// bounds a few rows.

#include "lib/shader.glsl"

#include "lib/optional.glsl"
#include "lib/sampler.glsl"

layout(constant_id = 1) const int kEach = 4;  // tokens of a thread

const uint kInPrompt = 1u << 31;
const Sampler kAsGiven = Sampler(0, 1, 0, 1, 0, 1, 0, 0, 0);

int token_of(int i) {
  return group_index() % args.span_count * args.span_tokens + i * kThreads + thread_index();
}

int nearest_token(int i) { return min(token_of(i), args.logits.cols - 1); }

void penalize(Sampler rules, int index, inout float logits[kEach]) {
  const Row row = row_of(index);
  Words counted = Words(advance(args.counts, row.slot, 4 * args.logits.cols));
  uint counts[kEach];
  [[unroll]] for (int i = 0; i < kEach; ++i)
    counts[i] = counted.at[nearest_token(i)];
  for (int draft = index; draft > 0 && row_of(max(draft - 1, 0)).run == row.run; --draft) {
    const int token = row_of(draft).token;
    [[unroll]] for (int i = 0; i < kEach; ++i)
      counts[i] += uint(token == token_of(i));
  }
  [[unroll]] for (int i = 0; i < kEach; ++i) {
    if (counts[i] == 0 || !is_finite(logits[i])) continue;
    const uint generated = counts[i] & ~kInPrompt;
    precise float logit = logits[i];
    logit = logit > 0 ? logit / rules.repetition_penalty : logit * rules.repetition_penalty;
    if (generated > 0) logit = logit - rules.presence_penalty - generated * rules.frequency_penalty;
    logits[i] = logit;
  }
}

bool allows(int index, int token) {
  if (args.masks == kAbsent) return true;
  Words mask = Words(advance(args.masks, index, 4 * ceil_div(args.logits.cols, 32)));
  return (mask.at[token >> 5] >> (token & 31) & 1) != 0;
}

void main() {
  const int index = group_index() / args.span_count;
  const bool as_given = args.samplers == kAbsent;
  Sampler rules = kAsGiven;
  if (!as_given) rules = Samplers(guarded(args.samplers)).at[index];
  float logits[kEach];
  [[unroll]] for (int i = 0; i < kEach; ++i) {
    logits[i] = Floats(row_address(args.logits, index)).at[nearest_token(i)];
  }
  if (rules.repetition_penalty != 1 || rules.presence_penalty != 0 ||
      rules.frequency_penalty != 0) {
    penalize(rules, index, logits);
  }

  uint ranks[kEach];
  Entry best = kNoEntry;
  [[unroll]] for (int i = 0; i < kEach; ++i) {
    ranks[i] = allows(index, nearest_token(i)) ? rank_of_logit(logits[i]) : kMasked;
    if (!is_finite(logits[i])) ranks[i] = kNotFinite;
    if (token_of(i) >= args.logits.cols) ranks[i] = kMasked;
    if (!as_given) Words(ranks_of(index)).at[token_of(i)] = ranks[i];
    best = max(best, entry_of(ranks[i], token_of(i)));
  }
  best = group_best(best);
  Span span = Span(rank_in(best), id_in(best), 0, -1);

  // With top-k, few tokens will need their chance or their noise.
  if (!is_greedy(rules) && !has_top_k(rules)) {
    const uint64_t stream = hash64(rules.seed, row_of(index).position);
    Entry drawn = kNoEntry;
    [[unroll]] for (int i = 0; i < kEach; ++i) {
      if (ranks[i] == kMasked) continue;
      const float logit = log_chance(rules, ranks[i], span.rank);
      span.mass += exp(logit);
      if (!as_given) drawn = max(drawn, noisy_entry(stream, token_of(i), logit));
    }
    span.mass = group_sum(span.mass);
    span.drawn = id_in(group_best(drawn));
  }
  if (thread_index() == 0) spans_of(index).at[group_index() % args.span_count] = span;
}
