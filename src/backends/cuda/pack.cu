// Into and out of the packed layout.
#include "backends/cuda/packed.cuh"
#include "backends/cuda/weight_stage.h"

namespace godwit::cuda {
namespace {

constexpr int kThreads = 128;

// A warp packs one tile.
template <class F>
__global__ void pack_tiles(const void* stored, Strips to) {
  await_inputs();
  const int64_t index = int64_t{blockIdx.x} * (kThreads / kWarp) + warp_id();
  const int strip = index / to.padded_tiles();
  const int tile = index % to.padded_tiles();
  if (strip >= to.count()) return;
  const TileSource<F> source{static_cast<const typename F::Block*>(stored), to.rows, to.cols,
                             strip * kStripRows, tile * kTileCols};
  Packed<F>::store(const_cast<std::byte*>(to.strip(strip)), tile, lane_id(), source);
}

template <class F>
__global__ void draw_blocks(RandomWeights random, int64_t first, int64_t count, void* stored) {
  await_inputs();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  static_cast<typename F::Block*>(stored)[index] = random_block<F>(random, first + index);
}

// A block decodes one token's row, each thread as one of the four lanes that hold it in a tile.
__global__ void embed_rows(RowTable table, Strips weight, Tensor out) {
  await_inputs();
  const int token = table.rows[blockIdx.x].token;
  const int row = token % kStripRows;
  const int lane = row % 8 * 4 + threadIdx.x % 4;
  for (int first_tile = 0; first_tile < weight.tiles(); first_tile += kThreads / 4) {
    const int tile = first_tile + threadIdx.x / 4;
    float2 pairs[kTilePairs];
    decode_exactly(weight.type, weight.strip(token / kStripRows), min(tile, weight.tiles() - 1),
                   lane, pairs);
#pragma unroll 1
    for (int stream = 0; stream < out.cols; stream += weight.cols) {
#pragma unroll
      for (int pair = 0; pair < kTilePairs; pair += 2) {
        const int col = tile * kTileCols + pair_col(lane, pair);
        if (col >= weight.cols) break;
        *reinterpret_cast<float2*>(out.row<float>(blockIdx.x) + stream + col) =
            row < 8 ? pairs[pair] : pairs[pair + 1];
      }
    }
  }
}

}  // namespace

size_t packed_bytes(const MatrixShape& shape) {
  const Strips strips(shape);
  return size_t{1} * strips.count() * strips.strip_bytes();
}

void pack(const MatrixShape& shape, const void* stored, void* packed, Launcher& launcher) {
  const Strips to = Weight{shape, packed};
  const int64_t tiles = int64_t{to.count()} * to.padded_tiles();
  const Grid grid{blocks(ceil_div(tiles, kThreads / kWarp)), kThreads};
  with_format(shape.type, [&]<class F>(F) { launcher.launch(pack_tiles<F>, grid, stored, to); });
}

void draw_random(const MatrixShape& shape, int64_t first_row, RandomWeights random, void* stored,
                 Launcher& launcher) {
  const int64_t row_blocks = ceil_div(shape.cols, block_weights(shape.type));
  const int64_t count = shape.rows * row_blocks;
  with_format(shape.type, [&]<class F>(F) {
    if constexpr (has_random_block(F::kType)) {
      launcher.launch(draw_blocks<F>, {blocks(ceil_div(count, kThreads)), kThreads}, random,
                      first_row * row_blocks, count, stored);
    }
  });
}

void run(const Embed& op, Launcher& launcher) {
  need(op.weight.cols % 2 == 0, "an even embedding width");
  launcher.launch(embed_rows, {blocks(op.out.rows), kThreads}, op.table, op.weight, op.out);
}

}  // namespace godwit::cuda
