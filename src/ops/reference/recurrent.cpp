#include "ops/reference.h"
#include "ops/reference/vectors.h"

namespace godwit::reference {
namespace {

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

Vector unit(const Vector& x) { return scaled(x, 1 / std::sqrt(dot(x, x) + GatedDelta::kEpsilon)); }

/// One head's S, out of its pool.
class HeadState {
 public:
  HeadState(const DeltaHeads& heads, float* pool, int head)
      : heads_(heads),
        pool_(pool),
        head_(head),
        values_(size_t{1} * heads.key_dim * heads.value_dim) {}

  void load(int slot) { std::copy_n(in_pool(slot), values_.size(), values_.begin()); }
  void store(int slot) const { std::ranges::copy(values_, in_pool(slot)); }

  Vector transposed_times(const Vector& x) const {
    Vector out(heads_.value_dim);
    for (size_t i = 0; i < values_.size(); ++i)
      out[i % out.size()] += values_[i] * x[i / out.size()];
    return out;
  }

  /// Takes this head's part of a journal's entry.
  void learn(const float* entry) {
    const float* update = entry + DeltaJournal::update_column(heads_);
    const double decay = entry[DeltaJournal::decay_column(heads_)];
    const size_t cols = heads_.value_dim;
    for (size_t i = 0; i < values_.size(); ++i) {
      values_[i] =
          static_cast<float>(decay * values_[i] + double{entry[i / cols]} * update[i % cols]);
    }
  }

  void replay(const DeltaJournal& journal, int slot, int from, int to) {
    for (int position = from; position < to; ++position) {
      learn(journal.at(heads_, slot, position, head_));
    }
  }

 private:
  float* in_pool(int slot) const { return pool_ + heads_.state_offset(slot, head_); }

  DeltaHeads heads_;
  float* pool_;
  int head_;
  std::vector<float> values_;
};

/// Writes the row's output, and what it did to S in `entry`.
void take_token(const GatedDelta& op, int r, int head, HeadState& state, float* entry) {
  const DeltaHeads& heads = op.heads;
  const Vector q = unit(read(op.qkv, r, heads.query_column(head), heads.key_dim));
  const Vector k = unit(read(op.qkv, r, heads.key_column(head), heads.key_dim));
  const double decay =
      std::exp(op.decay_rate[head] * softplus(op.a.load(r, head) + op.a_bias[head]));
  Vector error = read(op.qkv, r, heads.value_column(head), heads.value_dim);
  add_scaled(error, -decay, state.transposed_times(k));

  const Tensor row{entry, DType::kF32, 1, DeltaJournal::head_width(heads)};
  write(row, 0, 0, k);
  write(row, 0, DeltaJournal::update_column(heads), scaled(error, sigmoid(op.b.load(r, head))));
  write(row, 0, DeltaJournal::decay_column(heads), {decay});
  state.learn(entry);
  write(op.out, r, head * heads.value_dim,
        scaled(state.transposed_times(q), 1 / std::sqrt(heads.key_dim)));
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
  std::vector<float> unkept(DeltaJournal::head_width(op.heads));
  for (int index = 0; index < op.table.run_count; ++index) {
    const auto [first_row, rows, position, slot] = op.table.runs[index];
    const auto [from, to] = op.positions(index);
    for (int head = 0; head < op.heads.value_heads; ++head) {
      HeadState state(op.heads, op.state, head);
      if (from > 0) state.load(op.source_slots ? op.source_slots[index] : slot);
      state.replay(op.journal, slot, from, position);
      if (to == position && to > from) state.store(slot);
      for (int i = 0; i < rows; ++i) {
        float* entry =
            to > position ? unkept.data() : op.journal.at(op.heads, slot, position + i, head);
        take_token(op, first_row + i, head, state, entry);
        const int snapshot = op.snapshot_slots ? op.snapshot_slots[first_row + i] : -1;
        if (snapshot >= 0) state.store(snapshot);
      }
      if (to > position) state.store(slot);
    }
  }
}

void run(const ReplayDelta& op) {
  const auto [from, to] = *op.journal.positions;
  for (int head = 0; head < op.heads.value_heads; ++head) {
    HeadState state(op.heads, op.state, head);
    if (from > 0) state.load(op.run->slot);
    state.replay(op.journal, op.run->slot, from, to);
    state.store(op.run->slot);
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
