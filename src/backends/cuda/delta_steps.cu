// Gated delta rule, token by token in float32, optionally with the convolution before it and the
// gated norm after it.
// Mapping:  four warps own a quarter of one head of one run: 32 columns of the state. A thread
//           keeps 8 rows of 4 columns in registers for the whole run. Tokens come in batches of up
//           to four. Three warps fetch a batch's q, k and v, and each token's gates and output
//           belong to one warp.
// Sync:     S^T k and S^T q are taken together, before the update, so one barrier serves a token.
//           Only the norm joins a head's quarters: they are the blocks of a cluster where there are
//           clusters, and otherwise share a block.
// Journal:  the fused form applies its entries and stores the state before it waits for its input.
// Roofline: 3.1 MB of state to read per sequence and layer, 1 us, and as much when it is stored.
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/history.cuh"
#include "backends/cuda/recurrent.cuh"

namespace godwit::cuda {
namespace {

constexpr int kQuarters = 4;
constexpr int kCols = kDeltaDim / kQuarters;
constexpr int kQuads = kCols / 4;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBandRows = kDeltaDim * kQuads / kThreads;

/// What a warp fetches.
enum Input { kQuery, kKey, kValue, kInputs };

enum class Form { kOddHeads, kPlain, kFused };

/// A thread's place in the grid.
struct Place {
  int head, quarter, warp;
  int token;  ///< the warp's own in a batch; the first goes to the warp with no input
  int col;    ///< of that token's output
  int first_row, first_col;  ///< of the thread's piece of the state

  __device__ Place() {
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    head = index / (kQuarters * kThreads);
    quarter = index / kThreads % kQuarters;
    // The shuffle tells the compiler that branches on the warp keep it together.
    warp = __shfl_sync(kAllLanes, index / kWarp % kWarps, 0);
    token = kWarps - 1 - warp;
    col = quarter * kCols + lane_id();
    first_row = index % kThreads / kQuads * kBandRows;
    first_col = quarter * kCols + index % kQuads * 4;
  }
};

// Every head that these kernels take is padded to the same entry of a journal.
static_assert(DeltaJournal::kGrain == kDeltaDim);
constexpr int kUpdateColumn = kDeltaDim;
constexpr int kDecayColumn = 2 * kDeltaDim;

__device__ float* entry_at(const GatedDelta& op, int slot, int position, int head) {
  return op.journal.at({0, 0, kDeltaDim, kDeltaDim}, slot, position, head);
}

/// What a quarter keeps in shared memory for one token of a batch.
struct Token {
  alignas(16) float inputs[kInputs][kDeltaDim];  ///< q and k normalised, and the quarter's v
  alignas(16) float shares[kWarps][2][kCols];    ///< each warp's part of S^T q and S^T k
  float decay, strength;
  int snapshot_slot;
  // For the norm. Another quarter may be a batch ahead, so batches take turns.
  alignas(16) float head[2][kDeltaDim];
  Barrier gathered[2];

  /// A warp spans four bands of rows. Each exchange halves what a lane goes on summing.
  __device__ void give_shares(int warp, const Quad& queried, const Quad& recalled) {
    const auto exchange = [](int bit, float low, float high) {
      const bool is_high = lane_id() & bit;
      return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, bit);
    };
    Quad four;
#pragma unroll
    for (int j = 0; j < 4; ++j) four[j] = exchange(2 * kQuads, queried[j], recalled[j]);
    float* pair = shares[warp][lane_id() / (2 * kQuads)] + lane_id() % kQuads * 4;
    reinterpret_cast<float2*>(pair)[lane_id() / kQuads % 2] = {exchange(kQuads, four[0], four[2]),
                                                               exchange(kQuads, four[1], four[3])};
  }

  /// Column `col` of S^T q or S^T k.
  __device__ float total(Input input, int col) const {
    return (shares[0][input][col] + shares[1][input][col]) +
           (shares[2][input][col] + shares[3][input][col]);
  }

  /// What column `col` of the state gains, per unit of k.
  __device__ float update(int col) const {
    return strength * fmaf(-decay, total(kKey, col), inputs[kValue][col]);
  }

