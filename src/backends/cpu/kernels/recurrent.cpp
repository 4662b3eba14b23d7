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
static_assert(DeltaJournal::kGrain % kStripCols == 0);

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

/// One head's state, in strips.
class Strips {
 public:
  static int floats(const DeltaHeads& heads) {
    return heads.key_dim * round_up(heads.value_dim, kStripCols);
  }

  Strips(const DeltaHeads& heads, float* pool, int head, float* memory)
      : heads_(heads), pool_(pool), head_(head), memory_(memory) {}

  float* at(int col) const { return memory_ + col * heads_.key_dim; }
  int width_at(int col) const { return std::min(kStripCols, heads_.value_dim - col); }

  /// The state before position `from`, which `slot` has.
  void fetch(int slot, int from) const {
    if (from == 0 || heads_.value_dim % kStripCols != 0) std::fill_n(memory_, floats(heads_), 0.0f);
    for (int i = 0; from > 0 && i < heads_.key_dim; ++i) {
      for (int col = 0; col < heads_.value_dim; col += kStripCols) {
        convert(at(col) + i * kStripCols, pooled(slot, i) + col, width_at(col));
      }
    }
  }

  /// From column `first` to `end`, which lie between strips.
  void put_back(int slot, int first, int end) const {
    for (int i = 0; i < heads_.key_dim; ++i) {
      for (int col = first; col < end; col += kStripCols) {
        convert(pooled(slot, i) + col, at(col) + i * kStripCols, width_at(col));
      }
    }
  }
  void put_back(int slot) const { put_back(slot, 0, heads_.value_dim); }

  /// S = decay S + k u^T, in the strip whose part of u is given.
  void learn(int col, float decay, const float* k, const float* u) const {
    Floats update[kStripVectors];
    GODWIT_UNROLL
    for (int v = 0; v < kStripVectors; ++v) update[v] = load(u + v * kLanes);
    const Floats kept = splat(decay);
    float* const strip = at(col);
    for (int i = 0, rows = heads_.key_dim; i < rows; ++i) {
      const Floats key = splat(k[i]);
      GODWIT_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        float* state = strip + i * kStripCols + v * kLanes;
        store(state, fma(update[v], key, load(state) * kept));
      }
    }
  }

  void replay(const DeltaJournal& journal, int slot, int from, int to) const {
    for (int col = 0; col < heads_.value_dim; col += kStripCols) {
      for (int position = from; position < to; ++position) {
        const float* entry = journal.at(heads_, slot, position, head_);
        learn(col, entry[DeltaJournal::decay_column(heads_)], entry,
              entry + DeltaJournal::update_column(heads_) + col);
      }
    }
  }

 private:
  float* pooled(int slot, int row) const {
    return pool_ + heads_.state_offset(slot, head_) + row * heads_.value_dim;
  }

  const DeltaHeads& heads_;
  float* pool_;
  int head_;
  float* memory_;
};

/// Writes a strip's columns of the token's output, and of its u. It reads the old state with q as
/// well as k, which lets one pass serve both.
void query(const Token& token, const float* strip, int key_dim, int col, int count, float* u) {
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
  GODWIT_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const Floats error = load(values + v * kLanes) - by_k[v] * (token.decay * token.k_scale);
    const Floats update = error * (token.beta * token.k_scale);
    store(u + v * kLanes, update);
    store(values + v * kLanes, fma(by_q[v], decay, update * token.q_dot_k) * token.q_scale);
  }
  convert(token.out + col, values, count);
}

void run_head(const GatedDelta& op, int run_index, int head, float* memory) {
  const DeltaHeads& heads = op.heads;
  const Run& run = op.table.runs[run_index];
  const auto [from, to] = op.positions(run_index);
  const bool is_journaled = to <= run.position;
  const auto entry_of = [&](int i) {
    return op.journal.at(heads, run.slot, run.position + i, head);
  };

  const Strips strips(heads, op.state, head, memory);
  strips.fetch(op.source_slots ? op.source_slots[run_index] : run.slot, from);
  strips.replay(op.journal, run.slot, from, run.position);
  if (is_journaled && to > from) strips.put_back(run.slot);
  for (int first = 0; first < run.rows; first += kBatchTokens) {
    const int count = std::min(kBatchTokens, run.rows - first);
    Token tokens[kBatchTokens];
    for (int t = 0; t < count; ++t) {
      tokens[t] = read_token(op, run.first_row + first + t, head);
      if (!is_journaled) continue;
      std::copy_n(tokens[t].k, heads.key_dim, entry_of(first + t));
      entry_of(first + t)[DeltaJournal::decay_column(heads)] = tokens[t].decay;
    }
    for (int col = 0; col < heads.value_dim; col += kStripCols) {
      for (int i = first; const Token& token : std::span(tokens, count)) {
        alignas(64) float unkept[kStripCols];
        float* u = is_journaled ? entry_of(i) + DeltaJournal::update_column(heads) + col : unkept;
        query(token, strips.at(col), heads.key_dim, col, strips.width_at(col), u);
        if (!is_journaled || i + 1 < run.rows) strips.learn(col, token.decay, token.k, u);
        const int snapshot = op.snapshot_slots ? op.snapshot_slots[run.first_row + i] : -1;
        if (snapshot >= 0) strips.put_back(snapshot, col, col + kStripCols);
        ++i;
      }
    }
  }
  if (!is_journaled) strips.put_back(run.slot);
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
  const auto strips = planner.take_per_thread(Strips::floats(op.heads));
  return in_parallel(planner, runs * op.heads.value_heads,
                     [op, runs, strips](int task, int thread) {
                       run_head(op, task % runs, task / runs, strips[thread]);
                     });
}

Kernel plan(const ReplayDelta& op, Planner& planner) {
  const auto memory = planner.take_per_thread(Strips::floats(op.heads));
  return in_parallel(planner, op.heads.value_heads, [op, memory](int head, int thread) {
    const auto [from, to] = *op.journal.positions;
    const Strips strips(op.heads, op.state, head, memory[thread]);
    strips.fetch(op.run->slot, from);
    strips.replay(op.journal, op.run->slot, from, to);
    strips.put_back(op.run->slot);
  });
}

GODWIT_END_KERNELS
