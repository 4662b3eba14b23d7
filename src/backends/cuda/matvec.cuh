// The core of every decode product: one warp multiplies part of a strip by up to 8 tokens.
//
// Weights take the tensor core's M side and tokens its N side, so 8 tokens cost what one does and
// each token's sum has the same order whatever its neighbours. Kernels ask L2 for their strips
// before they wait for their input, and this loop then reads them a batch of tiles at a time.
#pragma once

#include "backends/cuda/packed.cuh"

namespace godwit::cuda {

inline constexpr int kMatvecTokens = 8;
inline constexpr int kMaxBatchTiles = 5;

/// Up to 8 consecutive rows of a step.
struct TokenGroup {
  int first, count;

  __device__ static TokenGroup of(int index, int rows) {
    return {index * kMatvecTokens, min(kMatvecTokens, rows - index * kMatvecTokens)};
  }
};

struct TileRange {
  int first, end;

  __device__ TileRange share(int part, int parts) const {
    return {first + (end - first) * part / parts, first + (end - first) * (part + 1) / parts};
  }
};

/// Tokens that the block has already put in shared memory, from `first_tile` on.
struct SharedTokens {
  const BFloat16* data;
  int stride, count, first_tile;

  GODWIT_HOST_DEVICE static constexpr int stride_for(int tiles) { return tiles * kTileCols + 8; }

  __device__ void request(TileRange /*tiles*/) const {}

  /// This lane's row for load_matrices. Absent tokens repeat the last one.
  __device__ const BFloat16* await(int tile) const {
    return data + min(lane_id() % 8, count - 1) * stride + (tile - first_tile) * kTileCols +
           lane_id() / 8 * 8;
  }
};

/// Tokens in global memory. Each warp copies what a batch needs into a buffer of its own.
struct GlobalTokens {
  static constexpr int kStride = SharedTokens::stride_for(kMaxBatchTiles);

  static size_t shared_bytes(int warps, int rows) {
    return sizeof(BFloat16) * warps * std::min(rows, kMatvecTokens) * kStride;
  }

  const BFloat16* rows;
  int cols, count;

  __device__ BFloat16* buffer() const {
    return dynamic_shared<BFloat16>() + warp_id() * count * kStride;
  }

  __device__ void request(TileRange tiles) const {
    __syncwarp();
    for (int at = lane_id() * 8; at < (tiles.end - tiles.first) * kTileCols; at += kWarp * 8) {
      const int col = tiles.first * kTileCols + at;
#pragma unroll 1
      for (int token = 0; token < count; ++token) {
        copy_async(buffer() + token * kStride + at, rows + token * cols + min(col, cols - 8),
                   col < cols);
      }
    }
    commit_copies();
  }

  __device__ const BFloat16* await(int tile) const {
    await_copies<0>();
    __syncwarp();
    return SharedTokens{buffer(), kStride, count, tile}.await(tile);
  }
};

/// sums += strip[:, tiles] x[tiles]
template <class Tokens>
__device__ void multiply_strip(WeightType type, const std::byte* strip, TileRange tiles,
                               const Tokens& tokens, Sums& sums) {
  with_format(type, [&]<class F>(F) {
    using Raw = typename Packed<F>::Raw;
    constexpr int kBatch = std::min<int>(kMaxBatchTiles, 200 / sizeof(Raw));
#pragma unroll 1
    for (int first = tiles.first; first < tiles.end; first += kBatch) {
      const int count = min(kBatch, tiles.end - first);
      tokens.request({first, first + count});
      Raw raw[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        raw[i] = Packed<F>::load(strip, first + min(i, count - 1), lane_id());
      }
      const BFloat16* x = tokens.await(first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i >= count) break;
#pragma unroll
        for (int step = 0; step < 4; step += 2) {
          const Fragment b = load_matrices(x + i * kTileCols + step * 16);
          mma_bf16(sums, decode_fragment<F>(raw[i], step), b[0], b[1]);
          mma_bf16(sums, decode_fragment<F>(raw[i], step + 1), b[2], b[3]);
        }
      }
    }
  });
}

/// Each warp's sums for one strip, in shared memory.
template <int kWarps>
struct PartialSums {
  float at[kWarps][kMatvecTokens][kStripRows];

  __device__ void put(const Sums& sums) {
#pragma unroll
    for (int j = 0; j < 4; ++j) at[warp_id()][sum_col(j)][sum_row(j)] = sums[j];
  }

  __device__ float total(int token, int row, int first_warp = 0, int warps = kWarps) const {
    float sum = 0;
    for (int warp = first_warp; warp < first_warp + warps; ++warp) sum += at[warp][token][row];
    return sum;
  }
};

/// The output of a strip that this thread finishes, if token < the group's count.
__device__ inline int finished_token() { return threadIdx.x / kStripRows; }
__device__ inline int finished_row() { return threadIdx.x % kStripRows; }

}  // namespace godwit::cuda
