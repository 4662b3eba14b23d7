// What the delta rule's two kernels share.

#include "lib/journal.glsl"
#include "lib/logarithm.glsl"

const float kLengthEpsilon = 1e-6;

float softplus(float x) { return max(x, 0.0) + log1p(exp(-abs(x))); }

// The state's decay, and the share of the error that is written.
vec2 delta_gates(float biased_a, float b, float decay_rate) {
  return vec2(exp(decay_rate * softplus(biased_a)), sigmoid(b));
}
