#version 460
// Adds a query's spans, under one softmax if they have totals, and undoes the rotation. A workgroup
// takes a query, and a thread four elements of a slice of the spans. Latency bounds it.

#include "lib/shader.glsl"

#include "args/turboquant.h"
#include "lib/reduce.glsl"
#include "lib/turboquant.glsl"

ARGUMENTS(MergeArgs);

#include "lib/turboquant_rotation.glsl"

const int kTogether = 8;  // spans whose loads wait together

shared vec4 slices[kThreads];

void main() {
  const int dim = kRotatedElements;
  const int query = group_index();
  const int row = query / (args.packing.heads * args.sight.group);
  const int visible = visible_tokens(args.packing, args.sight, row);
  const int spans = visible == 0 ? 0 : (visible - 1) / kSpanTokens + 1;
  const int64_t first = int64_t(query) * args.spans;
  Floats totals = Floats(advance(args.partials.totals, first, 8));
  const bool is_softmax = args.partials.totals != kAbsent && spans > 0;

  float top = -3e38;
  float total = 1;
  if (is_softmax) {
    for (int span = thread_index(); span < spans; span += kThreads) {
      top = max(top, totals.at[2 * span]);
    }
    top = group_max(top);
    total = 0;
    for (int span = thread_index(); span < spans; span += kThreads) {
      total += totals.at[2 * span + 1] * exp(totals.at[2 * span] - top);
    }
    total = group_sum(total);
  }

  const int quads = dim / 4;
  vec4 sum = vec4(0);
  for (int next = thread_index() / quads; next < spans; next += kTogether * kThreads / quads) {
    vec4 parts[kTogether];
    float tops[kTogether];
    [[unroll]] for (int i = 0; i < kTogether; ++i) {
      const int span = min(next + i * kThreads / quads, spans - 1);
      parts[i] = ConstFloatQuads(advance(args.partials.sums, first + span, 4 * dim))
                     .at[thread_index() % quads];
      tops[i] = is_softmax ? totals.at[2 * span] : top;
    }
    [[unroll]] for (int i = 0; i < kTogether; ++i) {
      if (next + i * kThreads / quads < spans) sum += parts[i] * exp(tops[i] - top);
    }
  }
  slices[thread_index()] = sum;
  barrier();
  for (int j = thread_index(); j < dim; j += kThreads) {
    float element = 0;
    for (int thread = j / 4; thread < kThreads; thread += quads) element += slices[thread][j % 4];
    elements[j] = element / total;
  }
  hadamard(dim);
  for (int j = thread_index(); j < dim; j += kThreads) {
    store(args.y, query, j, elements[j] * sign_for(kPolar, j));
  }
}
