// Hopper's warpgroup matrix instructions, with A in registers and B in shared memory. Four warps
// each give one A fragment and receive the sums that eight mma.m16n8k16 would. On other targets
// they trap.
#pragma once

#include "backends/cuda/mma.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define GODWIT_SM90A(...) asm volatile(__VA_ARGS__)
#else
#define GODWIT_SM90A(...) __trap()
#endif

namespace godwit::cuda::wgmma {

/// Names B: rows of 128 bytes whose 16-byte pieces are swizzled by the row's index modulo 8, in
/// groups of 8 rows that start on multiples of 1024 bytes.
__device__ inline uint64_t describe(const void* first_element) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kGroupStride | 1 << 16 | (shared_address(first_element) & 0x3ffff) >> 4;
}

/// Makes this thread's writes to shared memory visible to later multiplies, given a barrier.
__device__ inline void publish_shared() {
  GODWIT_SM90A("fence.proxy.async.shared::cta;" :: : "memory");
}

/// Must come between writing registers and a multiply that reads them.
__device__ inline void begin() { GODWIT_SM90A("wgmma.fence.sync.aligned;" :: : "memory"); }
__device__ inline void commit() { GODWIT_SM90A("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int kPending>
__device__ void await() {
  GODWIT_SM90A("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving work on a register across the calls above.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

#define GODWIT_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])

#define GODWIT_MULTIPLY(type)                                                              \
  GODWIT_SM90A(                                                                            \
      "{.reg .pred adds; setp.ne.b32 adds, %37, 0;"                                        \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                          \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                           \
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "                 \
      "{%32,%33,%34,%35}, %36, adds, 1, 1, %38;}" : GODWIT_SUMS(0),                        \
      GODWIT_SUMS(1), GODWIT_SUMS(2), GODWIT_SUMS(3), GODWIT_SUMS(4), GODWIT_SUMS(5),      \
      GODWIT_SUMS(6), GODWIT_SUMS(7) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), \
      "r"(int{adds}), "n"(int{kOrientation}))

enum Orientation { kTransposed, kAsStored };

/// Queues sums[0..8) += a b^T for 64 rows and 16 columns of b, or with kAsStored += a b for 16 rows
/// and 64 columns. Unless `adds`, it overwrites the sums.
template <Orientation kOrientation = kTransposed, class T = BFloat16>
__device__ void multiply(Sums* sums, const Fragment& a, uint64_t b, bool adds = true) {
  if constexpr (std::is_same_v<T, Half>) {
    GODWIT_MULTIPLY("f16");
  } else {
    GODWIT_MULTIPLY("bf16");
  }
}
#undef GODWIT_MULTIPLY

/// Names a 16 x 16 B that lies as four 8 x 8 matrices in a row, unswizzled and across first.
__device__ inline uint64_t describe_square(const void* first_element) {
  constexpr uint64_t kStrides = uint64_t{256 >> 4} << 32 | 128 >> 4 << 16;  // down, across
  return kStrides | (shared_address(first_element) & 0x3ffff) >> 4;
}

/// Queues sums[0..2) += a b^T for such a square. Unless `adds`, it overwrites the sums.
__device__ inline void multiply_square(Sums* sums, const Fragment& a, uint64_t b, bool adds) {
  GODWIT_SM90A(
      "{.reg .pred adds; setp.ne.b32 adds, %13, 0;"
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, adds, 1, 1, 0;}" : GODWIT_SUMS(0),
      GODWIT_SUMS(1) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

/// Queues sums[0..8) += a b for f16, with 16 rows and 64 columns of b.
__device__ inline void multiply_f16(Sums* sums, const Fragment& a, uint64_t b) {
  GODWIT_SM90A(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
      "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;" : GODWIT_SUMS(0),
      GODWIT_SUMS(1), GODWIT_SUMS(2), GODWIT_SUMS(3), GODWIT_SUMS(4), GODWIT_SUMS(5),
      GODWIT_SUMS(6), GODWIT_SUMS(7) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

/// The same for sums[0..16) and 128 columns, of which the second 64 start `apart` bytes on.
__device__ inline void multiply_f16(Sums* sums, const Fragment& a, uint64_t b, uint32_t apart) {
  GODWIT_SM90A(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
      "{%64,%65,%66,%67}, %68, 1, 1, 1, 1;" : GODWIT_SUMS(0),
      GODWIT_SUMS(1), GODWIT_SUMS(2), GODWIT_SUMS(3), GODWIT_SUMS(4), GODWIT_SUMS(5),
      GODWIT_SUMS(6), GODWIT_SUMS(7), GODWIT_SUMS(8), GODWIT_SUMS(9), GODWIT_SUMS(10),
      GODWIT_SUMS(11), GODWIT_SUMS(12), GODWIT_SUMS(13), GODWIT_SUMS(14),
      GODWIT_SUMS(15) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
      "l"(b + ((apart / 16 - 1) << 16)));
}

/// Queues sums[0..8) += a b^T for f16, with 64 rows of each in shared memory. Unless `adds`, it
/// overwrites the sums.
__device__ inline void multiply_f16(Sums* sums, uint64_t a, uint64_t b, bool adds) {
  GODWIT_SM90A(
      "{.reg .pred adds; setp.ne.b32 adds, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
      "%32, %33, adds, 1, 1, 0, 0;}" : GODWIT_SUMS(0),
      GODWIT_SUMS(1), GODWIT_SUMS(2), GODWIT_SUMS(3), GODWIT_SUMS(4), GODWIT_SUMS(5),
      GODWIT_SUMS(6), GODWIT_SUMS(7) : "l"(a), "l"(b), "r"(int{adds}));
}

/// A warpgroup gives up registers, or waits for more, until each of its threads has kCount.
template <int kCount>
__device__ void shed_registers() {
  GODWIT_SM90A("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ void claim_registers() {
  GODWIT_SM90A("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

#undef GODWIT_SUMS

}  // namespace godwit::cuda::wgmma
