// The vector types. Arithmetic, comparisons and `?:` on them come from the compiler.
#pragma once

#include <cstdint>
#include <cstring>

#include "backends/cpu/simd/target.h"
#include "core/numeric.h"

GODWIT_BEGIN_KERNELS

inline constexpr int kLanes = GODWIT_ISA_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
/// Bit patterns, and quads: four one-byte codes in each lane.
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector>
GODWIT_INLINE Vector load_as(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof(vector));
  return vector;
}

GODWIT_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
GODWIT_INLINE void store(float* to, Floats x) { memcpy(to, &x, sizeof(x)); }
GODWIT_INLINE Floats splat(float x) { return x - Floats{}; }
GODWIT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

GODWIT_END_KERNELS
