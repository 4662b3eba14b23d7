// Products of many rows in bf16 on any GPU, with weights decoded in registers.
// Mapping:  a block owns 16 strips (or 8 of gate and 8 of up) for up to 128 tokens, two strips to
//           a warp. The product is transposed: weights are A, read straight from global memory by
//           the one warp that needs them, and tokens are B, gathered into a ring in shared memory.
// Sync:     one barrier per 64 columns.
// Roofline: a step is 4.2 MFLOP for 33 KB from L2 (Q8_0), so the tensor cores bound it.
#include "backends/cuda/matmul.cuh"
#include "backends/cuda/shrunk_tile.cuh"

namespace godwit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTokens = RowGroup::kMaxRows;
constexpr int kStages = 5;
constexpr int kStagesAhead = kStages - 1;
constexpr int kPrefetchTiles = 6;

struct Stage {
  uint4 pieces[kTokens][8];

  __device__ uint4* at(int token, int piece) { return &pieces[token][piece ^ token % 8]; }
};

using OutputTile = SharedTile<BFloat16, kTokens, 2 * kWarps * kStripRows>;
static_assert(sizeof(OutputTile) <= kStages * sizeof(Stage));

using StripSums = Sums[kTokens / 8];

/// Copies tiles of the first kRows tokens of a group into the ring.
template <int kRows>
class TokenLoader {
 public:
  __device__ TokenLoader(const Tensor& x, const Grouping& grouping, const RowGroup& group)
      : cols_(x.cols) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = group.first + min(token(i), group.count - 1);
      rows_[i] = x.row<BFloat16>(grouping.source_row(row));
    }
  }

  __device__ void request(int tile) const {
    if (tile * kTileCols < cols_) {
      const int col = tile * kTileCols + threadIdx.x % 8 * 8;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        copy_async(dynamic_shared<Stage>()[tile % kStages].at(token(i), threadIdx.x % 8),
                   rows_[i] + min(col, cols_ - 8), col < cols_);
      }
    }
    commit_copies();
  }

 private:
  static constexpr int kCopies = kRows * 8 / kThreads;

  __device__ static int token(int i) { return threadIdx.x / 8 + i * (kThreads / 8); }

  const BFloat16* rows_[kCopies];
  int cols_;
};

template <int kRows>
__device__ void multiply_tile(StripSums (&sums)[2], const TileSteps (&a)[2], Stage& stage) {
#pragma unroll
  for (int step = 0; step < 4; step += 2) {
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) {
      const Fragment b = load_matrices(stage.at(8 * n + lane_id() % 8, 2 * step + lane_id() / 8));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        mma_bf16(sums[side][n], a[side][step], b[0], b[1]);
        mma_bf16(sums[side][n], a[side][step + 1], b[2], b[3]);
      }
    }
  }
}

using StripPair = const std::byte* [2];

/// Decodes the tiles of a warp's two strips, in order. Each is loaded while the one before is
/// multiplied, and reaches L2 earlier still.
template <class F>
class WeightLoader {
 public:
  __device__ WeightLoader(const Strips& weight, const StripPair& strips)
      : strips_(strips), tiles_(weight.tiles()) {
    prefetch_tiles(1, kPrefetchTiles);
    for (int side = 0; side < 2; ++side) raw_[side] = Packed<F>::load(strips[side], 0, lane_id());
  }

  __device__ void decode(int tile, TileSteps (&a)[2]) {
    prefetch_tiles(tile + kPrefetchTiles, tile + kPrefetchTiles + 1);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      shrink_tile<F>(raw_[side], a[side]);
      raw_[side] = Packed<F>::load(strips_[side], min(tile + 1, tiles_ - 1), lane_id());
    }
  }

 private:
  __device__ void prefetch_tiles(int first, int end) const {
    const int from = Packed<F>::tile_offset(first);
    prefetch((lane_id() < 16 ? strips_[0] : strips_[1]) + from,
             Packed<F>::tile_offset(min(end, tiles_)) - from, lane_id() % 16, 16);
  }

  const StripPair& strips_;
  int tiles_;
  typename Packed<F>::Raw raw_[2];
};

/// With no one type to keep in registers, these wait in L2.
template <>
class WeightLoader<Rare> {
 public:
  __device__ WeightLoader(const Strips& weight, const StripPair& strips)
      : strips_(strips), type_(weight.type) {
    prefetch(lane_id() < 16 ? strips[0] : strips[1], weight.strip_bytes(), lane_id() % 16, 16);
  }

