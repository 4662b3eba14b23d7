// Prefill products, dense or grouped by expert, with weights decoded in registers.
// Mapping:  a block owns 16 strips (or 8 of gate and 8 of up) for up to 128 tokens, two strips to
//           a warp. The product is transposed: weights are A, read straight from global memory by
//           the one warp that needs them, and tokens are B, gathered into a ring in shared memory.
// Sync:     one barrier per 64 columns. With wgmma, one strip is decoded while the other
// multiplies. Roofline: a step is 2.1 MFLOP, 1024 cycles of Hopper's tensor cores, for 33 KB from
// L2 (Q8_0).
#include "backends/cuda/products.cuh"
#include "backends/cuda/wgmma.cuh"

namespace godwit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTokens = RowGroup::kMaxRows;
constexpr int kStages = 5;
constexpr int kStagesAhead = kStages - 2;  // the previous stage may still be multiplying
constexpr int kPrefetchTiles = 6;

struct Stage {
  uint4 pieces[kTokens][8];

  __device__ uint4* at(int token, int piece) { return &pieces[token][piece ^ token % 8]; }
};

using OutputTile = SharedTile<BFloat16, kTokens, 2 * kWarps * kStripRows>;
static_assert(sizeof(OutputTile) <= kStages * sizeof(Stage));

constexpr size_t kSharedBytes = kStages * sizeof(Stage) + 1024;

__device__ Stage* aligned_stages() {
  char* memory = dynamic_shared<char>();
  return reinterpret_cast<Stage*>(memory + (-shared_address(memory) & 1023));
}

using StripSums = Sums[kTokens / 8];

/// Copies tiles of the first kRows tokens of a group into the ring.
template <int kRows>
class TokenLoader {
 public:
  __device__ TokenLoader(const Product& product, const RowGroup& group) : cols_(product.x.cols) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = group.first + min(token(i), group.count - 1);
      rows_[i] = product.x.row<BFloat16>(product.grouping.source_row(row));
    }
  }

  __device__ void request(int tile) const {
    if (tile * kTileCols < cols_) {
      const int col = tile * kTileCols + threadIdx.x % 8 * 8;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        copy_async(aligned_stages()[tile % kStages].at(token(i), threadIdx.x % 8),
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

/// wgmma reads A long after it is issued. ptxas keeps arithmetic from overwriting those registers
/// too early, but not its own copies, so weights that need no decoding are multiplied by one.
template <class F>
__device__ Fragment decode_for_wgmma(const typename Packed<F>::Raw& raw, int step) {
  Fragment a = decode_fragment<F>(raw, step);
  if constexpr (F::kType == WeightType::kBF16) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      a[j] = packing::fma_bf16(a[j], packing::kOnes, packing::kMinusZeros);
  }
  return a;
}

template <int kRows>
__device__ void multiply_by_warpgroup(StripSums& sums, Fragment (&a)[4], Stage& stage) {
#pragma unroll
  for (int i = 0; i < 16; ++i) wgmma::pin(a[i / 4][i % 4]);
  wgmma::begin();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int token = 0; token < kRows; token += 64) {
      wgmma::multiply(&sums[token / 8], a[step], wgmma::describe(&stage) + token * 8 + 2 * step);
    }
  }
  wgmma::commit();
}

