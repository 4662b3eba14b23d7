// Warp and block helpers, and the PTX that several kernels share.
#pragma once

#include <cstdint>
#include <numbers>

#include "ops/tensor.h"

/// PTX that older targets lack.
#if __CUDA_ARCH__ >= 900
#define GODWIT_SM90(...) asm volatile(__VA_ARGS__)
#else
#define GODWIT_SM90(...) __trap()
#endif

namespace godwit::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = ~0u;

__device__ inline int lane_id() { return threadIdx.x % kWarp; }
__device__ inline int warp_id() { return threadIdx.x / kWarp; }

/// The first lane's value, which the compiler then knows to be the same in all. What follows from
/// it can stay in the registers that they share. The whole warp calls this.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int uniform_warp() { return uniform(warp_id()); }

/// Waits until every earlier kernel has ended.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// See Launcher.
__device__ inline void await_inputs() {
  let_next_kernel_start();
  await_earlier_kernels();
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Starts moving a range into L2, with `threads` threads of which the caller is number `thread`.
__device__ inline void prefetch(const void* data, int bytes, int thread, int threads) {
  constexpr int kLine = 128;
#pragma unroll 1
  for (int at = thread * kLine; at < bytes; at += threads * kLine) {
    prefetch_line(static_cast<const char*>(data) + at);
  }
}

__device__ inline void prefetch(const void* data, int bytes) {
  prefetch(data, bytes, threadIdx.x, blockDim.x);
}

template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A short kernel's time is its chain of trips to memory, and loads share a trip only if no branch
// lies between them. These have none.

__device__ inline void store_shared_if(bool wanted, void* to, uint4 v) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2,%3,%4,%5};}" ::"r"(
          int{wanted}),
      "r"(shared_address(to)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

/// The address of an f32 or bf16 value.
struct Element {
  const uint16_t* halves;
  bool is_f32;

  __device__ explicit Element(const float* at)
      : halves(reinterpret_cast<const uint16_t*>(at)), is_f32(true) {}
  __device__ Element(const Tensor& x, int row, int col) : is_f32(x.type == DType::kF32) {
    halves = static_cast<const uint16_t*>(x.data) + ((int64_t{row} * x.cols + col) << is_f32);
  }

  __device__ float load() const {
    __builtin_assume(__isGlobal(halves));
    return __uint_as_float(halves[is_f32] << 16 | halves[0] * is_f32);
  }
};

// Arithmetic.

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-fmaxf(x, -80))); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

/// Four instructions. sigmoid() takes ten, the rest of which guard against subnormal numbers.
__device__ inline float quick_sigmoid(float x) {
  x *= -std::numbers::log2e_v<float>;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// What storing in `type` and loading again gives.
__device__ inline float rounded_to(DType type, float x) {
  return type == DType::kBF16 ? float(BFloat16(x)) : x;
}

__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

__device__ inline uint32_t pack_f16(float low, float high) {
  return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

__device__ inline float2 unpack_f16(uint32_t pair) {
  return __half22float2(bits_as<__half2>(pair));
}

__device__ inline uint32_t bf16_to_f16(uint32_t pair) {
  const float2 x = unpack_bf16(pair);
  return saturate_half(x.x).bits | saturate_half(x.y).bits << 16;
}

/// Four neighbouring elements of a row.
struct alignas(16) Quad {
  float v[4];

  __device__ float& operator[](int i) { return v[i]; }
  __device__ float operator[](int i) const { return v[i]; }

  /// this += factor * x
  __device__ void add(float factor, const Quad& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = fmaf(factor, x[i], v[i]);
  }
  __device__ float squares() const { return v[0] * v[0] + v[1] * v[1] + v[2] * v[2] + v[3] * v[3]; }
};

__device__ inline Quad load_quad(const float* data) { return *reinterpret_cast<const Quad*>(data); }

/// For f32 and bf16 tensors whose width is a multiple of 4.
__device__ inline Quad load_quad(const Tensor& x, int row, int col) {
  if (x.type == DType::kF32) return load_quad(x.row<float>(row) + col);
  const uint2 pairs = *reinterpret_cast<const uint2*>(x.row<BFloat16>(row) + col);
  const float2 low = unpack_bf16(pairs.x);
  const float2 high = unpack_bf16(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline void store_quad(BFloat16* to, const Quad& x) {
  *reinterpret_cast<uint2*>(to) = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
}

__device__ inline void store_quad(const Tensor& out, int row, int col, const Quad& x) {
  if (out.type == DType::kF32) {
    *reinterpret_cast<Quad*>(out.row<float>(row) + col) = x;
  } else {
    store_quad(out.row<BFloat16>(row) + col, x);
  }
}

// Reductions. Every thread gets the result, and the order is fixed.

template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T partials[kWarp];
  value = warp_reduce(value, combine);
  if (lane_id() == 0) partials[warp_id()] = value;
  __syncthreads();
  value = partials[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, partials[warp]);
  __syncthreads();
  return value;
}

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

__device__ inline float warp_sum(float value) { return warp_reduce(value, Plus{}); }
__device__ inline float block_sum(float value) { return block_reduce(value, Plus{}); }

__device__ inline float inverse_rms(float sum_of_squares, int count, float epsilon) {
  return rsqrtf(sum_of_squares / float(count) + epsilon);
}

// Asynchronous copies from global to shared memory.

/// Copies 16 bytes, or writes zeros without reading.
__device__ inline void copy_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace godwit::cuda