  /// One warp writes the quarter's share of a journal's entry.
  __device__ void note(float* entry, int col) const {
    entry[col] = inputs[kKey][col];
    entry[kUpdateColumn + col] = update(lane_id());
    if (col == 0) entry[kDecayColumn] = decay;
  }
};

/// A thread's piece of the state, with zeros past the head's edges.
template <Form kForm>
struct Piece {
  const GatedDelta& op;
  const Place& place;
  Quad rows[kBandRows] = {};

  __device__ void load(int slot) {
    each(slot, [](auto& held, const auto& stored) { held = stored; });
  }
  __device__ void store(int slot) {
    each(slot, [](const auto& held, auto& stored) { stored = held; });
  }

  /// Its share of S^T x.
  __device__ Quad times(const float* x) const {
    Quad sums = {};
#pragma unroll
    for (int i = 0; i < kBandRows; ++i) sums.add(x[place.first_row + i], rows[i]);
    return sums;
  }

  __device__ void learn(const Token& token) {
    Quad update;
#pragma unroll
    for (int j = 0; j < 4; ++j) update[j] = token.update(threadIdx.x % kQuads * 4 + j);
    learn(token.decay, token.inputs[kKey], update);
  }

  /// Brings the state from `source` up to the run's start, and stores it if it is to stand there.
  __device__ void fetch(int source, const Run& run, const StatePositions& positions) {
    // Eight threads ask for each entry's k and u, so that all entries share one trip to memory.
    const int thread = threadIdx.x % kThreads;
    if (const int position = positions.from + thread / 8; position < run.position) {
      const float* entry = entry_at(op, run.slot, position, place.head);
      prefetch_line(entry + thread % 8 * 32);
      prefetch_line(entry + kDecayColumn);
    }
    if (positions.from > 0) load(source);
#pragma unroll 1
    for (int position = positions.from; position < run.position; ++position) {
      const float* entry = entry_at(op, run.slot, position, place.head);
      learn(entry[kDecayColumn], entry, load_quad(entry + kUpdateColumn + place.first_col));
    }
    if (positions.to == run.position && positions.to > positions.from) store(run.slot);
  }

 private:
  __device__ void learn(float decay, const float* key, const Quad& update) {
    const Quad keys[] = {load_quad(key + place.first_row), load_quad(key + place.first_row + 4)};
    static_assert(kBandRows == 8);
#pragma unroll
    for (int i = 0; i < kBandRows; ++i) {
      for (int j = 0; j < 4; ++j) rows[i][j] *= decay;
      rows[i].add(keys[i / 4][i % 4], update);
    }
  }

  template <class Visit>
  __device__ void each(int slot, Visit visit) {
    const DeltaHeads heads = kForm == Form::kOddHeads
                                 ? op.heads
                                 : DeltaHeads{0, op.heads.value_heads, kDeltaDim, kDeltaDim};
    float* stored = op.state + heads.state_offset(slot, place.head) +
                    place.first_row * heads.value_dim + place.first_col;
#pragma unroll
    for (int i = 0; i < kBandRows; ++i, stored += heads.value_dim) {
      if constexpr (kForm == Form::kOddHeads) {
        for (int j = 0; j < 4; ++j) {
          if (place.first_row + i < heads.key_dim && place.first_col + j < heads.value_dim) {
            visit(rows[i][j], stored[j]);
          }
        }
      } else {
        visit(rows[i], *reinterpret_cast<Quad*>(stored));
      }
    }
  }
};

/// Four neighbouring channels of q, k or v.
struct Channels {
  int col;
  int count;  ///< how many of them lie within the head

  __device__ Channels(const DeltaHeads& heads, const Place& place) {
    const bool is_value = place.warp >= kValue;
    const int within = is_value ? place.first_col : 4 * lane_id();
    const int key_col =
        heads.query_column(place.head) + place.warp * heads.key_heads * heads.key_dim;
    col = within + (is_value ? heads.value_column(place.head) : key_col);
    count = (is_value ? heads.value_dim : heads.key_dim) - within;
  }

  /// For heads of any width.
  __device__ Quad load_each(const Tensor& x, int row) const {
    Quad quad;
#pragma unroll
    for (int j = 0; j < 4; ++j) quad[j] = j < count ? Element(x, row, col + j).load() : 0;
    return quad;
  }
};

/// The usual convolution, sliding along four channels of a run.
struct Window {
  Taps taps;
  Quad rows[kUsualTaps];
  float* ring;
  int next;  ///< the place in the ring of the next position

