// What the delta rule's two kernels share.

#include "args/recurrent.h"
#include "lib/logarithm.glsl"
#include "lib/optional.glsl"
#include "lib/rows.glsl"

const float kLengthEpsilon = 1e-6;

// The slot whose state a run starts from.
int source_slot(DeltaRule rule, Run run, int run_index) {
  return rule.source_slots == kAbsent ? run.slot : Ints(guarded(rule.source_slots)).at[run_index];
}

float softplus(float x) { return max(x, 0.0) + log1p(exp(-abs(x))); }

// The state's decay, and the share of the error that is written.
vec2 delta_gates(float biased_a, float b, float decay_rate) {
  return vec2(exp(decay_rate * softplus(biased_a)), sigmoid(b));
}
