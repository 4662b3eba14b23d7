// Norms, rope and cache writes ahead of attention and its indexer. A warp owns one head of one row.
#include "backends/cuda/recurrent.cuh"

namespace godwit::cuda {
namespace {

constexpr int kWarps = 4;

/// store(i, rope(rms(x) * gain)[i]) for a head whose element i is load(i), turned for the token
/// `back` places before `row`. Without a gain there is no norm.
template <class Load, class Store>
__device__ void norm_and_rotate(int dim, const float* gain, float epsilon, const Rope& rope,
                                const Row& row, int back, Load load, Store store) {
  float* head = dynamic_shared<float>() + warp_id() * dim;
  float squares = 0;
#pragma unroll 8
  for (int i = lane_id(); i < dim; i += kWarp) {
    const float x = load(i);
    squares += x * x;
    head[i] = gain ? x * gain[i] : x;
  }
  const float scale = gain ? inverse_rms(warp_sum(squares), dim, epsilon) : 1;
  __syncwarp();
  for (int i = lane_id(); i < rope.pairs; i += kWarp) {
    // Reducing the angle in double keeps it exact at any depth without sincosf's slow path.
    const double turns =
        double(float(row.rope_position[i % 3] - back) * rope.frequencies[i]) * 0.15915494309189535;
    float sin, cos;
    sincospif(float(2 * (turns - rint(turns))), &sin, &cos);
    const float first = head[i] * scale * rope.amplitude;
    const float second = head[i + rope.pairs] * scale * rope.amplitude;
    store(i, first * cos - second * sin);
    store(i + rope.pairs, second * cos + first * sin);
  }
  for (int i = 2 * rope.pairs + lane_id(); i < dim; i += kWarp) store(i, head[i] * scale);
}

__device__ auto head_of(const Tensor& x, int row, int first) {
  return [=](int i) { return x.load(row, first + i); };
}

__device__ auto into(const Tensor& out, int row, int first) {
  return [=](int i, float value) { out.store(row, first + i, value); };
}

__device__ auto into(const CachePlane& plane, int64_t offset) {
  return [=](int i, float value) { store_element(plane.data, plane.type, offset + i, value); };
}

// Query heads come first, then key heads, then value heads.
__global__ void prepare_attention(PrepareAttention op) {
  const int r = blockIdx.x;
  const Row& row = op.table.rows[r];
  const int dim = op.keys.dim;
  const int head = blockIdx.y * kWarps + warp_id();
  const int cache_head = head - op.q_out.cols / dim;
  await_inputs();
  if (cache_head < 0) {
    norm_and_rotate(dim, op.q_gain, op.epsilon, op.rope, row, 0,
                    head_of(op.q, r, head * dim * (op.q.cols / op.q_out.cols)),
                    into(op.q_out, r, head * dim));
  } else if (cache_head < op.keys.heads) {
    norm_and_rotate(dim, op.k_gain, op.epsilon, op.rope, row, 0, head_of(op.k, r, cache_head * dim),
                    into(op.keys, op.keys.offset(op.table, row.slot, cache_head, row.position)));
  } else if (const int value_head = cache_head - op.keys.heads; value_head < op.values.heads) {
    norm_and_rotate(
        dim, nullptr, 0, {}, row, 0, head_of(op.v, r, value_head * dim),
        into(op.values, op.values.offset(op.table, row.slot, value_head, row.position)));
  }
}

// Query heads come first, then the key of the block that this row ends.
__global__ void prepare_index(PrepareIndex op) {
  const int r = blockIdx.x;
  const Row& row = op.table.rows[r];
  const int dim = op.k.cols;
  const int first = (blockIdx.y * kWarps + warp_id()) * dim;
  const Run run = op.table.runs[row.run];
  await_inputs();
  if (first < op.q.cols) {
    norm_and_rotate(dim, op.q_gain, op.epsilon, op.rope, row, 0, head_of(op.q, r, first),
                    into(op.q_out, r, first));
  } else if (first == op.q.cols && (row.position + 1) % op.block_tokens == 0) {
    const int back = op.block_tokens - 1;
    const auto mean = [&](int i) {
      float sum = 0;
      for (int p = row.position - back; p <= row.position; ++p)
        sum += op.pending.recall(op.k, run, p, i);
      return sum / float(op.block_tokens);
    };
    const int block = row.position / op.block_tokens;
    norm_and_rotate(dim, op.k_gain, op.epsilon, op.rope, row, back, mean,
                    into(op.block_keys, op.block_keys.offset(op.table, row.slot, 0, block)));
  }
}

Grid head_grid(int rows, int heads, int dim) {
  return {blocks(rows, ceil_div(heads, kWarps)), kWarps * kWarp, sizeof(float) * kWarps * dim};
}

}  // namespace

void run(const PrepareAttention& op, Launcher& launcher) {
  const int heads = op.q_out.cols / op.keys.dim + 2 * op.keys.heads;
  launcher.launch(prepare_attention, head_grid(op.q.rows, heads, op.keys.dim), op);
}

void run(const PrepareIndex& op, Launcher& launcher) {
  launcher.launch(prepare_index, head_grid(op.q.rows, op.q.cols / op.k.cols + 1, op.k.cols), op);
  remember(op.table, op.k, op.pending, launcher);
}

}  // namespace godwit::cuda
