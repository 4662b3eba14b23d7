// A hyper-connection's read side.
//
// Decoding runs it twice per layer on 7 MB of weights, so launches cost more than bytes, and it
// takes two: the previous block's update and the norm ride in the first product's prologue, and
// the gates in the second's epilogue. Prefill uses the general products.
#include "backends/cuda/matvec.cuh"
#include "backends/cuda/products.cuh"
#include "backends/cuda/residual.cuh"

namespace godwit::cuda {
namespace {

constexpr int kDownWarps = 8;
constexpr int kThreads = kDownWarps * kWarp;

struct DecodeMix {
  MixStreams op;
  Accumulate pending;
  Strips down, inject, up;
  int streams;
  /// Per (row, stream): its share of `down N`, of `inject N`, then its inverse rms.
  Tensor shares;

  __device__ float* share(int row, int stream) const {
    return shares.row<float>(row * streams + stream);
  }

  __device__ float mean_share(int row, int col) const {
    float sum = 0;
#pragma unroll
    for (int stream = 0; stream < MixStreams::kMaxStreams; ++stream) {
      if (stream < streams) sum += share(row, stream)[col];
    }
    return sum / float(streams);
  }
};

// A block multiplies one stream by its columns of one strip. The product is linear, so the rms is
// divided out afterwards and the prologue needs no reduction.
__global__ void __launch_bounds__(kThreads, 3) project_down(const __grid_constant__ DecodeMix mix) {
  __shared__ PartialSums<kDownWarps> partial;
  __shared__ float squares[kMatvecTokens][kDownWarps];
  const MixStreams& op = mix.op;
  const int width = op.out.cols;
  const int stream = blockIdx.y;
  const TokenGroup group = TokenGroup::of(blockIdx.z, op.out.rows);
  const bool is_inject = blockIdx.x == mix.down.count();
  const Strips& weight = is_inject ? mix.inject : mix.down;
  const int index = is_inject ? 0 : blockIdx.x;
  const TileRange tiles{stream * width / kTileCols, (stream + 1) * width / kTileCols};
  const int stream_bytes = weight.strip_bytes / mix.streams;
  const float* gain = op.gain + stream * width;
  prefetch(weight.strip(index) + stream * stream_bytes, stream_bytes);
  prefetch(gain, width * sizeof(float));
  await_inputs();

  BFloat16* staged = dynamic_shared<BFloat16>();
  const int stride = SharedTokens::stride_for(width / kTileCols);
  for (int token = 0; token < group.count; ++token) {
    float sum = 0;
#pragma unroll 3
    for (int col = threadIdx.x * 4; col < width; col += kThreads * 4) {
      Quad x = updated_quad(op.residual, mix.pending, group.first + token, stream, width, col);
      const Quad gains = load_quad(gain + col);
      sum += x.squares();
      for (int i = 0; i < 4; ++i) x[i] *= gains[i];
      store_quad(staged + token * stride + col, x);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) squares[token][warp_id()] = sum;
  }
  __syncthreads();

  Sums sums = {};
  multiply_strip(weight.type, weight.strip(index), tiles.share(warp_id(), kDownWarps),
                 SharedTokens{staged, stride, group.count, tiles.first}, sums);
  partial.put(sums);
  __syncthreads();

  const int token = finished_token();
  const int col = index * kStripRows + finished_row();
  if (token >= group.count || col >= weight.rows) return;
  float sum = 0;
  for (int warp = 0; warp < kDownWarps; ++warp) sum += squares[token][warp];
  const float scale = inverse_rms(sum, width, op.epsilon);
  float* share = mix.share(group.first + token, stream);
  share[is_inject ? mix.down.rows + col : col] = scale * partial.total(token, finished_row());
  if (col == 0 && !is_inject) share[mix.shares.cols - 1] = scale;
}

// A block owns 16 columns of the output and of every stream, and a warp takes a stream. Nothing
// else reads those columns now, so this is where the pending update is stored.
__global__ void __launch_bounds__(kThreads, 2) gate_streams(const __grid_constant__ DecodeMix mix) {
  __shared__ PartialSums<MixStreams::kMaxStreams> partial;
  const MixStreams& op = mix.op;
  const int stream = warp_id();
  const int first_col = blockIdx.x * kStripRows;
  const int first_in_stream = stream * op.out.cols + first_col;
  const TokenGroup group = TokenGroup::of(blockIdx.y, op.out.rows);
  const std::byte* strip = mix.up.strip(first_in_stream / kStripRows);
  prefetch(strip, mix.up.strip_bytes, lane_id(), kWarp);
  await_inputs();

  Sums values, scales;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int row = group.first + min(sum_col(j), group.count - 1);
    values[j] =
        sum_col(j) < group.count ? op.residual.row<float>(row)[first_in_stream + sum_row(j)] : 0;
    scales[j] = mix.share(row, stream)[mix.shares.cols - 1] * op.gain[first_in_stream + sum_row(j)];
    if (mix.pending.update) {
      values[j] = fmaf(update_weight(mix.pending, row, stream),
                       mix.pending.update.load(row, first_col + sum_row(j)), values[j]);
    }
  }

