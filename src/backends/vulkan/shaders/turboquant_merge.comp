#version 460
// Adds a query's spans, under one softmax if they have totals, and undoes the rotation. A workgroup
// takes a query, and a thread four elements of a slice of the spans. Latency bounds it.

#include "lib/shader.glsl"

#include "args/turboquant.h"
#include "lib/reduce.glsl"
#include "lib/turboquant.glsl"

ARGUMENTS(MergeArgs);

#include "lib/turboquant_quads.glsl"

layout(constant_id = 2) const bool kSoftmax = true;

const int kSlices = kThreads / kQuads;
const int kTogether = 8;  // spans whose loads wait together

struct Partial {
  vec4 sum;
  float top, total;
};

const Partial kEmpty = Partial(vec4(0), kLowest, 0);

shared Partial slices[kThreads];

Partial load_partial(int64_t index) {
  const vec4 sum = FloatQuads(advance(args.partials.sums, index, 4 * kDim)).at[own_quad()];
  if (!kSoftmax) return Partial(sum, 0, 0);
  const vec2 totals = uintBitsToFloat(WordPairs(advance(args.partials.totals, index, 8)).at[0]);
  return Partial(sum, totals.x, totals.y);
}

void raise_top(inout Partial merged, float top) {
  const float decay = exp(merged.top - top);
  merged = Partial(merged.sum * decay, top, merged.total * decay);
}

void add(inout Partial merged, Partial part) {
  const float weight = exp(part.top - merged.top);
  merged.sum += part.sum * weight;
  merged.total += part.total * weight;
}

Partial merge_slice(int64_t first, int spans) {
  Partial merged = kEmpty;
  [[dont_unroll]] for (int next = int(own_vector()); next < spans; next += kTogether * kSlices) {
    Partial parts[kTogether];
    float top = merged.top;
    [[unroll]] for (int i = 0; i < kTogether; ++i) {
      parts[i] = load_partial(first + min(next + i * kSlices, spans - 1));
      top = max(top, parts[i].top);
    }
    raise_top(merged, top);
    [[unroll]] for (int i = 0; i < kTogether; ++i) {
      if (next + i * kSlices >= spans) parts[i] = kEmpty;
      add(merged, parts[i]);
    }
  }
  return merged;
}

void main() {
  const int query = group_index();
  const int row = int(uint(query) / uint(args.packing.heads * args.sight.group));
  const int spans = count_spans(visible_tokens(args.packing, args.sight, row), args.short_spans);
  const vec4 signs = signs_of(kPolar);
  slices[thread_by_subgroup()] = merge_slice(int64_t(query) * args.spans, spans);
  barrier();

  Partial merged = kEmpty;
  if (own_vector() == 0) {
    [[unroll]] for (int i = 0; i < kSlices; ++i)
      merged.top = max(merged.top, slices[i * kQuads].top);
    [[unroll]] for (int i = 0; i < kSlices; ++i)
      add(merged, slices[i * kQuads + own_quad()]);
  }
  const vec4 quad = hadamard(merged.sum / (kSoftmax && spans > 0 ? merged.total : 1)) * signs;
  if (own_vector() > 0) return;
  [[dont_unroll]] for (int i = 0; i < 4; ++i)
    store(args.y, query, 4 * int(own_quad()) + i, quad[i]);
}
