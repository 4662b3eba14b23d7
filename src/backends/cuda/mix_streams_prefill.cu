// A hyper-connection's read side for many rows on Hopper, in two passes over the residual.
// Mapping:  tokens are wgmma's A, so the residual goes between memory and registers alone. Weights
//           are B, which a first kernel expands to bf16. In `project` a block takes one stream of
//           128 tokens: it applies the pending update and multiplies by `down` and `inject`, whose
//           tiles pass through a ring. The norm's gain is in those weights, and its scale is
//           applied to the sums. In `blend` a block keeps the rows of `up` for 64 columns of every
//           stream, and each warpgroup takes 64 tokens at a time, so that the gates are never
//           stored.
// Layout:   a lane moves four neighbouring columns of the residual at once, where a fragment gives
//           it two pairs 8 apart. The expanded weights are permuted to match.
// Roofline: a token of 4 x 2,560 moves 133 KB for 13 MFLOP, so memory bounds both passes.
#include <algorithm>

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/matmul.cuh"
#include "backends/cuda/residual.cuh"
#include "backends/cuda/wgmma.cuh"

namespace godwit::cuda {
namespace {

constexpr int kStreams = 4;
constexpr int kRank = 320;  // smaller ones are padded with zeros
constexpr int kRankTiles = kRank / kTileCols;
constexpr int kRankSteps = kRank / 16;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWarpTokens = 16;
constexpr int kBlockTokens = kWarps * kWarpTokens;
constexpr int kStages = 4;
constexpr int kStagesAhead = 2;

/// 64 columns of bf16, as wgmma::describe() wants them.
template <int kRows>
struct alignas(16) Tile {
  uint32_t pairs[kRows][kTileCols / 2];

  __device__ uint32_t& at(int row, int col) { return pairs[row][col / 2 ^ row % 8 * 4]; }
};

using DownTile = Tile<kRank + 8>;  ///< ends with `inject`

/// What makes the gates of 64 columns.
struct UpTiles {
  Tile<kTileCols> tiles[kStreams][kRankTiles];
};

/// The workspace. Values of the rank are stored as the fragments that a warp's lanes hold.
struct Mixing {
  MixStreams op;
  Strips down, inject, up;
  DownTile* down_tiles;  ///< [stream, tile]
  UpTiles* up_tiles;     ///< [tile]
  Quad* projected;       ///< [warp's tokens, stream, 8 ranks, lane], the last for `inject`
  Fragment* low;         ///< [warp's tokens, 16 ranks, lane]
  float* scales;         ///< [token, stream]

  __device__ int tiles() const { return op.out.cols / kTileCols; }
  __device__ Quad& projection(int64_t warp, int stream, int eight) const {
    return projected[((warp * kStreams + stream) * (kRank / 8 + 1) + eight) * kWarp + lane_id()];
  }
};

/// The place in a fragment that stands for a column of the residual.
__device__ int fragment_place(int col) { return (col & ~14) | (col & 2) << 2 | (col & 12) >> 1; }

// A warp expands a strip's tile. The first index counts strips of `down`, then one of `inject`; or
// past those, tiles of `up`. The second counts tiles of the residual.
__global__ void __launch_bounds__(kThreads) expand(const __grid_constant__ Mixing mixing) {
  const int index = blockIdx.x * kWarps + warp_id();
  const int in_up = index - kRankSteps - 1;
  if (in_up >= kRankSteps) return await_inputs();
  const Strips& matrix = in_up >= 0 ? mixing.up : in_up == -1 ? mixing.inject : mixing.down;
  const int strip = in_up >= 0 ? blockIdx.y * 4 + in_up % 4 : index % kRankSteps;
  const int tile = in_up >= 0 ? in_up / 4 : blockIdx.y;

  float2 weights[kTilePairs] = {};
  if (strip < matrix.count() && tile < matrix.tiles()) {
    decode_exactly(matrix.type, matrix.strip(strip), tile, lane_id(), weights);
  }
  if (in_up < 0) {
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      const float* gain = mixing.op.gain + tile * kTileCols + pair_col(lane_id(), pair);
      weights[pair] = {weights[pair].x * gain[0], weights[pair].y * gain[1]};
    }
  }
  __shared__ Tile<kStripRows> strips[kWarps];
  Tile<kStripRows>& expanded = strips[warp_id()];
#pragma unroll
  for (int pair = 0; pair < kTilePairs; ++pair) {
    const int row = pair_row(lane_id(), pair);
    const int col = pair_col(lane_id(), pair);
    (in_up >= 0 ? expanded.at(fragment_place(row), col) : expanded.at(row, fragment_place(col))) =
        pack_bf16(weights[pair].x, weights[pair].y);
  }
  __syncwarp();
  await_inputs();
  auto& up_tiles = mixing.up_tiles[blockIdx.y % mixing.tiles()].tiles[blockIdx.y / mixing.tiles()];
  void* to = in_up >= 0 ? up_tiles[tile].pairs[strip % 4 * kStripRows]
                        : mixing.down_tiles[tile].pairs[index * kStripRows];
  const int rows = in_up == -1 ? 8 : kStripRows;
  for (int i = lane_id(); i < rows * 8; i += kWarp) {
    static_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(&expanded)[i];
  }
}

/// A lane's two tokens. Past the end they repeat the last one, and are not written.
struct LaneTokens {
  int row[2];
  bool exists[2];

