// The arithmetic of one chunk of the delta rule, for four warps that each keep 16 rows of S^T in
// sums. delta_plan.cuh has the formulas.
#pragma once

#include "backends/cuda/delta_stage.cuh"

namespace godwit::cuda {

inline constexpr int kDimSquares = kDeltaDim / 16;

/// The three shapes of product. With kWarpgroup they only start, and end in order.
template <bool kWarpgroup>
struct Products {
  using Tokens = Square[kChunkSquares];

  /// sums = a b^T
  __device__ static void over_dims(Tokens& sums, Fragment (&a)[kDimSquares], Tile* b) {
    start(sums, a, false, [&](int d) {
      Tile& tile = b[d / kTileSquares];
      if constexpr (kWarpgroup) {
        wgmma::multiply(sums[0].half, a[d], wgmma::describe(&tile) + 2 * (d % kTileSquares), d > 0);
      } else {
#pragma unroll
        for (int i = 0; i < kChunkSquares; ++i) {
          sums[i].add_bf16(a[d], load_matrices(tile.across_first(i, d % kTileSquares)));
        }
      }
    });
  }

  /// sums = a b^T, or with `adds` += a b^T
  __device__ static void over_triangle(Tokens& sums, Fragment (&a)[kChunkSquares], Triangle& b,
                                       bool adds) {
    start(sums, a, adds, [&](int j) {
#pragma unroll
      for (int i = j; i < kChunkSquares; ++i) {
        if constexpr (kWarpgroup) {
          wgmma::multiply_square(sums[i].half, a[j], wgmma::describe_square(b.at(i, j)),
                                 adds || j > 0);
        } else {
          sums[i].add_bf16(a[j], load_matrices(b.at(i, j)[0] + 4 * lane_id()));
        }
      }
    });
  }

  /// sums += a b
  __device__ static void over_tokens(Square (&sums)[kDimSquares], Fragment (&a)[kChunkSquares],
                                     Tile* b) {
    start(sums, a, true, [&](int i) {
#pragma unroll
      for (int d = 0; d < kDimSquares; d += kWarpgroup ? kTileSquares : 1) {
        Tile& tile = b[d / kTileSquares];
        if constexpr (kWarpgroup) {
          wgmma::multiply<wgmma::kAsStored>(sums[d].half, a[i],
                                            wgmma::describe(tile.pieces[16 * i]));
        } else {
          sums[d].add_bf16(a[i], load_matrices_transposed(tile.down_first(i, d % kTileSquares)));
        }
      }
    });
  }

  /// Waits for the product into `sums`, after which kLater more were started.
  template <int kLater, int kSquares>
  __device__ static void finish(Square (&sums)[kSquares]) {
    if constexpr (kWarpgroup) {
      wgmma::await<kLater>();
      pin(sums);
    }
  }

 private:
  template <int kSquares>
  __device__ static void pin(Square (&sums)[kSquares]) {
#pragma unroll
    for (Square& square : sums) square.for_each([](float& x, int, int) { wgmma::pin(x); });
  }

  template <int kSquares, int kSteps, class Step>
  __device__ static void start(Square (&sums)[kSquares], Fragment (&a)[kSteps], bool adds,
                               Step step) {
    if constexpr (kWarpgroup) {
      if (adds) pin(sums);
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) wgmma::pin(a[i / 4][i % 4]);
      wgmma::begin();
    } else if (!adds) {
#pragma unroll
      for (Square& square : sums) square = {};
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) step(i);
    if constexpr (kWarpgroup) wgmma::commit();
  }
};

template <int kSquares>
__device__ void round_all(Fragment (&a)[kSquares], const Square (&sums)[kSquares]) {
#pragma unroll
  for (int i = 0; i < kSquares; ++i) a[i] = sums[i].as_a();
}

/// The scale of each element's token.
__device__ inline void load_scales(Square (&scales)[kChunkSquares], const float* of_token) {
#pragma unroll
  for (int i = 0; i < 2 * kChunkSquares; ++i) {
    const float2 pair = reinterpret_cast<const float2*>(of_token + 8 * i)[lane_in_group()];
    Sums& sums = scales[i / 2].half[i % 2];
    sums[0] = sums[2] = pair.x, sums[1] = sums[3] = pair.y;
  }
}

/// Undoes load_matrices_transposed(tile.across_first(i, j)).
template <bool kHopper>
__device__ void store_transposed(Tile& tile, int i, int j, const Fragment& pairs) {
  if constexpr (kHopper) {
    store_matrices_transposed(tile.across_first(i, j), pairs);
  } else {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      uint4* piece = tile.at(16 * i + n / 2 * 8 + lane_group(), 2 * j + n % 2);
      reinterpret_cast<uint32_t*>(piece)[lane_in_group()] = transpose_matrix(pairs[n]);
    }
  }
}

/// Takes the state through one chunk. Each step of arithmetic hides behind a product.
template <bool kWarpgroup>
__device__ void advance(Square (&state)[kDimSquares], Stage& stage) {
  using Multiply = Products<kWarpgroup>;
  ChunkPlan& plan = stage.plan;
  Fragment rounded[kDimSquares];
  round_all(rounded, state);
  Square recalled[kChunkSquares], out[kChunkSquares];
  Multiply::over_dims(recalled, rounded, stage.k);
  Multiply::over_dims(out, rounded, stage.q);

  Fragment errors[kChunkSquares];
#pragma unroll
  for (int i = 0; i < kChunkSquares; ++i) {
    errors[i] = load_matrices_transposed(stage.values.across_first(i, warp_id()));
  }
  const float decay = plan.decay;
  Multiply::template finish<2>(state);  // long done, but without this ptxas waits for all
#pragma unroll
  for (Square& square : state) square.for_each([&](float& s, int, int) { s *= decay; });

  Square scales[kChunkSquares];
  load_scales(scales, plan.recall_scale);
  Multiply::template finish<1>(recalled);
#pragma unroll
  for (int i = 0; i < kChunkSquares; ++i) {
    Square error = Square::from_a(errors[i]);
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      error.half[n / 4][n % 4] -= recalled[i].half[n / 4][n % 4] * scales[i].half[n / 4][n % 4];
    }
    errors[i] = error.as_a();
  }
  Square updates[kChunkSquares];
  Multiply::over_triangle(updates, errors, plan.write, false);

  load_scales(scales, plan.query_scale);
  Multiply::template finish<1>(out);
#pragma unroll
  for (int n = 0; n < 8 * kChunkSquares; ++n) {
    out[n / 8].half[n / 4 % 2][n % 4] *= scales[n / 8].half[n / 4 % 2][n % 4];
  }
  Multiply::over_triangle(out, errors, plan.attend, true);

  Multiply::template finish<1>(updates);
  Fragment written[kChunkSquares];
  round_all(written, updates);
  Multiply::over_tokens(state, written, stage.k);

  Multiply::template finish<1>(out);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kChunkSquares; ++i) {
    store_transposed<kWarpgroup>(stage.values, i, warp_id(), out[i].as_a());
  }
  Multiply::template finish<0>(state);
}

}  // namespace godwit::cuda
