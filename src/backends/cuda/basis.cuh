// A head in a warp's registers, on its way into or out of a compressed cache's basis. It rounds
// exactly as kv::HeadCoder does, provided that the file is built without fused multiply-adds.
#pragma once

#include "backends/cuda/device.cuh"
#include "formats/kv_encoder.h"
#include "ops/attention_ops.h"

namespace godwit::cuda {

/// A lane holds every 32nd column.
template <int kDim>
struct Head {
  static constexpr int kSlots = kDim / kWarp;

  float slots[kSlots];

  __device__ explicit Head(float everywhere) {
    for_each([&](float& x, int) { x = everywhere; });
  }
  template <class T>
  __device__ explicit Head(const T* from) {
    for_each([&](float& x, int col) { x = float(from[col]); });
  }

  template <class T>
  __device__ void store(T* to) {
    for_each([&](float& x, int col) { to[col] = T(x); });
  }

  /// Calls visit(element, column).
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) visit(slots[i], i * kWarp + lane_id());
  }

  template <class Combine>
  __device__ Head with(const Head& other, Combine combine) const {
    Head result = *this;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) result.slots[i] = combine(slots[i], other.slots[i]);
    return result;
  }
  __device__ Head times(const Head& other) const {
    return with(other, [](float a, float b) { return a * b; });
  }

  __device__ float sum() const {
    float part = 0;
#pragma unroll
    for (const float x : slots) part += x;
    return warp_sum(part);
  }

  __device__ void reflect(const Head& mirror) {
    const float along = times(mirror).sum();
    *this = with(mirror, [&](float x, float m) { return x - along * m; });
  }

  /// Orthonormal.
  __device__ void hadamard() {
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) {
      const float sign = lane_id() & bit ? -1 : 1;
      for_each([&](float& x, int) { x = fmaf(x, sign, __shfl_xor_sync(kAllLanes, x, bit)); });
    }
#pragma unroll
    for (int bit = 1; bit < kSlots; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        if (i & bit) continue;
        const float first = slots[i], second = slots[i | bit];
        slots[i] = first + second;
        slots[i | bit] = first - second;
      }
    }
    for_each([](float& x, int) { x = __fmul_rn(x, 1 / sqrtf(kDim)); });
  }
};

/// What a sum of values is multiplied by, after its Hadamard transform.
template <int kDim>
__device__ Head<kDim> restoring_factors(const Codec& codec, int cache_head) {
  Head<kDim> factors(kv::Basis<const float>(codec.basis, cache_head, kDim).value_factors);
  factors.for_each([](float& x, int) { x = __fdividef(1, x); });
  return factors;
}

/// `query` counts through the rows' heads.
template <int kDim>
__device__ Head<kDim> gated(const Head<kDim>& factors, const Tensor& gate, int64_t query) {
  return factors.with(Head<kDim>(gate.row<BFloat16>(0) + (2 * query + 1) * kDim),
                      [](float factor, float x) { return factor * sigmoid(x); });
}

/// Moves a row's f16 key and value to the window's ring, if a later step may read them there.
class EntryKeeper {
 public:
  __device__ EntryKeeper(const LeaveCodec& op, int r) : exact_(op.exact), fresh_row_(r) {
    const Window& window = op.exact.window;
    const Row& row = op.table.rows[r];
    const Run& run = op.table.runs[row.run];
    const bool is_kept =
        row.position < window.first || row.position >= run.position + run.rows - window.ring;
    kept_row_ = is_kept ? window.kept_row(row.slot, row.position) : -1;
  }

  __device__ void keep(int thread, int threads) const {
    if (kept_row_ < 0) return;
    const int pieces = exact_.keys.fresh.cols / 8;
    for (int i = thread; i < 2 * pieces; i += threads) {
      const ExactEntries& side = i < pieces ? exact_.keys : exact_.values;
      const int piece = i < pieces ? i : i - pieces;
      static_cast<uint4*>(side.kept)[kept_row_ * pieces + piece] =
          static_cast<const uint4*>(side.fresh.data)[fresh_row_ * pieces + piece];
    }
  }

 private:
  const ExactCache& exact_;
  int64_t fresh_row_, kept_row_;
};

}  // namespace godwit::cuda
