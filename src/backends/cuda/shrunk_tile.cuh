// From a packed tile to bf16 fragments, for products that can undo a constant factor.
//
// Codes are tiny floats as they stand (packed_codes.cuh), so one fma for each pair applies both its
// scale and its bias or minimum. bf16 has no room for a factor that would bring them all the way
// back. So a result is the weight, from its scale and minimum in bf16, rounded and times kShrink.
#pragma once

#include "backends/cuda/packed.cuh"

namespace godwit::cuda {

/// Leaves room for scales up to 2^25, and an f16 unit times a byte is less. Rare formats have it
/// too.
template <class F>
inline constexpr float kShrink = 0x1p-30f;
template <>
inline constexpr float kShrink<format::F32> = 1;
template <>
inline constexpr float kShrink<format::F16> = 1;
template <>
inline constexpr float kShrink<format::BF16> = 1;

/// What turns a tile's codes into shrunk weights. A word has two neighbouring groups of a row.
template <class F>
class Multipliers {
  using Codes = typename Packed<F>::Codes;
  using Scales = typename Packed<F>::Scales;

  static constexpr int kGroup = std::min(Scales::kGroup, kTileCols / 2);
  static constexpr int kWords = kTileCols / kGroup / 2;

 public:
  Multipliers() = default;

  __device__ explicit Multipliers(const Scales& scales) {
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      const int half = i / kWords;
      const auto first = scales.at(half, i % kWords * 2 * kGroup);
      const auto second = scales.at(half, i % kWords * 2 * kGroup + kGroup);
      const uint32_t rounded = pack_bf16(first.scale, second.scale);
      factors_[i] = times(rounded, kShrink<F> * 0x1p100f * 0x1p33f / (1 << Codes::shift(half)));
      if constexpr (Scales::kHasMinimum) {
        // Anchored at the middle code, and not at zero, the scale's rounding does half the harm.
        constexpr float kMiddle = Codes::kMask / 2.0f;
        const uint32_t middles = pack_bf16(fmaf(first.scale, kMiddle, -first.minimum),
                                           fmaf(second.scale, kMiddle, -second.minimum));
        offsets_[i] = fma(rounded, as_pair(-kMiddle * kShrink<F>), times(middles, kShrink<F>));
      } else {
        offsets_[i] = times(rounded, -Codes::kBias * kShrink<F>);
      }
    }
  }

  __device__ uint32_t apply(uint32_t codes, int pair) const {
    const int group = pair_col(0, pair) / kGroup;
    const int word = pair % 2 * kWords + group / 2;
    return fma(codes, both(factors_[word], group % 2), both(offsets_[word], group % 2));
  }

  /// Those of one of the four lanes that hold the same rows.
  __device__ Multipliers of_lane(int t) const {
    Multipliers other;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      other.factors_[i] = __shfl_sync(kAllLanes, factors_[i], t, 4);
      other.offsets_[i] = __shfl_sync(kAllLanes, offsets_[i], t, 4);
    }
    return other;
  }

 private:
  __device__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  /// For a value that bf16 holds exactly.
  __device__ static uint32_t as_pair(float value) {
    return (__float_as_uint(value) >> 16) * packing::kBothSides;
  }

  __device__ static uint32_t times(uint32_t pair, float power_of_two) {
    constexpr uint32_t kMinusZeros = 0x80008000;
    return fma(pair, as_pair(power_of_two), kMinusZeros);
  }

  /// Costs nothing: an fma can read either half twice.
  __device__ static uint32_t both(uint32_t pair, int side) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[side]));
    return pair;
  }

  uint32_t factors_[2 * kWords], offsets_[2 * kWords];
};

/// Step i is the A fragment of columns 16 i to 16 i + 15.
using TileSteps = Fragment[4];

template <class F>
__device__ void shrink_tile(const typename Packed<F>::Codes& codes,
                            const Multipliers<F>& multipliers, TileSteps& steps) {
#pragma unroll
  for (int pair = 0; pair < kTilePairs; ++pair) {
    steps[pair / 4][pair % 4] = multipliers.apply(codes[pair], pair);
  }
}

template <class F>
__device__ void shrink_tile(const typename Packed<F>::Raw& raw, TileSteps& steps) {
  if constexpr (kShrink<F> != 1) {
    shrink_tile<F>(raw.codes, Multipliers<F>(raw.scales), steps);
  } else {
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      const float2 values = Packed<F>::exact(raw, pair);
      steps[pair / 4][pair % 4] =
          F::kType == WeightType::kF16 ? pack_bf16(values.x, values.y) : raw.words[pair];
    }
  }
}

/// Undoes the shrinking, in the sums of two strips.
template <int kCount>
__device__ __forceinline__ void grow(Sums (&sums)[2][kCount], float growth) {
#pragma unroll
  for (int i = 0; i < 2 * kCount * 4; ++i) sums[i / 4 / kCount][i / 4 % kCount][i % 4] *= growth;
}

/// Calls `visit` for `count` tiles in order, from the start of a span. It is given a function that
/// shrinks the tile, so that its own loads can go first.
template <class F, class Visit>
__device__ __forceinline__ void for_each_tile(const std::byte* from, int count, int lane,
                                              Visit visit) {
  using Layout = Packed<F>;
  constexpr int kSpanTiles = Layout::kSpanTiles;
#pragma unroll 1
  do {
    if constexpr (kSpanTiles == 1) {
      visit([&](TileSteps& steps) { shrink_tile<F>(Layout::load(from, 0, lane), steps); });
    } else {
      // The four lanes that hold the same rows would all work out the same multipliers, which costs
      // as much as the codes do. So each works out those of one tile.
      const Multipliers<F> own(Layout::load_scales(from, lane & (kSpanTiles - 1), lane));
      const int tiles = min(count, kSpanTiles);
      int tile = 0;
#pragma unroll 1
      do {
        visit([&](TileSteps& steps) {
          typename Layout::Codes codes;
          codes.load(from + tile * Layout::kTileBytes, lane);
          shrink_tile<F>(codes, own.of_lane(tile), steps);
        });
      } while (++tile < tiles);
    }
    from += Layout::tile_offset(kSpanTiles);
  } while ((count -= kSpanTiles) > 0);
}

}  // namespace godwit::cuda
