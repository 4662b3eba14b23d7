// Vectors that neighbouring threads hold in registers, four elements each, and their rotations. The
// shader's `args` has a `packing` and the table of `signs`. Include lib/reduce.glsl first.

layout(constant_id = 1) const int kDim = 128;

const int kQuads = kDim / 4;

shared vec4 exchanged[kThreads];

// Which of the workgroup's vectors this thread has a part of, and which part.
uint own_vector() { return uint(thread_by_subgroup()) / kQuads; }
uint own_quad() { return uint(thread_by_subgroup()) % kQuads; }

// Threads whose numbers differ in `bit` swap their quads. Every thread must call it.
vec4 exchange(vec4 quad, uint bit) {
  if (bit < gl_SubgroupSize) return subgroupShuffleXor(quad, bit);
  barrier();
  exchanged[thread_by_subgroup()] = quad;
  barrier();
  return exchanged[thread_by_subgroup() ^ bit];
}

vec4 signs_of(int rotation) {
  Floats signs = Floats(advance(args.signs, rotation * kQuads + own_quad(), 16));
  return vec4(signs.at[0], signs.at[1], signs.at[2], signs.at[3]);
}

// A rotation is the signs and then this. Its inverse is this and then the signs.
vec4 hadamard(vec4 quad) {
  quad = quad.xxzz + quad.yyww * vec4(1, -1, 1, -1);
  quad = quad.xyxy + quad.zwzw * vec4(1, 1, -1, -1);
  [[unroll]] for (uint bit = 1; bit < kQuads; bit *= 2)
    quad = exchange(quad, bit) + quad * ((own_quad() & bit) == 0 ? 1 : -1);
  return quad * args.packing.rotation_scale;
}
