// The relay, through which a team's blocks pass each other unpacked keys or values. It is a ring of
// a few steps in device memory, small enough to stay in L2 however long the cache is.
#pragma once

#include "backends/cuda/attention_ring.cuh"

namespace godwit::cuda::tiled_attention {

/// A count that only rises, by which blocks tell each other how far they are.
struct Progress {
  uint32_t count;

  /// Also publishes what the warp has written.
  __device__ void add_after_writes() {
    __syncwarp();
    if (lane_id() == 0)
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(this) : "memory");
  }
  __device__ void add() {
    asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(this) : "memory");
  }
  __device__ uint32_t read() const {
    uint32_t now;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(this) : "memory");
    return now;
  }
};

template <int kDim>
struct Relay {
  /// A step takes about four of the widest to be given back, written again and copied.
  static constexpr uint32_t kSlots = 8 * 256 / kDim;

  /// For each slot, over all its laps. They start at zero.
  struct Counts {
    alignas(128) Progress written[kWarp];  ///< parts of steps
    alignas(128) Progress copied[kWarp];   ///< steps, by each member
  };
  static_assert(kSlots <= kWarp);

  Buffer<kDim> slots[kSlots];
  Counts counts;
};

/// For a warp per relay.
template <int kDim>
__global__ void reset(Relay<kDim>* relays) {
  await_inputs();
  auto& counts = relays[blockIdx.x].counts;
  counts.written[threadIdx.x] = counts.copied[threadIdx.x] = {0};
}

}  // namespace godwit::cuda::tiled_attention