  __device__ void load(const Conv& op, const Run& run, int col) {
    const History& history = op.history;
    ring = history.data + int64_t{run.slot} * history.length * history.width + col;
    next = run.position % history.length;
    taps.load(op, col);
#pragma unroll
    for (int i = 1; i <= kUsualReach; ++i) {
      const float* row = ring + (next - i + (next < i ? history.length : 0)) * history.width;
      rows[kUsualTaps - i] = run.position >= i ? load_quad(row) : Quad{};
    }
  }

  __device__ Quad slide(const Conv& op, const Quad& x, bool remembers) {
    if (remembers) *reinterpret_cast<Quad*>(ring + next * op.history.width) = x;
    next = next + 1 == op.history.length ? 0 : next + 1;
    rows[0] = rows[1], rows[1] = rows[2], rows[2] = rows[3], rows[3] = x;
    const Quad out = taps.convolve(rows);
    if (op.out.type == DType::kF32) return out;
    return unpack_quad(pack_bf16(out[0], out[1]), pack_bf16(out[2], out[3]));
  }
};

/// What a thread reads for a batch of consecutive rows. Tokens past `count` repeat the last, which
/// keeps the loads free of branches.
template <Form kForm, int kTokens>
struct Batch {
  int count;
  int own_row;
  StoredQuad x[kTokens];
  GateInputs gates;
  float norm_gate;    ///< in the fused form
  int snapshot_slot;  ///< in the others

  __device__ void load(const GatedDelta& op, const Tensor& input, const GatedNorm& norm,
                       const Place& place, const Channels& channels, int first_row, int rows) {
    count = kTokens == 1 ? 1 : min(kTokens, rows);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int row = first_row + min(t, count - 1);
      if constexpr (kForm == Form::kOddHeads) {
        x[t] = bits_as<StoredQuad>(channels.load_each(input, row));
      } else {
        x[t].load(input, row, channels.col);
      }
    }
    own_row = first_row + min(place.token, count - 1);
    gates.load(op, own_row, place.head);
    if constexpr (kForm == Form::kFused) {
      norm_gate = Element(norm.gate, own_row, place.head * kDeltaDim + place.col).load();
    } else {
      snapshot_slot = op.snapshot_slots ? op.snapshot_slots[own_row] : -1;
    }
  }
};

/// Normalises q or k, of which a lane has four elements.
__device__ Quad normalised(Quad x, int input, int key_dim) {
  const float squares = head_dot(x, x) + GatedDelta::kEpsilon;
  const float scale = input == kValue ? 1 : rsqrtf(squares * float(input == kQuery ? key_dim : 1));
  for (int j = 0; j < 4; ++j) x[j] *= scale;
  return x;
}

/// Brings a token's whole output to each quarter of its head.
template <int kTokens>
struct Gathering {
  const Place& place;
  bool clustered = blockDim.x == kThreads;

  __device__ Token& token() const { return dynamic_shared<Token>()[place.token % kTokens]; }

  /// Every thread calls this, and ready() before the first give().
  __device__ void prepare() const {
    if (!clustered) return;
    if (place.token < kTokens && lane_id() < 2) token().gathered[lane_id()].reset(1);
    cluster_arrive_relaxed();
  }
  __device__ void ready() const {
    if (clustered) cluster_wait();
  }

  __device__ void give(int batch, float out) const {
    float* head = token().head[batch % 2];
    if (!clustered) {
      head[place.col] = out;
      return;
    }
    Barrier& gathered = token().gathered[batch % 2];
#pragma unroll
    for (int rank = 0; rank < kQuarters; ++rank) send(head + place.col, rank, out, gathered);
    if (lane_id() == 0) gathered.arrive_expecting(kDeltaDim * sizeof(float));
  }

  /// Without a cluster, a block barrier must come first.
  __device__ float squares(int batch) const {
    if (clustered) token().gathered[batch % 2].wait(batch / 2);
    const Quad x = load_quad(&token().head[batch % 2][4 * lane_id()]);
    return head_dot(x, x);
  }
};

/// Whether runs can replace the oldest rows of the history while other blocks still read it.
GODWIT_HOST_DEVICE bool has_spare_rows(const Conv& op) {
  return op.history.length > op.reach() + op.table.row_count - op.table.run_count;
}

