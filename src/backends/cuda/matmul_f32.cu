// Products in float32, for holding a model to a tight bound.
// Mapping: a block owns 8 strips for up to 128 tokens. Each warp decodes one strip's tile into
//          shared memory, then each thread sums an 8 x 8 patch, columns in ascending order.
#include "backends/cuda/matmul.cuh"

namespace godwit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = RowGroup::kMaxRows;
constexpr int kPatch = 8;
constexpr int kPatchStride = kSide / kPatch;

struct Tiles {
  float weights[kSide][kTileCols + 4];
  float tokens[kSide][kTileCols + 4];
};

__device__ void decode_tile(WeightType type, const std::byte* strip, int tile, Tiles& tiles) {
  float2 pairs[kTilePairs];
  decode_exactly(type, strip, tile, lane_id(), pairs);
#pragma unroll
  for (int pair = 0; pair < kTilePairs; ++pair) {
    float* row = tiles.weights[warp_id() * kStripRows + pair_row(lane_id(), pair)];
    *reinterpret_cast<float2*>(row + pair_col(lane_id(), pair)) = pairs[pair];
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    multiply(Tensor input, Product product, Grouping grouping) {
  await_inputs();
  const RowGroup group = grouping.group(blockIdx.y, product.out.rows);
  if (group.count <= 0) return;
  Tiles& tiles = *dynamic_shared<Tiles>();
  const Strips& weight = product.weight;
  const int first_col = blockIdx.x * kSide;
  const std::byte* strip =
      weight.strip(min(first_col / kStripRows + warp_id(), weight.count() - 1), group.expert);
  const int output = threadIdx.x % kPatchStride;
  const int first_token = threadIdx.x / kPatchStride * kPatch;

  float sums[kPatch][kPatch] = {};
  for (int tile = 0; tile < weight.tiles(); ++tile) {
    __syncthreads();
    const int col = tile * kTileCols + output * 4;
    for (int token = first_token; token < first_token + kPatch; ++token) {
      const int row = grouping.source_row(group.first + min(token, group.count - 1));
      copy_async(&tiles.tokens[token][output * 4],
                 input.row<float>(row) + min(col, weight.cols - 4), col < weight.cols);
    }
    commit_copies();
    decode_tile(weight.type, strip, tile, tiles);
    await_copies<0>();
    __syncthreads();
    if (first_token >= group.count) continue;
#pragma unroll 1
    for (int k = 0; k < kTileCols; k += 4) {
      Quad x[kPatch];
#pragma unroll
      for (int i = 0; i < kPatch; ++i) x[i] = load_quad(&tiles.tokens[first_token + i][k]);
#pragma unroll
      for (int j = 0; j < kPatch; ++j) {
        const Quad w = load_quad(&tiles.weights[output + j * kPatchStride][k]);
#pragma unroll
        for (int i = 0; i < 4 * kPatch; ++i) sums[i / 4][j] += x[i / 4][i % 4] * w[i % 4];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPatch * kPatch; ++i) {
    const int token = first_token + i / kPatch;
    const int col = first_col + output + i % kPatch * kPatchStride;
    if (token < group.count && col < weight.rows) {
      product.out.row<float>(group.first + token)[col] = sums[i / kPatch][i % kPatch];
    }
  }
}

}  // namespace

void matmul_f32(const Tensor& x, const Product& product, const Grouping& grouping,
                Launcher& launcher) {
  const dim3 grid = blocks(ceil_div(product.weight.rows, kSide), grouping.count(product.out.rows));
  launcher.launch(multiply, {grid, kThreads, sizeof(Tiles)}, x, product, grouping);
}

}  // namespace godwit::cuda
