// Every file in kernels/ is compiled once for each instruction set, which GODWIT_ISA names.
//
// Only the code between GODWIT_BEGIN_KERNELS and GODWIT_END_KERNELS may use wide instructions, and
// it lives in that set's own namespace. Compiler flags would also widen the inline functions of
// shared headers, and the linker might then keep those copies for the whole program.
#pragma once

#define GODWIT_PRAGMA(text) _Pragma(#text)
#define GODWIT_UNROLL GODWIT_PRAGMA(GCC unroll 16)
#define GODWIT_INLINE inline __attribute__((always_inline))

#ifdef __clang__
#define GODWIT_PUSH_TARGET(features) \
  GODWIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define GODWIT_POP_TARGET GODWIT_PRAGMA(clang attribute pop)
#else
#define GODWIT_PUSH_TARGET(features) \
  GODWIT_PRAGMA(GCC push_options) GODWIT_PRAGMA(GCC target(features))
#define GODWIT_POP_TARGET GODWIT_PRAGMA(GCC pop_options)
#endif

#ifdef GODWIT_ISA_FEATURES
#define GODWIT_BEGIN_KERNELS \
  GODWIT_PUSH_TARGET(GODWIT_ISA_FEATURES) namespace godwit::cpu::GODWIT_ISA {
#define GODWIT_END_KERNELS \
  }                        \
  GODWIT_POP_TARGET
#else
#define GODWIT_BEGIN_KERNELS namespace godwit::cpu::GODWIT_ISA {
#define GODWIT_END_KERNELS }
#endif
