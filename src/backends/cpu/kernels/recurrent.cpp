// The convolution and the gated delta rule.
#include "backends/cpu/kernels/kernels.h"

GODWIT_BEGIN_KERNELS
namespace {

/// A task owns this many channels of every run, and so of the history too.
constexpr int kConvChannels = 256;

void convolve(const Conv& op, int col, float* taps) {
  const int count = std::min(kConvChannels, op.x.cols - col);
  for (int tap = 0; tap < op.taps; ++tap) {
    for (int i = 0; i < count; ++i) taps[tap * count + i] = op.kernel[(col + i) * op.taps + tap];
  }
  for (const Run& run : std::span(op.table.runs, op.table.run_count)) {
    for (int i = 0; i < run.rows; ++i) {
      float* out = op.out.row<float>(run.first_row + i) + col;
      std::fill_n(out, count, 0.0f);
      for (int tap = 0; tap < op.taps; ++tap) {
        const int position = run.position + i - op.reach() + tap * op.dilation;
        if (position < 0) continue;
        transform(
            out, count, [&](Floats sum, Floats weight, Floats x) { return fma(weight, x, sum); },
            out, taps + tap * count, recall(op.history, op.x, run, position) + col);
      }
      transform(out, count, [&](Floats sum) { return silu(sum); }, out);
    }
    remember(op.history, op.x, run, col, count);
  }
}

// The delta rule.
// Mapping:  a task is one head of one run. The state's columns are independent, so it is copied
//           into strips that fit the L1 cache, and a batch of tokens passes over one at a time.
// Roofline: four operations per element and token; for a single token, reading the state.

constexpr int kStripVectors = 4;
constexpr int kStripCols = kStripVectors * kLanes;
constexpr int kBatchTokens = 64;

/// One token of one head. `q` and `k` are not yet normalised.
struct Token {
  const float *q, *k, *v;
  float* out;
  float q_scale, k_scale;
  float q_dot_k;
  float decay, beta;
};

Token read_token(const GatedDelta& op, int row, int head) {
  const DeltaHeads& heads = op.heads;
  const int dim = heads.key_dim;
  const float* qkv = op.qkv.row<float>(row);
  const float* q = qkv + heads.query_column(head);
  const float* k = qkv + heads.key_column(head);
  const float a = op.a.row<float>(row)[head] + op.a_bias[head];
  const float softplus = std::max(a, 0.0f) + std::log1p(std::exp(-std::abs(a)));
  return {.q = q,
          .k = k,
          .v = qkv + heads.value_column(head),
          .out = op.out.row<float>(row) + head * heads.value_dim,
          .q_scale = 1 / std::sqrt((dot(q, q, dim) + GatedDelta::kEpsilon) * float(dim)),
          .k_scale = 1 / std::sqrt(dot(k, k, dim) + GatedDelta::kEpsilon),
          .q_dot_k = dot(q, k, dim),
          .decay = std::exp(op.decay_rate[head] * softplus),
          .beta = sigmoid(op.b.row<float>(row)[head])};
}

/// Reads the old state with q as well as k, which lets one pass serve both.
void step(const Token& token, float* strip, int key_dim, int col, int count) {
  const float* const k = token.k;
  Floats by_k[kStripVectors] = {};
  Floats by_q[kStripVectors] = {};
  for (int i = 0; i < key_dim; ++i) {
    GODWIT_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats state = load(strip + i * kStripCols + v * kLanes);
      by_k[v] = fma(state, splat(k[i]), by_k[v]);
      by_q[v] = fma(state, splat(token.q[i]), by_q[v]);
    }
  }
  alignas(64) float values[kStripCols] = {};
  convert(values, token.v + col, count);
  const Floats decay = splat(token.decay);
  Floats update[kStripVectors];
  GODWIT_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const Floats error = load(values + v * kLanes) - by_k[v] * (token.decay * token.k_scale);
    update[v] = error * (token.beta * token.k_scale);
    store(values + v * kLanes, fma(by_q[v], decay, update[v] * token.q_dot_k) * token.q_scale);
  }
  convert(token.out + col, values, count);
  for (int i = 0; i < key_dim; ++i) {
    const Floats key = splat(k[i]);
    GODWIT_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      float* state = strip + i * kStripCols + v * kLanes;
      store(state, fma(update[v], key, load(state) * decay));
    }
  }
}

void run_head(const GatedDelta& op, int run_index, int head, float* strips) {
  const Run& run = op.table.runs[run_index];
  const int key_dim = op.heads.key_dim;
  const int value_dim = op.heads.value_dim;
  const auto state_in = [&](int slot) { return op.state + op.heads.state_offset(slot, head); };
  const auto width_at = [&](int col) { return std::min(kStripCols, value_dim - col); };
  const auto store_piece = [&](int slot, int i, int col) {
    convert(state_in(slot) + i * value_dim + col, strips + col * key_dim + i * kStripCols,
            width_at(col));
  };

  if (run.position == 0 || value_dim % kStripCols != 0) {
    std::fill_n(strips, key_dim * round_up(value_dim, kStripCols), 0.0f);
  }
  const float* source = state_in(op.source_slots ? op.source_slots[run_index] : run.slot);
  for (int i = 0; run.position > 0 && i < key_dim; ++i) {
    for (int col = 0; col < value_dim; col += kStripCols) {
      convert(strips + col * key_dim + i * kStripCols, source + i * value_dim + col, width_at(col));
    }
  }
  for (int first = run.first_row; first < run.first_row + run.rows; first += kBatchTokens) {
    const int count = std::min(kBatchTokens, run.first_row + run.rows - first);
    Token tokens[kBatchTokens];
    for (int t = 0; t < count; ++t) tokens[t] = read_token(op, first + t, head);
    for (int col = 0; col < value_dim; col += kStripCols) {
      for (int t = 0; t < count; ++t) {
        step(tokens[t], strips + col * key_dim, key_dim, col, width_at(col));
        const int snapshot = op.snapshot_slots ? op.snapshot_slots[first + t] : -1;
        for (int i = 0; snapshot >= 0 && i < key_dim; ++i) store_piece(snapshot, i, col);
      }
    }
  }
  const int target = op.target_slot(run_index);
  for (int i = 0; i < key_dim; ++i) {
    for (int col = 0; col < value_dim; col += kStripCols) store_piece(target, i, col);
  }
}

}  // namespace

Kernel plan(const Conv& op, Planner& planner) {
  const auto taps = planner.take_per_thread(op.taps * kConvChannels);
  return in_parallel(planner, ceil_div(op.x.cols, kConvChannels), [op, taps](int task, int thread) {
    convolve(op, task * kConvChannels, taps[thread]);
  });
}

Kernel plan(const GatedDelta& op, Planner& planner) {
  const int runs = op.table.run_count;
  const auto strips =
      planner.take_per_thread(op.heads.key_dim * round_up(op.heads.value_dim, kStripCols));
  return in_parallel(planner, runs * op.heads.value_heads,
                     [op, runs, strips](int task, int thread) {
                       run_head(op, task % runs, task / runs, strips[thread]);
                     });
}

GODWIT_END_KERNELS