  __device__ LaneTokens(int warp, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = warp * kWarpTokens + sum_row(2 * half);
      row[half] = min(token, rows - 1);
      exists[half] = token < rows;
    }
  }
};

/// A lane's share of 64 columns of its tokens: element [i][half] starts 16 i columns on.
using LaneQuads = Quad[4][2];

template <int kCount>
__device__ void await_sums(Sums (&sums)[kCount]) {
  wgmma::await<0>();
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) wgmma::pin(sums[i / 4][i % 4]);
}

struct alignas(1024) Ring {
  DownTile stages[kStages];
  Barrier full[kStages], empty[kStages];

  __device__ void request(const DownTile* from, int tile) {
    const int stage = tile % kStages;
    empty[stage].wait(tile / kStages + 1);
    full[stage].arrive_expecting(sizeof(DownTile));
    copy_bulk(&stages[stage], from + tile, sizeof(DownTile), full[stage]);
  }
};

template <bool kUpdates>
__global__ void __launch_bounds__(kThreads, 1) project(Mixing mixing, Accumulate pending) {
  extern __shared__ Ring rings[];
  Ring& ring = rings[0];
  if (threadIdx.x < kStages) {
    ring.full[threadIdx.x].reset(1);
    ring.empty[threadIdx.x].reset(kWarps);
  }
  __syncthreads();
  await_inputs();

  const Tensor& residual = mixing.op.residual;
  const int stream = blockIdx.x % kStreams;
  const int warp = blockIdx.x / kStreams * kWarps + warp_id();
  const int tiles = mixing.tiles();
  const int first_col = stream * tiles * kTileCols;
  const LaneTokens tokens(warp, residual.rows);
  const auto request_weights = [&](int tile) {
    if (threadIdx.x == 0 && tile < tiles) ring.request(mixing.down_tiles + stream * tiles, tile);
    __syncwarp();
  };
  LaneQuads x;
  uint2 update[4][2];
  const auto load_tokens = [&](int tile) {
    const int col = tile * kTileCols + 4 * lane_in_group();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i % 4][i / 4] =
          load_quad(residual.row<float>(tokens.row[i / 4]) + first_col + col + i % 4 * 16);
      if constexpr (kUpdates) {
        update[i % 4][i / 4] = *reinterpret_cast<const uint2*>(
            pending.update.row<BFloat16>(tokens.row[i / 4]) + col + i % 4 * 16);
      }
    }
  };
  for (int tile = 0; tile < kStagesAhead; ++tile) request_weights(tile);
  load_tokens(0);
  const float weights[2] = {update_weight(pending, tokens.row[0], stream),
                            update_weight(pending, tokens.row[1], stream)};

  Sums sums[kRank / 8] = {};
  Sums inject_sums = {};
  float squares[2] = {};
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    request_weights(tile + kStagesAhead);
    Fragment a[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int step = i % 4;
      const int half = i / 4;
      Quad& quad = x[step][half];
      if constexpr (kUpdates) {
        const float2 left = unpack_bf16(update[step][half].x);
        const float2 right = unpack_bf16(update[step][half].y);
        quad.add(weights[half], {left.x, left.y, right.x, right.y});
        float* to = residual.row<float>(tokens.row[half]) + first_col + tile * kTileCols;
        if (tokens.exists[half]) reinterpret_cast<Quad*>(to)[4 * step + lane_in_group()] = quad;
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) squares[half] = fmaf(quad[j], quad[j], squares[half]);
      wgmma::pin(a[step][half] = pack_bf16(quad[0], quad[1]));
      wgmma::pin(a[step][half + 2] = pack_bf16(quad[2], quad[3]));
    }
    if (tile + 1 < tiles) load_tokens(tile + 1);

    DownTile& stage = ring.stages[tile % kStages];
    ring.full[tile % kStages].wait(tile / kStages);
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      const Fragment b =
          load_matrices(&stage.at(kRank + lane_id() % 8, 16 * step + lane_id() / 8 * 8));
      mma_bf16(inject_sums, a[step], b[0], b[1]);
      mma_bf16(inject_sums, a[step + 1], b[2], b[3]);
    }
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < 4 * kRankTiles; ++i) {
      const int first = i % kRankTiles * kTileCols;
      const int step = i / kRankTiles;
      wgmma::multiply(&sums[first / 8], a[step], wgmma::describe(&stage) + first * 8 + 2 * step);
    }
    wgmma::commit();
    await_sums(sums);
    if (lane_id() == 0) ring.empty[tile % kStages].arrive();
  }

  float scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    squares[half] += __shfl_xor_sync(kAllLanes, squares[half], 1);
    squares[half] += __shfl_xor_sync(kAllLanes, squares[half], 2);
    scales[half] = inverse_rms(squares[half], tiles * kTileCols, mixing.op.epsilon) / kStreams;
    if (tokens.exists[half]) mixing.scales[tokens.row[half] * kStreams + stream] = scales[half];
  }
