// The ring of shared memory through which attention_prefill_wgmma.cu's operands pass.
#pragma once

#include "backends/cuda/attention.cuh"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/wgmma.cuh"

namespace godwit::cuda::attention_ring {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kBuffers = 5;
inline constexpr int kSlabPieces = 64 * 8;
inline constexpr uint32_t kAbsent = ~0u;

/// Arrives at the same barrier in the cluster's block `rank`.
__device__ inline void arrive_in_block(Barrier& barrier, int rank) {
  GODWIT_SM90(
      "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(shared_address(&barrier)),
      "r"(rank) : "memory");
}

/// Copies to the same place in that block, and counts the bytes into its `done`.
__device__ inline void send_bulk(const void* data, int bytes, int rank, Barrier& done) {
  GODWIT_SM90(
      "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 done, %3, %2;"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [to], [%0], %1, [done];}" ::"r"(shared_address(data)),
      "r"(bytes), "r"(rank), "r"(shared_address(&done)) : "memory");
}

/// Stores to the same places in that block, and counts the bytes into its `done`.
class Partner {
 public:
  __device__ Partner(int rank, Barrier& done) {
    GODWIT_SM90("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(done_) : "r"(shared_address(&done)),
                "r"(rank));
    across_ = done_ - shared_address(&done);
  }

  __device__ void store(const uint4* own, uint4 piece) const {
    GODWIT_SM90(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::
            "r"(shared_address(own) + across_),
        "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w), "r"(done_) : "memory");
  }

 private:
  uint32_t done_ = 0, across_;
};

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

  __device__ Fragment own_square(int index) {
    return load_matrices(at(warp_id() % 4 * 16 + lane_id() % 16, 2 * index + lane_id() / 16));
  }
};

/// Some rows of a buffer, from a multiple of 8 on, as a RecordReader's tile.
template <int kDim, int kRows>
struct Rows {
  Buffer<kDim>& buffer;
  int first;

  __device__ uint4* piece(uint32_t row, uint32_t index) const {
    return buffer.at(row, index) + first * 8;
  }

  /// For the warp that wrote them.
  __device__ void send(int rank, Barrier& done) const {
    wgmma::publish_shared();
    __syncwarp();
    if (lane_id() > 0) return;
#pragma unroll
    for (int slab = 0; slab < kDim / 64; ++slab) {
      send_bulk(piece(0, 8 * slab), kRows * sizeof(buffer.slabs[0][0]), rank, done);
    }
  }
};

template <int kDim>
struct Shared {
  Buffer<kDim> buffers[kBuffers];
  Buffer<kDim> queries[2];
  Barrier filled[kBuffers], drained[kBuffers];
};

/// Two sides take turns at the ring's buffers, which puts each step's keys just ahead of the
/// values of the step before.
enum Side {
  kValueSide,  ///< each warpgroup's queries, and then each step's values
  kKeySide,    ///< each step's keys, and then each warpgroup's gates
};

/// A side's place in the ring. A buffer is drained once every warp that multiplies has released
/// it, in all the blocks of the cluster.
template <int kDim>
struct Cursor {
  Shared<kDim>& shared;
  int index;  ///< at first, the Side
  int lap = 0;

  __device__ Buffer<kDim>& buffer() const { return shared.buffers[index]; }
  __device__ Barrier& filled() const { return shared.filled[index]; }

  __device__ void await_drained() const { shared.drained[index].wait(lap - 1); }
  __device__ void await_filled() const { filled().wait(lap); }

  /// `copy` starts asynchronous copies into buffer().
  template <class Copy>
  __device__ void fill(Copy copy) {
    await_drained();
    copy();
    filled().arrive_after_copies();
    advance();
  }

  template <int kPartners>
  __device__ void release() {
    __syncwarp();
    if (lane_id() < kPartners) arrive_in_block(shared.drained[index], lane_id());
    advance();
  }

  __device__ void advance() {
    index += 2;
    if (index >= kBuffers) index -= kBuffers, ++lap;
  }
};

}  // namespace godwit::cuda::attention_ring
