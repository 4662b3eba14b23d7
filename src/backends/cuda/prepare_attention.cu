// Norms, rope and cache writes ahead of attention and its indexer.
//
// Mapping:  a warp takes heads of one kind from one row, and keeps them in registers: one head when
//           decoding, and four in prefill, which share their gains and angles. All that does not
//           depend on the input is fetched or computed before the wait. When decoding, it
//           goes on to take its head into a compressed cache, for which the file is built without
//           fused multiply-adds.
// Roofline: a row of the hybrid models moves 31 KB, so 8,192 rows take 84 us.
#include <algorithm>
#include <span>

#include "backends/cuda/attention.cuh"
#include "backends/cuda/codec_fusions.h"
#include "backends/cuda/encoder.cuh"
#include "backends/cuda/history.cuh"

namespace godwit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxDim = 512;
constexpr int kPrefillHeads = 4;

/// Heads for which out = rope(rms(x) * gain). For the indexer's key, x is the mean of a block's
/// rows.
struct Kind {
  Tensor x;
  int stride = 0;               ///< columns of x from one head to the next
  const float* gain = nullptr;  ///< null for no norm
  float epsilon = 0;
  Rope rope;
  CachePlane out;
  bool is_cached = false;  ///< otherwise out is [rows, heads, dim]
  int block_tokens = 0;    ///< not 0 for the indexer's key
  int first_warp = INT32_MAX;
};

struct Kinds {
  static constexpr int kMost = 5;

  Kind list[kMost];
  int count = 0;
  int warps = 0;  ///< for each row
  History pending;
  bool keeps_pending = false;
};

__device__ uint32_t saturate_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// A lane holds eight neighbouring columns, and moves them at once.
struct Vectors {
  static constexpr int kSlots = 8;

  static bool suits(const Kind& kind) {
    return kind.x.type == DType::kBF16 && kind.out.type != DType::kF32 &&
           kind.out.dim % kSlots == 0 && kind.out.dim <= kSlots * kWarp &&
           kind.rope.pairs % kSlots == 0;
  }

  __device__ static int col(int slot) { return lane_id() * kSlots + slot; }

  /// Lanes past the end repeat the last columns.
  __device__ static void load(Element head, int dim, float (&to)[kSlots]) {
    const auto* from = reinterpret_cast<const uint4*>(head.halves);
    __builtin_assume(__isGlobal(from));
    const int at = min(lane_id(), dim / kSlots - 1) << head.is_f32;
    const uint4 low = from[at], high = from[at + head.is_f32];
    const uint32_t words[kSlots] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const float2 pair = unpack_bf16(words[i / 2]);
      to[i] = head.is_f32 ? __uint_as_float(words[i]) : i % 2 == 0 ? pair.x : pair.y;
    }
  }

  __device__ static Element input(const Tensor& x, int row, int col) {
    return {{x.data, DType::kBF16, x.rows, x.cols}, row, col};
  }

  __device__ static void find_partners(const float (&x)[kSlots], int pairs, float (&to)[kSlots]) {
    const int lane = (col(0) < pairs ? col(0) + pairs : col(0) - pairs) / kSlots;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) to[i] = __shfl_sync(kAllLanes, x[i], lane);
  }

  __device__ static void store(const CachePlane& out, int64_t first, const float (&x)[kSlots]) {
    const auto pack = [&](int i) {
      return out.type == DType::kBF16 ? pack_bf16(x[i], x[i + 1]) : saturate_f16(x[i], x[i + 1]);
    };
    auto* to = reinterpret_cast<uint4*>(static_cast<uint16_t*>(out.data) + first);
    if (col(0) < out.dim) to[lane_id()] = {pack(0), pack(2), pack(4), pack(6)};
  }
};

/// For any types and sizes.
struct Scalars {
  static constexpr int kSlots = kMaxDim / kWarp;

  __device__ static int col(int slot) { return slot * kWarp + lane_id(); }

  __device__ static void load(Element head, int dim, float (&to)[kSlots]) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      Element element = head;
      element.halves += min(col(i), dim - 1) << head.is_f32;
      to[i] = element.load();
    }
  }

  __device__ static Element input(const Tensor& x, int row, int col) { return {x, row, col}; }

  __device__ static void find_partners(const float (&x)[kSlots], int pairs, float (&to)[kSlots]) {
    __shared__ float heads[kWarps][kMaxDim];
    float* head = heads[warp_id()];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) head[col(i)] = x[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlots; ++i) to[i] = head[col(i) < pairs ? col(i) + pairs : col(i) - pairs];
    __syncwarp();
  }

  __device__ static void store(const CachePlane& out, int64_t first, const float (&x)[kSlots]) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (col(i) < out.dim) store_element(out.data, out.type, first + col(i), x[i]);
    }
  }
};

/// Reducing the angle in double keeps it exact at any depth without sincosf's slow path.
__device__ float2 cos_and_sin(float angle) {
  const double turns = double(angle) * 0.15915494309189535;
  float2 result;
  sincospif(float(2 * (turns - rint(turns))), &result.y, &result.x);
  return result;
}