#pragma unroll
  for (int i = 0; i <= kRank / 8; ++i) {
    const Sums& s = i < kRank / 8 ? sums[i] : inject_sums;
    mixing.projection(warp, stream, i) = {s[0] * scales[0], s[1] * scales[0], s[2] * scales[1],
                                          s[3] * scales[1]};
  }
}

// A warp sums 16 ranks of 16 tokens over the streams, or their `inject`.
__global__ void __launch_bounds__(kThreads) activate(Mixing mixing) {
  await_inputs();
  const int warp = blockIdx.x * kWarps + warp_id();
  const int step = blockIdx.y;
  Quad sums[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kStreams; ++i) {
    sums[i % 2].add(1, mixing.projection(warp, i / 2, min(2 * step + i % 2, kRank / 8)));
  }
  if (step < kRankSteps) {
    Fragment low;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      low[j] = pack_bf16(silu(sums[j / 2][j % 2 * 2]), silu(sums[j / 2][j % 2 * 2 + 1]));
    }
    mixing.low[(int64_t{warp} * kRankSteps + step) * kWarp + lane_id()] = low;
    return;
  }
  const Tensor& out = mixing.op.inject_weights;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int row = warp * kWarpTokens + sum_row(j);
    if (row < out.rows && sum_col(j) < kStreams)
      out.row<float>(row)[sum_col(j)] = 2 * sigmoid(sums[0][j]);
  }
}

struct alignas(1024) Gating {
  UpTiles up;
  Quad residual[2][kBlockTokens][kTileCols / 4];  ///< of two streams
  Quad gains[kStreams][kTileCols / 4];
  Barrier full;

  /// `token` counts within the warp's.
  __device__ Quad& quad(int stream, int token, int index) {
    return residual[stream % 2][warp_id() * kWarpTokens + token][index ^ token % 2 * 4];
  }
};

