// Hopper's thread block clusters, transaction barriers and bulk copies. A kernel may use them only
// where Queue::clusters is set; on older targets they trap.
#pragma once

#include "backends/cuda/device.cuh"

namespace godwit::cuda {

/// Every thread of the cluster arrives, then waits. Writes before the arrival are then visible.
__device__ inline void cluster_arrive() { GODWIT_SM90("barrier.cluster.arrive;" :: : "memory"); }
__device__ inline void cluster_wait() { GODWIT_SM90("barrier.cluster.wait;" :: : "memory"); }

/// A cheaper arrival, which makes only Barrier::reset visible.
__device__ inline void cluster_arrive_relaxed() {
  GODWIT_SM90("barrier.cluster.arrive.relaxed;" :: : "memory");
}

__device__ inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

/// A barrier in shared memory whose phase ends once its arrivals and its expected bytes are in.
struct alignas(8) Barrier {
  uint64_t state;

  /// One thread calls this, and a block or cluster barrier follows.
  __device__ void reset(int arrivals) {
    GODWIT_SM90("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                    shared_address(this)),
                "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    GODWIT_SM90("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    GODWIT_SM90("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                "r"(bytes) : "memory");
  }
  /// Arrives once this thread's calls of copy_async so far have landed.
  __device__ void arrive_after_copies() {
    GODWIT_SM90(
        "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  /// Waits for the end of phase number `phase`, counted from 0, which is the current or the last.
  __device__ void wait(int phase) {
    GODWIT_SM90(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::
            "r"(shared_address(this)),
        "r"(phase & 1) : "memory");
  }
};

/// Copies from global to shared memory, and counts the bytes into `done`. Both addresses and the
/// size are multiples of 16.
__device__ inline void copy_bulk(void* to, const void* from, int bytes, Barrier& done) {
  GODWIT_SM90(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

/// The same for the box at (row, col) of a tensor that map_tensor() has described.
__device__ inline void copy_box(void* to, const void* map, int row, int col, Barrier& done) {
  GODWIT_SM90(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(map), "r"(col), "r"(row), "r"(shared_address(&done)) : "memory");
}

/// Writes to the same place in the cluster's block `rank`, and counts the bytes into that block's
/// `done`. Unlike a cluster barrier, it does not wait for the thread's earlier writes.
__device__ inline void send(float* to, int rank, float value, Barrier& done) {
  GODWIT_SM90(
      "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %1;"
      "mapa.shared::cluster.u32 done, %3, %1;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %2, [done];}" ::"r"(
          shared_address(to)),
      "r"(rank), "f"(value), "r"(shared_address(&done)) : "memory");
}

}  // namespace godwit::cuda
