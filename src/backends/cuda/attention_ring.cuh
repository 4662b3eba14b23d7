// The shared memory through which the operands of Hopper's prefill attention pass.
#pragma once

#include "backends/cuda/attention.cuh"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/wgmma.cuh"

namespace godwit::cuda::tiled_attention {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kSlabPieces = 64 * 8;
inline constexpr uint32_t kAbsent = ~0u;

/// Arrives at the same barrier in the cluster's block `rank`.
__device__ inline void arrive_in_block(Barrier& barrier, int rank) {
  GODWIT_SM90(
      "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(shared_address(&barrier)),
      "r"(rank) : "memory");
}

/// As copy_bulk, to the same place in both blocks of a cluster.
__device__ inline void copy_to_pair(void* to, const void* from, int bytes, Barrier& done) {
  GODWIT_SM90A(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "h"(uint16_t{0b11}) : "memory");
}

/// 64 rows of 16-bit values, in slabs of 64 columns laid out as wgmma::describe says.
template <int kDim>
struct Buffer {
  uint4 slabs[kDim / 64][64][8];

  __device__ uint4* at(uint32_t row, uint32_t piece) {
    return &slabs[piece / 8][row][(piece ^ row) % 8];
  }

  /// Each warp of a warpgroup owns 16 rows of an array [entries, kDim], and its lane i names row
  /// i's entry. Calls visit(piece here, piece there, whether the row is present) for all of them.
  template <class Visit>
  __device__ void for_own_pieces(void* array, uint32_t entry, Visit visit) {
    const uint32_t piece = lane_id() % 8;
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      const uint32_t row = first + lane_id() / 8, its_entry = __shfl_sync(kAllLanes, entry, row);
      uint4* here = at(warp_id() % 4 * 16 + row, piece);
      uint4* there = static_cast<uint4*>(array) + piece + uint64_t{its_entry} * (kDim / 8);
#pragma unroll
      for (int slab = 0; slab < kDim / 64; ++slab) {
        visit(here + slab * kSlabPieces, there + 8 * slab, its_entry != kAbsent);
      }
    }
  }

  /// Absent rows become zeros.
  __device__ void fetch(void* array, uint32_t entry) {
    for_own_pieces(array, entry, [](uint4* here, const uint4* there, bool is_present) {
      copy_or_clear<Reuse::kL2>(here, there, is_present);
    });
  }

  __device__ uint32_t& own_pair(int half, int eighth) {
    uint4* piece = at(warp_id() % 4 * 16 + sum_row(2 * half), eighth);
    return reinterpret_cast<uint32_t*>(piece)[lane_in_group()];
  }
};

enum Side { kKeySide, kValueSide };

/// Each side has a ring. A step's values are used a step after its keys, and wait in one more.
inline constexpr int kKeyBuffers = 2, kBuffers = 5;

template <int kDim>
struct Shared {
  Buffer<kDim> buffers[kBuffers];
  Buffer<kDim> own[2];  ///< a warpgroup's queries, then its gates, and then its outputs
  Barrier filled[kBuffers], drained[kBuffers];

  /// A buffer is filled once `arrivals` are in, and drained once every warp that multiplies has
  /// released it, in all the `partners` of the cluster. A barrier of those must follow.
  __device__ static Shared& open(int arrivals, int partners = 1) {
    extern __shared__ __align__(1024) unsigned char aligned_bytes[];
    auto& shared = *reinterpret_cast<Shared*>(aligned_bytes);
    if (threadIdx.x < kBuffers) {
      shared.filled[threadIdx.x].reset(arrivals);
      shared.drained[threadIdx.x].reset(partners * 2 * kWarpgroup / kWarp);
    }
    return shared;
  }
};

/// A place in one side's ring.
template <int kDim>
class Cursor {
 public:
  __device__ Cursor(Shared<kDim>& shared, Side side) : shared_(&shared), side_(side) {}

  __device__ Buffer<kDim>& buffer() const { return shared_->buffers[index_]; }
  __device__ Barrier& filled() const { return shared_->filled[index_]; }
  __device__ int lap() const { return lap_; }

  __device__ void await_drained() const { shared_->drained[index_].wait(lap_ - 1); }
  __device__ void await_filled() const { filled().wait(lap_); }

  template <int kPartners>
  __device__ void release() {
    __syncwarp();
    if (kPartners == 1 && lane_id() == 0) shared_->drained[index_].arrive();
    if (kPartners > 1 && lane_id() < kPartners)
      arrive_in_block(shared_->drained[index_], lane_id());
    advance();
  }

  __device__ void advance() {
    if (++index_ == (side_ == kKeySide ? kKeyBuffers : kBuffers)) index_ = first(), ++lap_;
  }
  __device__ void advance(uint32_t steps) {
    const uint32_t count = side_ == kKeySide ? kKeyBuffers : kBuffers - kKeyBuffers;
    steps += index_ - first();
    index_ = first() + steps % count, lap_ += steps / count;
  }

 private:
  __device__ int first() const { return side_ == kKeySide ? 0 : kKeyBuffers; }

  Shared<kDim>* shared_;
  Side side_;
  int index_ = first(), lap_ = 0;
};

}  // namespace godwit::cuda::tiled_attention