/// Several quarters read each channel of q and k, and one thread keeps its history.
__device__ bool keeps_history(const DeltaHeads& heads, const Place& place) {
  const int sharer = heads.tiled ? place.head / heads.key_heads
                                 : place.head % (heads.value_heads / heads.key_heads);
  return place.warp == kValue ? lane_id() < kQuads : sharer + place.quarter == 0;
}

__device__ int source_slot(const GatedDelta& op, const Run& run) {
  return op.source_slots ? __ldcg(op.source_slots + blockIdx.y) : run.slot;
}

template <Form kForm, int kTokens>
__global__ void __maxnreg__(kForm != Form::kPlain && kTokens > 1 ? 128 : 96)
    step(const __grid_constant__ GatedDelta op, const __grid_constant__ Conv conv,
         const __grid_constant__ GatedNorm norm) {
  constexpr bool kFused = kForm == Form::kFused;
  let_next_kernel_start();
  const Run run = op.table.runs[blockIdx.y];
  const StatePositions positions = op.positions(blockIdx.y);
  const bool is_journaled = positions.to <= run.position;
  const Place place;
  const Channels channels(op.heads, place);
  const Gathering<kTokens> gathering{place};
  const Tensor& input = kFused ? conv.x : op.qkv;
  Token* tokens = dynamic_shared<Token>() + threadIdx.x / kThreads * kTokens;
  if constexpr (kFused) gathering.prepare();

  // The fused form runs only in programs, where no earlier op touches its state or history.
  // For the others an earlier kernel may, so until it ends the source slot is only a hint.
  Piece<kForm> state{op, place};
  Window window;
  float gain = 0;
  bool remembers = false;
  if constexpr (kFused) {
    state.fetch(run.slot, run, positions);
    if (place.warp < kInputs) window.load(conv, run, channels.col);
    gain = norm.gain[place.col];
    remembers = has_spare_rows(conv) && keeps_history(op.heads, place);
    prefetch_line(Element(norm.gate, run.first_row, place.head * kDeltaDim + place.col).halves);
  } else if constexpr (kForm == Form::kPlain) {
    prefetch_line(op.state + op.heads.state_offset(source_slot(op, run), place.head) +
                  threadIdx.x * kDeltaDim + place.quarter * kCols);
  }
  prefetch_line(op.decay_rate + place.head);
  prefetch_line(op.a_bias + place.head);
  prefetch_line(op.a.row<float>(run.first_row) + place.head);
  prefetch_line(op.b.row<float>(run.first_row) + place.head);
  prefetch_line(Element(input, run.first_row, channels.col).halves);
  await_earlier_kernels();

  // The small loads go first, so that the work on them overlaps the arrival of the state.
  Batch<kForm, kTokens> batch;
  const int source = kFused ? 0 : source_slot(op, run);
  batch.load(op, input, norm, place, channels, run.first_row, run.rows);
  if constexpr (!kFused) state.fetch(source, run, positions);

#pragma unroll 1
  for (int index = 0;; ++index) {
    if (place.warp < kInputs) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        Quad x = batch.x[t].unpacked(kForm == Form::kOddHeads ? DType::kF32 : input.type);
        if constexpr (kFused) x = window.slide(conv, x, remembers && t < batch.count);
        reinterpret_cast<Quad*>(tokens[t].inputs[place.warp])[lane_id()] =
            normalised(x, place.warp, op.heads.key_dim);
      }
    }
    const bool has_token = place.token < batch.count;
    Token& own = tokens[place.token % kTokens];
    if (has_token && lane_id() == 0) {
      own.decay = expf(batch.gates.log_decay());
      own.strength = batch.gates.strength();
      if constexpr (!kFused) own.snapshot_slot = batch.snapshot_slot;
    }
    __syncthreads();
    if (kFused && index == 0) gathering.ready();

    const float overlap = head_dot(load_quad(&own.inputs[kQuery][4 * lane_id()]),
                                   load_quad(&own.inputs[kKey][4 * lane_id()]));
    float out = 0;
