// Gated delta rule, token by token in float32, optionally with the convolution before it and the
// gated norm after it.
// Mapping:  a block owns one head of one run. A thread keeps 32 rows of one column of the state in
//           registers for the whole run.
// Sync:     S^T k and S^T q are taken together, before the update and on unnormalised k and q, so
//           that one exchange through shared memory serves a token.
// Roofline: 6.3 MB of state traffic per sequence and layer, 2.1 us.
#include "backends/cuda/recurrent.cuh"

namespace godwit::cuda {
namespace {

constexpr int kBands = 4;
constexpr int kBandRows = kDeltaDim / kBands;
constexpr int kThreads = kBands * kDeltaDim;

enum Input { kQuery, kKey, kValue, kInputs };

struct Shared {
  alignas(16) float inputs[kInputs][kDeltaDim];  // zero past a head's width
  float2 recalled[kBands][kDeltaDim];            // each band's share of S^T k and S^T q
  float out[kDeltaDim];
};

// Without `conv.x` the inputs are read as they are, and without `norm.x` the output is written so.
__global__ void __launch_bounds__(kThreads, 1) step(GatedDelta op, Conv conv, GatedNorm norm) {
  __shared__ Shared shared;
  const DeltaHeads& heads = op.heads;
  const int head = blockIdx.x;
  const Run run = op.table.runs[blockIdx.y];
  const int band = threadIdx.x / kDeltaDim;
  const int col = threadIdx.x % kDeltaDim;
  const int first_row = band * kBandRows;
  float* stored = op.state + heads.state_offset(run.slot, head);

  // The first three bands also fetch one input each.
  const bool has_input = band < kInputs && col < (band == kValue ? heads.value_dim : heads.key_dim);
  const int input_col = col + (band == kQuery ? heads.query_column(head)
                               : band == kKey ? heads.key_column(head)
                                              : heads.value_column(head));
  prefetch(stored, heads.key_dim * heads.value_dim * sizeof(float));
  if (conv.x && has_input) {
    prefetch_line(conv.kernel + input_col * conv.taps);
    for (int i = 0; i < conv.history.length; ++i)
      prefetch_line(conv.history.at(run.slot, i) + input_col);
  }
  if (norm.x) prefetch(norm.gain, norm.head_dim * sizeof(float));
  prefetch_line(op.decay_rate + head);
  prefetch_line(op.a_bias + head);
  await_inputs();

  const auto holds = [&](int i) { return first_row + i < heads.key_dim && col < heads.value_dim; };
  float state[kBandRows];
#pragma unroll
  for (int i = 0; i < kBandRows; ++i) {
    state[i] = run.position > 0 && holds(i) ? stored[(first_row + i) * heads.value_dim + col] : 0;
  }

  for (int token = 0; token < run.rows; ++token) {
    const int row = run.first_row + token;
    const int position = run.position + token;
    const float decay = expf(log_decay(op, row, head));
    const float strength = write_strength(op, row, head);
    float input = 0;
    if (has_input && conv.x) {
      input = rounded_to(op.qkv.type, convolve(conv, run, position, input_col));
      const int first_sharer =
          heads.tiled ? heads.key_head(head) : head - head % (heads.value_heads / heads.key_heads);
      if (band == kValue || head == first_sharer) {
        conv.history.at(run.slot, position)[input_col] = conv.x.load(row, input_col);
      }
    } else if (has_input) {
      input = op.qkv.load(row, input_col);
    }
    if (band < kInputs) shared.inputs[band][col] = input;
    __syncthreads();

    float2 recalled = {};
    float key[kBandRows];
#pragma unroll
    for (int i = 0; i < kBandRows; ++i) {
      key[i] = shared.inputs[kKey][first_row + i];
      recalled.x += state[i] * key[i];
      recalled.y += state[i] * shared.inputs[kQuery][first_row + i];
    }
    shared.recalled[band][col] = recalled;
    const Quad q = load_quad(&shared.inputs[kQuery][lane_id() * 4]);
    const Quad k = load_quad(&shared.inputs[kKey][lane_id() * 4]);
    const float value = shared.inputs[kValue][col];
    const float key_scale = rsqrtf(warp_sum(k.squares()) + GatedDelta::kEpsilon);
    const float query_scale =
        rsqrtf((warp_sum(q.squares()) + GatedDelta::kEpsilon) * heads.key_dim);
    const float overlap = warp_sum(q[0] * k[0] + q[1] * k[1] + q[2] * k[2] + q[3] * k[3]);
    __syncthreads();

    recalled = {};
#pragma unroll
    for (int b = 0; b < kBands; ++b) {
      recalled.x += shared.recalled[b][col].x;
      recalled.y += shared.recalled[b][col].y;
    }
    const float update = strength * key_scale * (value - decay * key_scale * recalled.x);
#pragma unroll
    for (int i = 0; i < kBandRows; ++i) state[i] = decay * state[i] + key[i] * update;
    const float out = query_scale * (decay * recalled.y + overlap * update);

    if (!norm.x) {
      if (band == 0 && col < heads.value_dim) op.out.store(row, head * heads.value_dim + col, out);
      continue;
    }
    if (band == 0) shared.out[col] = rounded_to(op.out.type, out);
    __syncthreads();
    if (warp_id() == 0) norm_and_gate(norm, row, head, [&](int i) { return shared.out[i]; });
  }

#pragma unroll
  for (int i = 0; i < kBandRows; ++i) {
    if (holds(i)) stored[(first_row + i) * heads.value_dim + col] = state[i];
  }
}

}  // namespace

void run_delta_block(const Conv& conv, const GatedDelta& delta, const GatedNorm& norm,
                     Launcher& launcher) {
  need(std::max(delta.heads.key_dim, delta.heads.value_dim) <= kDeltaDim,
       "delta-net heads at most 128 wide");
  launcher.launch(step, {blocks(delta.heads.value_heads, delta.table.run_count), kThreads}, delta,
                  conv, norm);
}

void run(const GatedDelta& op, Launcher& launcher) {
  const bool chunked = op.table.phase == Phase::kPrefill && op.precision == Precision::kFast &&
                       op.heads.key_dim == kDeltaDim && op.heads.value_dim == kDeltaDim;
  if (chunked) return delta_by_chunks(op, launcher);
  run_delta_block({}, op, {}, launcher);
}

}  // namespace godwit::cuda