template <int kRows>
__device__ void multiply_by_warp(StripSums (&sums)[2], const Fragment (&a)[2][4], Stage& stage) {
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

template <class F, bool kWarpgroup, int kRows>
__device__ void accumulate(const Product& product, const RowGroup& group,
                           const std::byte* const (&strips)[2], StripSums (&sums)[2]) {
  const int tiles = product.weight.tiles();
  const auto prefetch_tiles = [&](int first, int end) {
    const int from = Packed<F>::tile_offset(first);
    prefetch((lane_id() < 16 ? strips[0] : strips[1]) + from,
             Packed<F>::tile_offset(min(end, tiles)) - from, lane_id() % 16, 16);
  };
  prefetch_tiles(1, kPrefetchTiles);
  typename Packed<F>::Raw raw[2] = {Packed<F>::load(strips[0], 0, lane_id()),
                                    Packed<F>::load(strips[1], 0, lane_id())};
  const TokenLoader<kRows> loader(product, group);
  for (int tile = 0; tile < kStagesAhead; ++tile) loader.request(tile);

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    await_copies<kStagesAhead - 1>();
    if constexpr (kWarpgroup) wgmma::publish_shared();
    __syncthreads();
    loader.request(tile + kStagesAhead);
    prefetch_tiles(tile + kPrefetchTiles, tile + kPrefetchTiles + 1);

    Stage& stage = aligned_stages()[tile % kStages];
    Fragment a[2][4];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if constexpr (kWarpgroup) wgmma::await<1>();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        a[side][step] =
            kWarpgroup ? decode_for_wgmma<F>(raw[side], step) : decode_fragment<F>(raw[side], step);
      }
      raw[side] = Packed<F>::load(strips[side], min(tile + 1, tiles - 1), lane_id());
      if constexpr (kWarpgroup) multiply_by_warpgroup<kRows>(sums[side], a[side], stage);
    }
    if constexpr (!kWarpgroup) multiply_by_warp<kRows>(sums, a, stage);
  }
  if constexpr (kWarpgroup) {
    wgmma::await<0>();
#pragma unroll
    for (int i = 0; i < kRows; ++i) wgmma::pin(sums[i % 2][i / 8][i / 2 % 4]);
  }
}

/// Writes `sides` strips of each warp, the block's first at column `first_col`.
__device__ void write_output(const Tensor& out, const RowGroup& group, int first_col, int sides,
                             const StripSums (&sums)[2]) {
  const bool in_pieces = out.type == DType::kBF16 && out.cols % 8 == 0;
  auto& tile = *reinterpret_cast<OutputTile*>(aligned_stages());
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

template <bool kWarpgroup>
__global__ void __launch_bounds__(kThreads, 1) multiply(Product product, Strips up) {
  await_inputs();
  const RowGroup group = product.grouping.group(blockIdx.y, product.out.rows);
  if (group.count <= 0) return;

  const Strips& weight = product.weight;
  const bool gated = up.rows > 0;
  const int sides = gated ? 1 : 2;
  const int first_strip = blockIdx.x * kWarps * sides;
  // Strips past the end repeat the last one, and are not written.
  const int index = min(first_strip + warp_id() * sides, weight.count() - 1);
  const std::byte* const strips[2] = {
      weight.strip(index, group.expert),
      gated ? up.strip(index, group.expert)
            : weight.strip(min(index + 1, weight.count() - 1), group.expert)};

  StripSums sums[2] = {};
  with_format(weight.type, [&]<class F>(F) {
    if (group.count <= kTokens / 2) {
      accumulate<F, kWarpgroup, kTokens / 2>(product, group, strips, sums);
    } else {
      accumulate<F, kWarpgroup, kTokens>(product, group, strips, sums);
    }
  });
  if (gated) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      sums[0][i / 4][i % 4] = silu(sums[0][i / 4][i % 4]) * sums[1][i / 4][i % 4];
    }
  }
  write_output(product.out, group, first_strip * kStripRows, sides, sums);
}

void launch_multiply(const Product& product, const Strips& up, int block_strips,
                     Launcher& launcher) {
  const dim3 grid = blocks(ceil_div(product.weight.count(), block_strips),
                           product.grouping.count(product.out.rows));
  launcher.launch(launcher.queue().warpgroup_mma ? multiply<true> : multiply<false>,
                  {grid, kThreads, kSharedBytes}, product, up);
}

}  // namespace

void matmul_bf16(const Product& product, Launcher& launcher) {
  launch_multiply(product, {}, 2 * kWarps, launcher);
}

void matmul_bf16_swiglu(const Product& product, const Strips& up, Launcher& launcher) {
  launch_multiply(product, up, kWarps, launcher);
}

}  // namespace godwit::cuda
