// Brings the selector's vectors into the range of f16 by powers of two. That keeps all bits of a
// bf16 that is at least 2^-28 of the largest beside it. Include lib/ranks.glsl first.

#include "lib/octets.glsl"

// The bits of twice the power of two below the largest finite element, or `bound` if that is more.
int raise_bound(int bound, mat2x4 octet) {
  [[unroll]] for (int i = 0; i < 8; ++i) {
    bound = max(bound, int((floatBitsToUint(octet[i / 4][i % 4]) & kInfinityBits) + (1u << 23)));
  }
  return bound;
}

// Dividing by this power of two brings the bound to 2^15.
int exponent_for(int bound) { return max((bound >> 23) - 127 - 15, -126); }

float power_of_two(int exponent) { return intBitsToFloat(exponent + 127 << 23); }

uvec4 halved(mat2x4 octet, int exponent) { return pack_f16(octet * power_of_two(-exponent)); }

// For a row of queries, of which each thread of the workgroup has an octet.
int row_exponent(int type, mat2x4 octet) {
  return type == kF16 ? 0 : exponent_for(int(group_range(0, raise_bound(0, octet)).y));
}