  BFloat16* staged = dynamic_shared<BFloat16>();
  const int stride = SharedTokens::stride_for(mix.up.tiles());
  for (int token = 0; token < group.count; ++token) {
#pragma unroll 3
    for (int col = threadIdx.x; col < mix.up.tiles() * kTileCols; col += blockDim.x) {
      const float low = mix.mean_share(group.first + token, min(col, mix.up.cols - 1));
      staged[token * stride + col] = BFloat16(silu(low));
    }
  }
  __syncthreads();

  Sums gates = {};
  multiply_strip(mix.up.type, strip, {0, mix.up.tiles()},
                 SharedTokens{staged, stride, group.count, 0}, gates);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    gates[j] = sigmoid(gates[j]) * values[j] * scales[j];
    if (mix.pending.update && sum_col(j) < group.count) {
      op.residual.row<float>(group.first + sum_col(j))[first_in_stream + sum_row(j)] = values[j];
    }
  }
  partial.put(gates);
  __syncthreads();

  for (int token = finished_token(); token < group.count; token += blockDim.x / kStripRows) {
    const int row = group.first + token;
    const int i = finished_row();
    op.out.store(row, first_col + i, partial.total(token, i, 0, mix.streams) / float(mix.streams));
    if (blockIdx.x == 0 && i < mix.inject.rows) {
      op.inject_weights.row<float>(row)[i] = 2 * sigmoid(mix.mean_share(row, mix.down.rows + i));
    }
  }
}

void mix_in_two_launches(const MixStreams& op, const Accumulate& pending, Launcher& launcher) {
  const int streams = op.streams();
  const int rows = op.out.rows;
  const DecodeMix mix{
      op,
      pending,
      op.down,
      op.inject,
      op.up,
      streams,
      workspace_tensor(launcher, DType::kF32, rows * streams, op.down.rows + streams + 1)};
  const int groups = ceil_div(rows, kMatvecTokens);
  const auto staged_bytes = [&](int tiles) {
    return sizeof(BFloat16) * std::min(rows, kMatvecTokens) * SharedTokens::stride_for(tiles);
  };
  launcher.launch(project_down,
                  {blocks(mix.down.count() + mix.inject.count(), streams, groups), kThreads,
                   staged_bytes(op.out.cols / kTileCols)},
                  mix);
  launcher.launch(
      gate_streams,
      {blocks(op.out.cols / kStripRows, groups), streams * kWarp, staged_bytes(mix.up.tiles())},
      mix);
}

// `op.inject_weights` holds `inject N` on entry.
__global__ void activate(MixStreams op, Tensor projected, Tensor low) {
  await_inputs();
  const int row = blockIdx.x;
  const float mean = 1 / float(op.streams());
  for (int col = threadIdx.x; col < low.cols; col += kThreads) {
    low.store(row, col, silu(projected.load(row, col) * mean));
  }
  if (op.inject && threadIdx.x < op.streams()) {
    float& weight = op.inject_weights.row<float>(row)[threadIdx.x];
    weight = 2 * sigmoid(weight * mean);
  }
}

__global__ void blend(Tensor gates, Tensor normed, Tensor out) {
  await_inputs();
  const int row = blockIdx.x;
  const float mean = float(out.cols) / float(gates.cols);
  for (int col = threadIdx.x * 4; col < out.cols; col += kThreads * 4) {
    Quad sum = {};
#pragma unroll 4
    for (int at = col; at < gates.cols; at += out.cols) {
      const Quad gate = load_quad(gates, row, at);
      const Quad x = load_quad(normed, row, at);
      for (int i = 0; i < 4; ++i) sum[i] += mean * sigmoid(gate[i]) * x[i];
    }
    store_quad(out, row, col, sum);
  }
}

void mix_by_parts(const MixStreams& op, const Accumulate& pending, Launcher& launcher) {
  const int rows = op.out.rows;
  const Tensor normed = workspace_tensor(launcher, op.out.type, rows, op.residual.cols);
  const Tensor projected = workspace_tensor(launcher, DType::kF32, rows, op.down.rows);
  const Tensor low = workspace_tensor(launcher, op.out.type, rows, op.down.rows);
  const Tensor gates = workspace_tensor(launcher, op.out.type, rows, op.residual.cols);

  norm_streams({op.residual, op.gain, op.epsilon, normed}, op.streams(), pending, launcher);
  run(Linear{op.arithmetic, normed, {{op.down, projected}, {op.inject, op.inject_weights}}},
      launcher);
  launcher.launch(activate, {blocks(rows), kThreads}, op, projected, low);
  run(Linear{op.arithmetic, low, {{op.up, gates}}}, launcher);
  launcher.launch(blend, {blocks(rows), kThreads}, gates, normed, op.out);
}

}  // namespace

void run(const MixStreams& op, Launcher& launcher, const Accumulate& pending) {
  constexpr int kWidestStaged = 5120;
  const bool fits =
      op.out.cols % kTileCols == 0 && std::max<int64_t>(op.out.cols, op.down.rows) <= kWidestStaged;
  (takes_matvec(op.arithmetic) && fits ? mix_in_two_launches : mix_by_parts)(op, pending, launcher);
}

}  // namespace godwit::cuda