  __device__ __forceinline__ void decode(int tile, TileSteps (&a)[2]) {
    with_rare_format(type_, [&]<class F>(F) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        shrink_tile<F>(Packed<F>::load(strips_[side], tile, lane_id()), a[side]);
      }
    });
  }

 private:
  const StripPair& strips_;
  WeightType type_;
};

template <class F, int kRows>
__device__ __forceinline__ void accumulate(const TokenLoader<kRows>& tokens, const Strips& weight,
                                           const StripPair& strips, StripSums (&sums)[2]) {
  WeightLoader<F> weights(weight, strips);
  for (int tile = 0; tile < kStagesAhead; ++tile) tokens.request(tile);

#pragma unroll 1
  for (int tile = 0; tile < weight.tiles(); ++tile) {
    await_copies<kStagesAhead - 1>();
    __syncthreads();
    tokens.request(tile + kStagesAhead);
    TileSteps a[2];
    weights.decode(tile, a);
    multiply_tile<kRows>(sums, a, dynamic_shared<Stage>()[tile % kStages]);
  }
}

/// Writes `sides` strips of each warp, the block's first at column `first_col`.
__device__ void write_output(const Tensor& out, const RowGroup& group, int first_col, int sides,
                             const StripSums (&sums)[2]) {
  const bool in_pieces = out.type == DType::kBF16 && out.cols % 8 == 0;
  auto& tile = *reinterpret_cast<OutputTile*>(dynamic_shared<Stage>());
  __syncthreads();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int col = (warp_id() * sides + side) * kStripRows;
    if (side == sides || first_col + col >= out.cols) break;
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      if (8 * n >= group.count) break;
      const Sums& s = sums[side][n];
      if (in_pieces) {
        auto* to = reinterpret_cast<uint32_t*>(&tile.at[8 * n + lane_group()][col + sum_col(0)]);
        to[0] = transpose_matrix(pack_bf16(s[0], s[1]));
        to[4] = transpose_matrix(pack_bf16(s[2], s[3]));
        continue;
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int token = 8 * n + sum_col(j);
        const int out_col = first_col + col + sum_row(j);
        if (token >= group.count || out_col >= out.cols) continue;
        if (out.type == DType::kF32) {
          out.row<float>(group.first + token)[out_col] = s[j];
        } else {
          out.row<BFloat16>(group.first + token)[out_col] = BFloat16(s[j]);
        }
      }
    }
  }
  if (!in_pieces) return;
  __syncthreads();
  const int pieces = sides * kWarps * kStripRows / 8;
  const int col = threadIdx.x % pieces * 8;
  if (first_col + col >= out.cols) return;
  for (int token = threadIdx.x / pieces; token < group.count; token += kThreads / pieces) {
    *reinterpret_cast<uint4*>(out.row<BFloat16>(group.first + token) + first_col + col) =
        *reinterpret_cast<const uint4*>(&tile.at[token][col]);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    multiply(Tensor x, Product product, Grouping grouping) {
  await_inputs();
  const RowGroup group = grouping.group(blockIdx.y, product.out.rows);
  if (group.count <= 0) return;

  const Strips& weight = product.weight;
  const bool gated = product.gated();
  const int sides = gated ? 1 : 2;
  const int first_strip = blockIdx.x * kWarps * sides;
  // Strips past the end repeat the last one, and are not written.
  const int index = min(first_strip + warp_id() * sides, weight.count() - 1);
  const StripPair strips = {weight.strip(index, group.expert),
                            gated ? product.up.strip(index, group.expert)
                                  : weight.strip(min(index + 1, weight.count() - 1), group.expert)};

  StripSums sums[2] = {};
  float growth = 1;
  with_common_format(weight.type, [&]<class F>(F) {
    if (group.count <= kTokens / 2) {
      accumulate<F, kTokens / 2>({x, grouping, group}, weight, strips, sums);
    } else {
      accumulate<F, kTokens>({x, grouping, group}, weight, strips, sums);
    }
    growth = 1 / kShrink<F>;
  });
  grow(sums, growth);
  if (gated) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      float& gate = sums[0][i / 4][i % 4];
      gate *= quick_sigmoid(gate) * sums[1][i / 4][i % 4];
    }
  }
  write_output(product.out, group, first_strip * kStripRows, sides, sums);
}

}  // namespace

void matmul_by_warps(const Tensor& x, const Product& product, const Grouping& grouping,
                     Launcher& launcher) {
  const int block_strips = product.gated() ? kWarps : 2 * kWarps;
  const dim3 grid =
      blocks(ceil_div(product.weight.count(), block_strips), grouping.count(product.out.rows));
  launcher.launch(multiply, {grid, kThreads, kStages * sizeof(Stage)}, x, product, grouping);
}

}  // namespace godwit::cuda
