// Ops that carry state from token to token.
#pragma once

#include "ops/linear_ops.h"

namespace godwit {

/// Causal depthwise convolution: out_t = silu(sum_j kernel[j] * x_{t - (taps - 1 - j) dilation}).
/// Each run's last rows are left in `history`.
struct Conv {
  RowTable table;
  Tensor x;                       ///< [rows, channels]
  const float* kernel = nullptr;  ///< [channels, taps]
  int taps = 0;
  int dilation = 1;
  History history;  ///< at least reach() long
  Tensor out;       ///< [rows, channels]

  GODWIT_HOST_DEVICE int reach() const { return (taps - 1) * dilation; }
};

struct DeltaHeads {
  int key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0;
  bool tiled = false;  ///< how value heads share key heads: 0 1 0 1 rather than 0 0 1 1

  GODWIT_HOST_DEVICE int key_head(int value_head) const {
    return tiled ? value_head % key_heads : value_head / (value_heads / key_heads);
  }
  GODWIT_HOST_DEVICE int query_column(int value_head) const {
    return key_head(value_head) * key_dim;
  }
  GODWIT_HOST_DEVICE int key_column(int value_head) const {
    return key_heads * key_dim + query_column(value_head);
  }
  GODWIT_HOST_DEVICE int value_column(int value_head) const {
    return 2 * key_heads * key_dim + value_head * value_dim;
  }
  GODWIT_HOST_DEVICE int qkv_width() const { return value_column(value_heads); }
  GODWIT_HOST_DEVICE int64_t state_offset(int slot, int value_head) const {
    return (int64_t{slot} * value_heads + value_head) * key_dim * value_dim;
  }
};

/// Where a run's state S stands in its pool: before position `from` when an op starts, and before
/// `to` when it ends. Before position 0 it is zero, whatever the pool holds.
struct StatePositions {
  int32_t from, to;
};

/// What each sequence's latest tokens did to the delta rule's state: S = decay S + k u^T. An entry
/// is a sixtieth of a state, and applying it gives the bits that its token did. So the pool can lag
/// behind a sequence, and a token that has not reached it is taken back by forgetting it.
struct DeltaJournal {
  /// k and u are padded to multiples of this, so that kernels need not mind a head's edges.
  static constexpr int kGrain = 128;

  /// An entry holds k, u and the decay of each value head. Only its writer reads the padding.
  History entries;
  const StatePositions* positions = nullptr;  ///< [runs]

  GODWIT_HOST_DEVICE explicit operator bool() const { return positions != nullptr; }

  GODWIT_HOST_DEVICE static int padded(int dim) { return (dim + kGrain - 1) & -kGrain; }
  GODWIT_HOST_DEVICE static int update_column(const DeltaHeads& heads) {
    return padded(heads.key_dim);
  }
  GODWIT_HOST_DEVICE static int decay_column(const DeltaHeads& heads) {
    return update_column(heads) + padded(heads.value_dim);
  }
  GODWIT_HOST_DEVICE static int head_width(const DeltaHeads& heads) {
    return decay_column(heads) + 4;
  }
  static int entry_width(const DeltaHeads& heads) { return heads.value_heads * head_width(heads); }
  GODWIT_HOST_DEVICE float* at(const DeltaHeads& heads, int slot, int position, int head) const {
    return entries.at(slot, position) + head * head_width(heads);
  }
};

/// Gated delta rule. For each value head, taking a run's tokens in order:
///   k = k / sqrt(k.k + 1e-6);   q = q / sqrt(q.q + 1e-6) / sqrt(key_dim)
///   S = exp(decay_rate softplus(a + a_bias)) S;   S += k sigmoid(b) (v - S^T k)^T;   out = S^T q
struct GatedDelta {
  static constexpr float kEpsilon = 1e-6f;

  Precision precision = Precision::kFast;
  RowTable table;
  DeltaHeads heads;
  Tensor qkv;                         ///< [rows, heads.qkv_width()]: all q, all k, all v
  Tensor a, b;                        ///< f32 [rows, value_heads]
  const float* decay_rate = nullptr;  ///< [value_heads], negative
  const float* a_bias = nullptr;      ///< [value_heads]
  float* state = nullptr;             ///< S, [slots, value_heads, key_dim, value_dim], in place
  Tensor out;                         ///< [rows, value_heads * value_dim]
  /// [rows], optional and only when decoding: a spare slot that also gets S after the row, or -1.
  const int32_t* snapshot_slots = nullptr;
  /// [runs], optional: the slot that S starts from, if not the run's own.
  const int32_t* source_slots = nullptr;
  /// Optional, only when decoding, and never with those slots. S first takes the entries from
  /// `from` up to the run. Then `to` is the run's end; or else it is `from` or the run's start, and
  /// the run's rows become entries, for which the ring must have room beside the others.
  DeltaJournal journal;

  GODWIT_HOST_DEVICE StatePositions positions(int index) const {
    const Run& run = table.runs[index];
    return journal ? journal.positions[index]
                   : StatePositions{run.position, run.position + run.rows};
  }
};

/// Brings one sequence's S up to date from its journal: it takes the entries from `from` to `to`.
struct ReplayDelta {
  const Run* run = nullptr;  ///< only its slot counts
  DeltaHeads heads;
  float* state = nullptr;  ///< see GatedDelta
  DeltaJournal journal;
};

/// Per head: out = rms(x) * gain * sigmoid(gate), or silu(gate).
struct GatedNorm {
  Tensor x, gate;               ///< [rows, heads * head_dim]
  const float* gain = nullptr;  ///< [head_dim]
  int head_dim = 0;
  float epsilon = 0;
  bool sigmoid_gate = false;
  Tensor out;  ///< [rows, heads * head_dim]
};

}  // namespace godwit
