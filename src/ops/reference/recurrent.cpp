#include <cstring>

#include "ops/reference.h"
#include "ops/reference/vectors.h"

namespace godwit::reference {
namespace {

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

Vector unit(const Vector& x) { return scaled(x, 1 / std::sqrt(dot(x, x) + GatedDelta::kEpsilon)); }

Vector transposed_product(const float* matrix, const Vector& x, size_t cols) {
  Vector out(cols);
  for (size_t i = 0; i < x.size(); ++i) {
    for (size_t j = 0; j < cols; ++j) out[j] += matrix[i * cols + j] * x[i];
  }
  return out;
}

}  // namespace

void run(const Conv& op) {
  for (int r = 0; r < op.x.rows; ++r) {
    const Row& row = op.table.rows[r];
    for (int col = 0; col < op.x.cols; ++col) {
      double sum = 0;
      for (int tap = 0; tap < op.taps; ++tap) {
        const int position = row.position - op.reach() + tap * op.dilation;
        const double input = op.history.recall(op.x, op.table.runs[row.run], position, col);
        sum += op.kernel[col * op.taps + tap] * input;
      }
      op.out.store(r, col, static_cast<float>(silu(sum)));
    }
  }
  remember(op.table, op.x, op.history);
}

void run(const GatedDelta& op) {
  const DeltaHeads& heads = op.heads;
  const size_t cols = heads.value_dim;
  const size_t size = heads.key_dim * cols;
  for (int r = 0; r < op.qkv.rows; ++r) {
    const Row& row = op.table.rows[r];
    for (int head = 0; head < heads.value_heads; ++head) {
      const Vector q = unit(read(op.qkv, r, heads.query_column(head), heads.key_dim));
      const Vector k = unit(read(op.qkv, r, heads.key_column(head), heads.key_dim));
      const double decay =
          std::exp(op.decay_rate[head] * softplus(op.a.load(r, head) + op.a_bias[head]));
      const double beta = sigmoid(op.b.load(r, head));

      float* state = op.state + heads.state_offset(op.target_slot(row.run), head);
      if (row.position == 0) {
        std::fill_n(state, size, 0.0f);
      } else if (r == op.table.runs[row.run].first_row) {
        const int source = op.source_slots ? op.source_slots[row.run] : row.slot;
        std::memmove(state, op.state + heads.state_offset(source, head), size * sizeof(float));
      }
      Vector error = read(op.qkv, r, heads.value_column(head), heads.value_dim);
      add_scaled(error, -decay, transposed_product(state, k, cols));
      for (size_t i = 0; i < size; ++i) {
        state[i] = static_cast<float>(decay * state[i] + beta * k[i / cols] * error[i % cols]);
      }
      write(op.out, r, head * heads.value_dim,
            scaled(transposed_product(state, q, cols), 1 / std::sqrt(heads.key_dim)));
      if (op.snapshot_slots && op.snapshot_slots[r] >= 0) {
        std::memmove(op.state + heads.state_offset(op.snapshot_slots[r], head), state,
                     size * sizeof(float));
      }
    }
  }
}

void run(const GatedNorm& op) {
  for (int r = 0; r < op.x.rows; ++r) {
    for (int col = 0; col < op.x.cols; col += op.head_dim) {
      Vector head = rms_norm(read(op.x, r, col, op.head_dim), op.gain, op.epsilon);
      for (int i = 0; i < op.head_dim; ++i) {
        const double gate = op.gate.load(r, col + i);
        head[i] *= op.sigmoid_gate ? sigmoid(gate) : silu(gate);
      }
      write(op.out, r, col, head);
    }
  }
}

}  // namespace godwit::reference