/// What a lane's columns are multiplied by.
template <class Layout>
struct Factors {
  static constexpr int kSlots = Layout::kSlots;

  float gains[kSlots];
  float2 turns[kSlots];  ///< for a column and for its partner

  __device__ Factors(const Kind& kind, const Row& row, int back) {
    __shared__ float2 all_turns[kWarps][kMaxDim / 2];
    const Rope& rope = kind.rope;
#pragma unroll
    for (float& gain : gains) gain = 1;
    if (kind.gain) Layout::load(Element(kind.gain), kind.out.dim, gains);
#pragma unroll 1
    for (int i = lane_id(); i < rope.pairs; i += kWarp) {
      const float2 turn = cos_and_sin(float(row.rope_position[i % 3] - back) * rope.frequencies[i]);
      all_turns[warp_id()][i] = {rope.amplitude * turn.x, rope.amplitude * turn.y};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const int col = Layout::col(i);
      const bool is_first = col < rope.pairs;
      turns[i] =
          col < 2 * rope.pairs ? all_turns[warp_id()][is_first ? col : col - rope.pairs] : float2{};
      if (is_first) turns[i].y = -turns[i].y;
    }
  }

  __device__ void apply(const Kind& kind, float (&x)[kSlots]) const {
    float squares = 0, partners[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if (Layout::col(i) < kind.out.dim) squares = fmaf(x[i], x[i], squares);
      x[i] *= gains[i];
    }
    Layout::find_partners(x, kind.rope.pairs, partners);
    squares = warp_sum(squares);
    const float scale = kind.gain ? inverse_rms(squares, kind.out.dim, kind.epsilon) : 1;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const float turned = fmaf(x[i], turns[i].x, partners[i] * turns[i].y);
      x[i] = (Layout::col(i) < 2 * kind.rope.pairs ? turned : x[i]) * scale;
    }
  }
};

/// Replaces the key of a row that ends a block with the block's mean.
template <class Layout>
__device__ void pool(const Kind& kind, const History& pending, const Run& run, int position,
                     float (&key)[Layout::kSlots]) {
  constexpr int kSlots = Layout::kSlots, kAtOnce = 3;
  float sums[kSlots] = {};
#pragma unroll 1
  for (int first = position + 1 - kind.block_tokens; first < position; first += kAtOnce) {
    float earlier[kAtOnce][kSlots];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int at = min(first + i, position);
      Layout::load(at < run.position ? Element(pending.at(run.slot, at))
                                     : Layout::input(kind.x, run.first_row + at - run.position, 0),
                   kind.out.dim, earlier[i]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kSlots; ++i) {
      sums[i % kSlots] += first + i / kSlots < position ? earlier[i / kSlots][i % kSlots] : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kSlots; ++i) key[i] = (sums[i] + key[i]) * __frcp_rn(kind.block_tokens);
}

/// Where a prepared head goes: to its kind's output.
struct Stored {
  struct Args {};

  __device__ Stored(const Args& /*args*/, int /*r*/, int /*kind*/, int /*head*/) {}

  template <class Layout>
  __device__ void put(const CachePlane& out, int64_t first,
                      const float (&x)[Layout::kSlots]) const {
    Layout::store(out, first, x);
  }
};

/// The same, but attention's own heads are rounded as they would be there, and enter a codec.
template <int kDim>
struct Coded {
  using Args = EnterCodec;

  bool enters;
  Entrance<kDim> entrance;

  /// The first three kinds are in the order of Role.
  __device__ Coded(const Args& op, int r, int kind, int head)
      : enters(kind <= int(Role::kValue)),
        entrance(op, r, Role(enters ? kind : 0), enters ? head : 0) {}

  template <class Layout>
  __device__ void put(CachePlane out, int64_t first, const float (&x)[Layout::kSlots]) const {
    __shared__ uint4 rounded[kWarps][kDim / 8];
    __shared__ typename Entrance<kDim>::Workbench benches[kWarps];
    if (!enters) return Layout::store(out, first, x);
    out.data = rounded[warp_id()];
    Layout::store(out, 0, x);
    __syncwarp();
    entrance.take(rounded[warp_id()], benches[warp_id()]);
  }
};

template <class Layout, int kHeads, class Exit>
__global__ void __launch_bounds__(kWarps* kWarp)
    prepare(const __grid_constant__ Kinds kinds, RowTable table,
            const __grid_constant__ typename Exit::Args args) {
  const int warps = blockIdx.x * kWarps + uniform_warp();
  const int r = warps / kinds.warps, warp = warps % kinds.warps;
  if (r >= table.row_count) return await_inputs();
  int index = 0;
#pragma unroll
  for (int i = 1; i < Kinds::kMost; ++i) index += warp >= kinds.list[i].first_warp;
  const Kind& kind = kinds.list[index];
  const CachePlane& out = kind.out;
  const int first_head = (warp - kind.first_warp) * kHeads, tokens = max(kind.block_tokens, 1);

  const Row& row = table.rows[r];
  const int position = row.position;
  const Run run = table.runs[row.run];
  const int64_t first = kind.is_cached ? out.offset(table, row.slot, first_head, position / tokens)
                                       : (int64_t{r} * out.heads + first_head) * out.dim;
  const Factors<Layout> factors(kind, row, tokens - 1);
  const Exit exit(args, r, index, first_head);
  await_inputs();

  float x[kHeads][Layout::kSlots];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int head = min(first_head + i, out.heads - 1);
    Layout::load(Layout::input(kind.x, r, head * kind.stride), out.dim, x[i]);
  }
  if (kind.block_tokens > 0) {
    float* kept = kinds.pending.at(run.slot, position);
#pragma unroll
    for (int i = 0; i < Layout::kSlots; ++i) {
      if (kinds.keeps_pending && Layout::col(i) < out.dim) kept[Layout::col(i)] = x[0][i];
    }
    if ((position + 1) % tokens != 0) return;
    pool<Layout>(kind, kinds.pending, run, position, x[0]);
  }
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (first_head + i >= out.heads) break;
    factors.apply(kind, x[i]);
    exit.template put<Layout>(out, first + (int64_t{i} * out.dim << out.page_shift), x[i]);
  }
}

