// What the selector's two shaders on cooperative matrices share. They take the same steps in the
// same order, and so give the same bits. The shader declares kGroupRows and kTileBlocks.

#extension GL_EXT_spirv_intrinsics : require

#include "lib/block_ranks.glsl"
#include "lib/halved.glsl"
#include "lib/matrices.glsl"

layout(constant_id = 2) const int kKeyType = kF16;
layout(constant_id = 3) const int kSide = 16;  // of a fragment

const int kOctets = kMatrixDim / 8;
const int kSteps = kMatrixDim / kSide;
const int kKeyLanes = 8;  // read one line of a key together

// This lane's octet in each half of a key.
struct KeyPart {
  uvec4 low, high;
};

KeyPart fetch_key(Address key) {
  const int lane = thread_by_subgroup() % kKeyLanes;
  return KeyPart(ConstWordQuads(key).at[lane], ConstWordQuads(key).at[kKeyLanes + lane]);
}

// Returns the exponent of the power of two that the key was divided by.
int halve_key(inout KeyPart key) {
  if (kKeyType == kF16) return 0;
  const mat2x4 low = eight_halves(kKeyType, key.low), high = eight_halves(kKeyType, key.high);
  int bound = raise_bound(raise_bound(0, low), high);
  [[unroll]] for (int step = 1; step < kKeyLanes; step *= 2)
    bound = max(bound, subgroupShuffleXor(bound, step));
  const int exponent = exponent_for(bound);
  key = KeyPart(halved(low, exponent), halved(high, exponent));
  return exponent;
}

// SPIR-V's NMax. Unlike max(), it gives the other number when one is NaN.
spirv_instruction(set = "GLSL.std.450", id = 80) float larger_number(float a, float b);

// NaN adds nothing to a score, as a negative dot does.
float positive_part(float dot) { return larger_number(dot, 0); }

// Over the root of kMatrixDim, rounded as a CPU divides. The factors are split in two, so that the
// remainder is exact whether or not the device fuses its multiply-adds.
float over_root(float sum) {
  const float kRootHigh = 11.3125, kRootLow = 0.0012083053588867188, kInverse = 0.088388346;
  precise const float guess = sum * kInverse;
  const float high = uintBitsToFloat(floatBitsToUint(guess) & 0xfffff000u);
  precise const float low = guess - high;
  precise const float rest =
      fma(-low, kRootLow, fma(-low, kRootHigh, fma(-high, kRootLow, fma(-high, kRootHigh, sum))));
  precise const float quotient = fma(rest, kInverse, guess);
  return quotient;
}

// A power of two as two factors, since a product of two such may be out of range where a score is
// not.
vec2 factors_of(int exponent) {
  return vec2(power_of_two(exponent >> 1), power_of_two(exponent + 1 >> 1));
}

// The scale comes after the division, whose remainder could otherwise be flushed to zero.
uint rank_of_sum(float sum, vec2 row_factors, vec2 key_factors, int block) {
  precise const vec2 factors = row_factors * key_factors;
  precise const vec2 scaled = vec2(sum, over_root(sum)) * factors.x * factors.y;
  return adjusted_rank(is_finite(scaled.x) ? scaled.y : scaled.x, block);
}