#pragma unroll 1
    for (int t = 0; t < batch.count; ++t) {
      Token& token = tokens[t];
      token.give_shares(place.warp, state.times(token.inputs[kQuery]),
                        state.times(token.inputs[kKey]));
      __syncthreads();
      if (t == place.token) {
        out = fmaf(overlap, token.update(lane_id()), token.decay * token.total(kQuery, lane_id()));
        if constexpr (kFused) gathering.give(index, out = rounded_to(op.out.type, out));
        if (is_journaled) {
          token.note(entry_at(op, run.slot, run.position + index * kTokens + t, place.head),
                     place.col);
        }
      }
      if (is_journaled && (kTokens == 1 || index * kTokens + t + 1 == run.rows)) break;
      state.learn(token);
      if (!kFused && token.snapshot_slot >= 0) state.store(token.snapshot_slot);
    }
    const int done = (index + 1) * kTokens;
    const bool is_last = kTokens == 1 || done >= run.rows;
    if (is_last && !is_journaled) state.store(run.slot);
    if (!is_last || (kFused && !gathering.clustered)) __syncthreads();

    if (has_token && place.col < op.heads.value_dim) {
      if constexpr (kFused) {
        out = out * head_inverse_rms(norm, gathering.squares(index)) *
              gain_and_gate(norm, gain, batch.norm_gate);
      }
      (kFused ? norm.out : op.out)
          .store(batch.own_row, place.head * op.heads.value_dim + place.col, out);
    }
    if (is_last) return;
    batch.load(op, input, norm, place, channels, run.first_row + done, run.rows - done);
  }
}

bool has_full_heads(const GatedDelta& op) {
  return op.heads.key_dim == kDeltaDim && op.heads.value_dim == kDeltaDim;
}

bool goes_by_chunks(const GatedDelta& op) {
  return has_full_heads(op) && op.table.phase == Phase::kPrefill &&
         op.precision == Precision::kFast;
}

/// Fused blocks repeat the convolution of q and k. In a large step that outweighs two launches.
bool gains_by_fusing(const RowTable& table, const Queue& queue) {
  return table.run_count <= 4 || (queue.clusters && longest_run(table) == 1);
}

template <Form kForm>
void launch_steps(const GatedDelta& op, const Conv& conv, const GatedNorm& norm,
                  Launcher& launcher) {
  constexpr int kFewest = kForm == Form::kOddHeads ? kWarps : 1;
  const int tokens = longest_run(op.table) == 1 ? kFewest : kWarps;
  const int joined = kForm == Form::kFused ? kQuarters : 1;
  const int cluster = launcher.queue().clusters ? joined : 1;
  const int quarters = joined / cluster;
  launcher.launch(tokens == kFewest ? step<kForm, kFewest> : step<kForm, kWarps>,
                  {blocks(op.heads.value_heads * kQuarters / quarters, op.table.run_count),
                   quarters * kThreads, quarters * tokens * sizeof(Token), cluster},
                  op, conv, norm);
}

}  // namespace

void run_delta_block(const Conv& conv, const GatedDelta& delta, const GatedNorm& norm,
                     Launcher& launcher) {
  const bool fits = has_full_heads(delta) && is_usual(conv) && conv.dilation == 1 &&
                    !delta.snapshot_slots && !delta.source_slots;
  if (fits && !goes_by_chunks(delta) && gains_by_fusing(delta.table, launcher.queue())) {
    launch_steps<Form::kFused>(delta, conv, norm, launcher);
    if (!has_spare_rows(conv)) remember(conv.table, conv.x, conv.history, launcher);
  } else if (fits && goes_by_chunks(delta) && launcher.queue().warpgroup_mma) {
    delta_block_by_chunks(conv, delta, norm, launcher);
  } else {
    run(conv, launcher);
    run(delta, launcher);
    run(norm, launcher);
  }
}

void run(const GatedDelta& op, Launcher& launcher) {
  need(std::max(op.heads.key_dim, op.heads.value_dim) <= kDeltaDim,
       "delta-net heads at most 128 wide");
  launcher.start_early();  // a table's kernel lets none start before it ends
  if (!has_full_heads(op)) return launch_steps<Form::kOddHeads>(op, {}, {}, launcher);
  if (goes_by_chunks(op)) return delta_by_chunks(op, launcher);
  launch_steps<Form::kPlain>(op, {}, {}, launcher);
}

}  // namespace godwit::cuda
