#version 460
// turboquant::RotateQueries, or the same as the operands of turboquant_attend_matrices.comp. A
// thread takes four elements of a query. Latency bounds it.

#include "lib/shader.glsl"

#include "args/turboquant.h"
#include "lib/reduce.glsl"
#include "lib/turboquant.glsl"
#include "lib/vectors.glsl"

ARGUMENTS(RotateArgs);

#include "lib/turboquant_quads.glsl"

layout(constant_id = 2) const bool kAsOperands = false;

// All four loads are on one side of the branch, so that they wait together.
vec4 load_quad(int query) {
  const Address first = element_address(args.q, vector_address(args.q, query), 4 * int(own_quad()));
  vec4 quad;
  if (args.q.type == kF32) {
    [[unroll]] for (int i = 0; i < 4; ++i)
      quad[i] = Floats(advance(first, i * args.q.element_stride, 4)).at[0];
    return quad;
  }
  [[unroll]] for (int i = 0; i < 4; ++i) {
    const uint bits = uint(Shorts(advance(first, i * args.q.element_stride, 2)).at[0]);
    quad[i] = args.q.type == kBF16 ? from_bf16(bits) : from_f16(bits);
  }
  return quad;
}

void store_quad(int64_t vector, vec4 quad) {
  Floats to = Floats(advance(args.rotated, vector * kQuads + own_quad(), 16));
  [[unroll]] for (int i = 0; i < 4; ++i)
    to.at[i] = quad[i];
}

void store_floats(int query, vec4 once, vec4 twice, float sum) {
  store_quad(query, once);
  store_quad(int64_t(args.count) + query, twice);
  if (own_quad() == 0) Floats(advance(args.rotated, args.count, 8 * kDim)).at[query] = sum;
}

// The power of two at or below the query's largest magnitude.
float peak_of(vec4 once, vec4 twice) {
  const vec4 larger = max(abs(once), abs(twice));
  vec4 peak = vec4(max(max(max(larger.x, larger.y), max(larger.z, larger.w)), 1e-30));
  [[unroll]] for (uint bit = 1; bit < kQuads; bit *= 2)
    peak = max(peak, exchange(peak, bit));
  return uintBitsToFloat(floatBitsToUint(peak.x) & kInfinityBits);
}

void store_operands(int query, vec4 once, vec4 twice, float peak) {
  const Address operands = advance(args.rotated, query, 4 * kDim + kOperandTailBytes);
  const uint octet = own_quad() / 2, first_plane = own_quad() % 2 * 4;
  // Signs are staged in slices of 16 bytes, the even ones first.
  const uint among_signs = octet / 16 * 16 + octet % 2 * 8 + octet % 16 / 2;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    const uint pair = packHalf2x16(vec2(once[i], twice[i]) * (kScaledPeak / peak));
    const uint plane = (first_plane + i) * (kDim / 8);
    Shorts(operands).at[plane + octet] = uint16_t(pair);
    Shorts(operands).at[kDim + plane + among_signs] = uint16_t(pair >> 16);
  }
  if (own_quad() == 0) Floats(operands).at[kDim] = peak / kScaledPeak;
}

void main() {
  const int query = group_index() * (kThreads / kQuads) + int(own_vector());
  const vec4 polar_signs = signs_of(kPolar), residual_signs = signs_of(kResidual);
  vec4 once = hadamard(load_quad(min(query, args.count - 1)) * polar_signs);
  vec4 twice = hadamard(once * residual_signs);
  if (kAsOperands) {
    once *= args.packing.high;
    twice *= args.residual_scale;
    const float peak = peak_of(once, twice);
    if (query < args.count) store_operands(query, once, twice, peak);
  } else if (query < args.count) {
    // Of the transform's columns, all but the first add up to zero.
    store_floats(query, once, twice, once.x * residual_signs.x / args.packing.rotation_scale);
  }
}
