#pragma once

#include <cub/block/block_scan.cuh>

#include "backends/cuda/device.cuh"

namespace godwit::cuda {

inline constexpr int kSelectThreads = 1024;

struct Cutoff {
  uint32_t key;
  uint32_t wanted;  ///< how much of the weight at `key` is needed to reach the target
  uint32_t found;   ///< how much there is
};

/// The largest key at or above which the items weigh `target` (at least 1) or more; the smallest
/// key if they all weigh less. A block calls it together, and `for_each(visit)` must call
/// `visit(key, weight)` once per item across the block. It takes three passes, however keys crowd.
template <class ForEach>
__device__ Cutoff find_cutoff(uint32_t target, ForEach for_each) {
  constexpr int kDigitBits = 11;
  constexpr int kBins = 1 << kDigitBits;
  static_assert(kBins == 2 * kSelectThreads);
  using Scan = cub::BlockScan<uint32_t, kSelectThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ uint32_t bins[kBins];
  __shared__ Cutoff narrowed;

  Cutoff cutoff{0, target, 0};
#pragma unroll 1
  for (int unknown = 32; unknown > 0; unknown -= kDigitBits) {
    const int shift = max(unknown - kDigitBits, 0);
    const uint32_t unknown_mask = ~0u >> (32 - unknown);
    const int high = kBins - 1 - 2 * threadIdx.x;  // the scan runs from the largest digit down
    bins[high] = bins[high - 1] = 0;
    __syncthreads();
    for_each([&](uint32_t key, uint32_t weight) {
      if ((key & ~unknown_mask) == cutoff.key)
        atomicAdd(&bins[(key & unknown_mask) >> shift], weight);
    });
    __syncthreads();

    const uint32_t weights[2] = {bins[high], bins[high - 1]};
    uint32_t above, total;
    Scan(scan).ExclusiveSum(weights[0] + weights[1], above, total);
    const uint32_t wanted = min(cutoff.wanted, total);
    for (int i = 0; i < 2; above += weights[i++]) {
      if (above < wanted && wanted <= above + weights[i]) {
        narrowed = {cutoff.key | uint32_t(high - i) << shift, wanted - above, weights[i]};
      }
    }
    __syncthreads();
    cutoff = narrowed;
  }
  return cutoff;
}

}  // namespace godwit::cuda