CachePlane as_heads(const Tensor& x, int dim) { return {x.data, x.type, x.cols / dim, dim}; }

Kinds kinds_of(const PrepareAttention& a, const PrepareIndex& i) {
  Kinds kinds{.pending = i.pending};
  const auto add = [&](const Kind& kind) { kinds.list[kinds.count++] = kind; };
  if (a.q) {
    const int dim = a.keys.dim;
    add({a.q, a.q.cols / a.q_out.cols * dim, a.q_gain, a.epsilon, a.rope, as_heads(a.q_out, dim)});
    add({a.k, dim, a.k_gain, a.epsilon, a.rope, a.keys, a.paged});
    add({.x = a.v, .stride = dim, .out = a.values, .is_cached = a.paged});
  }
  if (i.k) {
    const int dim = i.k.cols;
    add({i.q, dim, i.q_gain, i.epsilon, i.rope, as_heads(i.q_out, dim)});
    add({i.k, dim, i.k_gain, i.epsilon, i.rope, i.block_keys, true, i.block_tokens});
    kinds.keeps_pending = i.pending.length >= i.block_tokens - 1 + longest_run(i.table);
  }
  return kinds;
}

bool suits_vectors(const Kinds& kinds) {
  return std::all_of(kinds.list, kinds.list + kinds.count, Vectors::suits);
}

template <class Layout, int kHeads, class Exit = Stored>
void launch(Kinds kinds, const RowTable& table, Launcher& launcher,
            const typename Exit::Args& args = {}) {
  for (Kind& kind : std::span(kinds.list, kinds.count)) {
    need(kind.out.dim <= kMaxDim, "attention heads at most 512 wide");
    kind.first_warp = kinds.warps;
    kinds.warps += ceil_div(kind.out.heads, kHeads);
  }
  launcher.launch(prepare<Layout, kHeads, Exit>,
                  {blocks(ceil_div(table.row_count * kinds.warps, kWarps)), kWarps * kWarp}, kinds,
                  table, args);
}

}  // namespace

void prepare_heads(const PrepareAttention& attention, const PrepareIndex& index,
                   Launcher& launcher) {
  const RowTable& table = attention.q ? attention.table : index.table;
  const Kinds kinds = kinds_of(attention, index);
  if (suits_vectors(kinds)) {
    table.phase == Phase::kDecode ? launch<Vectors, 1>(kinds, table, launcher)
                                  : launch<Vectors, kPrefillHeads>(kinds, table, launcher);
  } else {
    // The layouts sum in different orders, so each op gets the one that it would get alone.
    for (const Kinds& part : {kinds_of(attention, {}), kinds_of({}, index)}) {
      if (part.count == 0) continue;
      suits_vectors(part) ? launch<Vectors, 1>(part, table, launcher)
                          : launch<Scalars, 1>(part, table, launcher);
    }
  }
  if (index.k && !kinds.keeps_pending) remember(table, index.k, index.pending, launcher);
}

void prepare_and_enter(const PrepareAttention& attention, const PrepareIndex& index,
                       const EnterCodec& enter, Launcher& launcher) {
  const RowTable& table = attention.table;
  const Kinds kinds = kinds_of(attention, index);
  if (table.phase != Phase::kDecode || !suits_vectors(kinds) || !suits_entrance(enter)) {
    prepare_heads(attention, index, launcher);
    return run(enter, launcher);
  }
  with_head_size(enter.keys.dim,
                 [&]<int kDim> { launch<Vectors, 1, Coded<kDim>>(kinds, table, launcher, enter); });
  if (index.k && !kinds.keeps_pending) remember(table, index.k, index.pending, launcher);
}

void run(const PrepareAttention& op, Launcher& launcher) { prepare_heads(op, {}, launcher); }

void run(const PrepareIndex& op, Launcher& launcher) { prepare_heads({}, op, launcher); }

}  // namespace godwit::cuda
