// A workgroup's vectors, which lie end to end in shared memory, and their rotations. The shader's
// `args` has a `packing` and the table of `signs`.

#include "lib/hadamard.glsl"

layout(constant_id = 1) const int kRotatedElements = 512;

shared float elements[kRotatedElements];

HADAMARD(transform, elements)

// The vector that element `i` is of, and its place there.
int vector_of(int i) { return i >> findMSB(args.packing.dim); }
int place_of(int i) { return i & args.packing.dim - 1; }

int first_vector() { return group_index() * vector_of(kRotatedElements); }

// Of `vectors` in all.
int own_elements(int vectors) {
  return min(vectors - first_vector(), vector_of(kRotatedElements)) * args.packing.dim;
}

float sign_for(int rotation, int i) {
  return Floats(args.signs).at[rotation * args.packing.dim + place_of(i)];
}

// A rotation is the signs and then this. Its inverse is this and then the signs.
void hadamard(int count) { transform(count, args.packing.dim, args.packing.rotation_scale); }