__global__ void __launch_bounds__(kThreads, 1) blend(Mixing mixing) {
  extern __shared__ Gating gatings[];
  Gating& gating = gatings[0];
  const MixStreams& op = mixing.op;
  const int first_col = blockIdx.x * kTileCols;
  if (threadIdx.x == 0) gating.full.reset(1);
  await_inputs();
  if (threadIdx.x == 0) {
    gating.full.arrive_expecting(sizeof(UpTiles));
    copy_bulk(&gating.up, mixing.up_tiles + blockIdx.x, sizeof(UpTiles), gating.full);
  }
  gating.gains[threadIdx.x / kTileCols][threadIdx.x % kTileCols / 4][threadIdx.x % 4] =
      op.gain[threadIdx.x / kTileCols * op.out.cols + first_col + threadIdx.x % kTileCols];
  __syncthreads();

  const int col = first_col + 4 * lane_in_group();
  const int stride = gridDim.y * kWarps;
  int warp = blockIdx.y * kWarps + warp_id();
  // Streams past the last belong to the warp's next tokens.
  const auto request_stream = [&](int stream) {
    const int first = (warp + stream / kStreams * stride) * kWarpTokens;
    const float* from = op.residual.row<float>(0) + stream % kStreams * op.out.cols + first_col +
                        lane_id() % 16 * 4;
#pragma unroll
    for (int i = 0; i < kWarpTokens; i += 2) {
      const int token = i + lane_id() / 16;
      const int64_t row = min(first + token, op.out.rows - 1);
      copy_async(&gating.quad(stream, token, lane_id() % 16), from + row * op.residual.cols);
    }
    commit_copies();
  };
  Fragment low[kRankSteps];
  Quad scales[2];
  const auto load_tokens = [&](int of_warp) {
    const LaneTokens tokens(of_warp, op.out.rows);
    const int64_t first = int64_t{tokens.row[0] / kWarpTokens} * kRankSteps;
#pragma unroll
    for (int step = 0; step < kRankSteps; ++step) {
      low[step] = mixing.low[(first + step) * kWarp + lane_id()];
    }
    scales[0] = load_quad(mixing.scales + tokens.row[0] * kStreams);
    scales[1] = load_quad(mixing.scales + tokens.row[1] * kStreams);
  };
  request_stream(0);
  request_stream(1);
  load_tokens(warp);
  gating.full.wait(0);
#pragma unroll 1
  for (int first = blockIdx.y * kBlockTokens; first < op.out.rows;
       first += gridDim.y * kBlockTokens, warp += stride) {
    LaneQuads mixed = {};
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      Sums gates[kTileCols / 8] = {};
#pragma unroll
      for (int i = 0; i < kTileCols / 2; ++i) wgmma::pin(gates[i / 4][i % 4]);
      wgmma::begin();
#pragma unroll
      for (int step = 0; step < kRankSteps; ++step) {
        wgmma::multiply(gates, low[step],
                        wgmma::describe(&gating.up.tiles[stream][step / 4]) + step % 4 * 2);
      }
      wgmma::commit();
      await_copies<1>();
      __syncwarp();
      LaneQuads x;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int index = i % 4 * 4 + lane_in_group();
        const Quad gain = gating.gains[stream][index];
        Quad& quad = x[i % 4][i / 4] = gating.quad(stream, sum_row(i / 4 * 2), index);
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma::pin(quad[j] *= scales[i / 4][stream] * gain[j]);
      }
      __syncwarp();
      request_stream(stream + 2);
      await_sums(gates);
      if (stream == kStreams - 1) load_tokens(warp + stride);
#pragma unroll
      for (int i = 0; i < kTileCols / 2; ++i) {
        const int step = i / 8;
        const int half = i / 4 % 2;
        const float gate = quick_sigmoid(gates[2 * step + i % 4 / 2][2 * half + i % 2]);
        mixed[step][half][i % 4] = fmaf(gate, x[step][half][i % 4], mixed[step][half][i % 4]);
      }
    }
    const LaneTokens tokens(warp, op.out.rows);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!tokens.exists[i / 4]) break;
      store_quad(op.out.row<BFloat16>(tokens.row[i / 4]) + col + i % 4 * 16, mixed[i % 4][i / 4]);
    }
  }
  await_copies<0>();
}

}  // namespace

bool mixes_in_two_passes(const MixStreams& op, const Queue& queue) {
  return queue.warpgroup_mma && op.arithmetic.phase == Phase::kPrefill &&
         op.out.type == DType::kBF16 && op.streams() == kStreams && op.down.rows <= kRank &&
         op.out.cols % kTileCols == 0;
}

void mix_in_two_passes(const MixStreams& op, const Accumulate& pending, Launcher& launcher) {
  const bool updates = pending.update && pending.update.type == DType::kBF16;
  if (pending.update && !updates) run(pending, launcher);

  const int tiles = op.out.cols / kTileCols;
  const int64_t groups = ceil_div(op.out.rows, kBlockTokens);
  const int64_t lanes = groups * kThreads;
  Arena& workspace = launcher.workspace();
  const Mixing mixing{.op = op,
                      .down = op.down,
                      .inject = op.inject ? Strips(op.inject) : Strips(),
                      .up = op.up,
                      .down_tiles = workspace.take<DownTile>(kStreams * tiles),
                      .up_tiles = workspace.take<UpTiles>(tiles),
                      .projected = workspace.take<Quad>(lanes * kStreams * (kRank / 8 + 1)),
                      .low = workspace.take<Fragment>(lanes * kRankSteps),
                      .scales = workspace.take<float>(int64_t{op.out.rows} * kStreams)};
  launcher.launch(
      expand, {blocks(ceil_div(2 * kRankSteps + 1, kWarps), kStreams * tiles), kThreads}, mixing);
  launcher.launch(updates ? project<true> : project<false>,
                  {blocks(groups * kStreams), kThreads, sizeof(Ring)}, mixing, pending);
  launcher.launch(activate, {blocks(groups, kRankSteps + (op.inject ? 1 : 0)), kThreads}, mixing);
  const auto shares =
      static_cast<int>(std::clamp<int64_t>(launcher.queue().multiprocessors / tiles, 1, groups));
  launcher.launch(blend, {blocks(tiles, shares), kThreads, sizeof(Gating)}, mixing);
}

}  // namespace godwit::cuda
