// Attention over an f16 cache for decode rows, which are so few that each takes many blocks.
//
// Mapping:  the keys that a row sees are cut into steps, and step i belongs to split i mod 128, so
//           the cut depends on their number alone. A block works through splits for up to 16 heads
//           that share a cache head. In a step each warp fetches and scores 16 keys, and then
//           weighs a slice of the columns of all the values. A second kernel merges the splits.
// Sync:     a step's largest scores, and then its weights, pass through shared memory. The keys
//           are refilled while the values are in use, and the values while the keys are.
// Roofline: 12 FLOP per byte in the hybrid models, so long rows and batches are bound by memory.
//           One sparse row moves 4.2 MB in 1.4 us, and is bound by its chain of loads instead: row
//           and block id, page, key and value, merge.
#include <bit>

#include "backends/cuda/attention.cuh"

namespace godwit::cuda {
namespace {

/// Five cut 2,051 keys into 26 steps, so that four draft rows are resident at once.
constexpr int kWarps = 5;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStepKeys = kWarps * kTileKeys;
constexpr int kMaxSplits = 128;
constexpr int kMergeThreads = 256;
constexpr int kMergedAtOnce = 16;

template <int kDim>
struct Staged {
  CacheTile<kDim> keys[kWarps], values[kWarps];
  SharedTile<Half, 16, kDim> q;
  SharedTile<Half, 16, kStepKeys> weights;
  Quad tops[16][ceil_div(kWarps, 4)];  ///< each head's largest score in each warp
};

/// The queries on their way to shared memory.
template <int kDim>
struct QueryPieces {
  static constexpr int kPerHead = kDim / 8;
  static constexpr int kCount = ceil_div(16 * kPerHead, kThreads);
  uint4 pieces[kCount] = {};

  __device__ explicit QueryPieces(const BFloat16* first, int heads) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = i * kThreads + threadIdx.x;
      if (at < heads * kPerHead) pieces[i] = reinterpret_cast<const uint4*>(first)[at];
    }
  }

  __device__ void store(SharedTile<Half, 16, kDim>& q) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = i * kThreads + threadIdx.x;
      const uint4 x = pieces[i];
      store_shared_if(at < 16 * kPerHead, &q.at[at / kPerHead][at % kPerHead * 8],
                      {query_to_f16(x.x), query_to_f16(x.y), query_to_f16(x.z), query_to_f16(x.w)});
    }
  }
};

/// One split's running softmax. A lane holds parts of heads g and g + 8, for its warp's columns.
template <int kDim>
struct Softmax {
  static constexpr int kValueWarps = 4;
  static constexpr int kSquares = kDim / 16 / kValueWarps;

  float largest[2] = {kNoScore, kNoScore};
  Sums total = {};
  Square out[kSquares] = {};

  /// Leaves a step's weights in shared memory. `count` of this warp's keys are visible.
  __device__ void weigh(Square& dots, int count, Staged<kDim>& staged) {
    const int warp = warp_id();
    float top[2] = {kNoScore, kNoScore};
    dots.for_each([&](float& score, int /*head*/, int key) {
      score = key < count ? score * score_scale(kDim) : -INFINITY;
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], dots.half[i / 4][i % 4]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = row_reduce(top[half], Larger{});
      if (lane_in_group() == 0) staged.tops[sum_row(2 * half)][warp / 4][warp % 4] = top[half];
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int j = 2 * half, head = sum_row(j);
      const float before = largest[half];
      float& now = largest[half];
#pragma unroll
      for (int i = 0; i < kWarps; ++i) now = fmaxf(now, staged.tops[head][i / 4][i % 4]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Half* to = &staged.weights.at[head][warp * kTileKeys + 8 * i + sum_col(0)];
        *reinterpret_cast<uint32_t*>(to) =
            pack_f16(power_of_two(dots.half[i][j] - now), power_of_two(dots.half[i][j + 1] - now));
      }
      const float rescale = power_of_two(before - now);
      total[j] *= rescale;
#pragma unroll
      for (int i = 0; i < 4 * kSquares; ++i) out[i / 4].half[i / 2 % 2][j + i % 2] *= rescale;
    }
  }

  __device__ void add_values(const Staged<kDim>& staged) {
    constexpr uint32_t kOnes = 0x3c003c00;
    if (warp_id() >= kValueWarps) return;
#pragma unroll
    for (int tile = 0; tile < kWarps; ++tile) {
      const Fragment weights = staged.weights.as_a(0, tile * kTileKeys);
      mma_f16(total, weights, kOnes, kOnes);
#pragma unroll
      for (int i = 0; i < kSquares; ++i) {
        out[i].add_f16(weights, staged.values[tile].as_values(warp_id() * kSquares + i));
      }
    }
  }

  __device__ void store(const Splits& splits, int64_t first_query, int heads, int split) const {
    if (warp_id() >= kValueWarps) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int j = 2 * half;
      if (sum_row(j) >= heads) continue;
      const int64_t at = (first_query + sum_row(j)) * splits.capacity + split;
      if (warp_id() == 0 && lane_in_group() == 0) {
        splits.log_totals[at] = largest[half] + __log2f(total[j]);
      }
      const float scale = __fdividef(1, total[j]);
      uint32_t* to = splits.outputs + at * (kDim / 2) + warp_id() * kSquares * 8 + lane_in_group();
#pragma unroll
      for (int i = 0; i < 2 * kSquares; ++i) {
        const Sums& sums = out[i / 2].half[i % 2];
        to[4 * i] = pack_f16(sums[j] * scale, sums[j + 1] * scale);
      }
    }
  }
};

/// For a block per row (x) and per 16 heads (y), which takes the splits z, z + gridDim.z and so on.
template <int kDim>
__global__ void __launch_bounds__(kThreads) attend_splits(Attention op, Splits splits, int group) {
  auto& staged = *dynamic_shared<Staged<kDim>>();
  const int row = blockIdx.x, warp = warp_id();
  const int cache_head = blockIdx.y % op.keys.heads, skipped = blockIdx.y / op.keys.heads * 16;
  const int heads = min(16, group - skipped);
  const int64_t first_query = int64_t{row} * (op.q.cols / kDim) + cache_head * group + skipped;
  const Tensor& blocks = op.selection.blocks;
  const auto own_key = [&](int step) {
    return step * kStepKeys + warp * kTileKeys + lane_id() % kTileKeys;
  };

  int split = blockIdx.z;
  const int first_rank = own_key(split) / op.selection.block_tokens;
  if (split == 0) prefetch_tables(op, row);
  await_earlier_kernels();
  let_next_kernel_start();  // only now, because the merge reads its inputs before it waits

  // The row, its first block ids and its queries share one trip to memory.
  const int position = op.table.rows[row].position, slot = op.table.rows[row].slot;
  const uint32_t first_block = first_rank < blocks.cols ? blocks.row<uint32_t>(row)[first_rank] : 0;
  const QueryPieces<kDim> queries(op.q.row<BFloat16>(0) + first_query * kDim, heads);

  const KeyList list(op.selection, position);
  const int steps = ceil_div(list.count, kStepKeys);
  const auto own_count = [&](int step) { return list.count - step * kStepKeys - warp * kTileKeys; };
  const auto locate = [&](int step, uint32_t block) {
    return find_entry(op, slot, cache_head, list.token(own_key(step), block));
  };
  const auto fetch = [&](const CachePlane& plane, CacheTile<kDim>& tile, uint32_t entry, int step) {
    tile.template fetch<Reuse::kNone>(plane, entry, own_count(step));
  };
  if (split >= steps) return;

  uint32_t entry = locate(split, first_block);
  fetch(op.keys, staged.keys[warp], entry, split);
  commit_copies();
  fetch(op.values, staged.values[warp], entry, split);
  commit_copies();
  queries.store(staged.q);
  __syncthreads();
  Fragment q[kDim / 16];
#pragma unroll
  for (int d = 0; d < kDim / 16; ++d) q[d] = staged.q.as_a(0, 16 * d);

  Softmax<kDim> softmax;
  for (int step = split;;) {
    const bool ends_split = step + kMaxSplits >= steps;
    const int next = ends_split ? split + gridDim.z : step + kMaxSplits;
    const bool is_last = ends_split && next >= min(steps, kMaxSplits);
    if (!is_last) entry = locate(next, list.block(op.selection, row, own_key(next)));

    await_copies<1>();
    __syncwarp();
    Square dots = staged.keys[warp].dots(q);
    __syncwarp();
    if (!is_last) fetch(op.keys, staged.keys[warp], entry, next);
    commit_copies();

    softmax.weigh(dots, own_count(step), staged);
    await_copies<1>();
    __syncthreads();
    softmax.add_values(staged);
    if (!is_last) {
      __syncthreads();
      fetch(op.values, staged.values[warp], entry, next);
      commit_copies();
    }

    if (ends_split) {
      softmax.store(splits, first_query, heads, split);
      if (is_last) return;
      softmax = {};
      split = next;
    }
    step = next;
  }
}

/// Two columns of attention over some of a query's keys.
struct Partial {
  float log_total = kNoScore;
  float2 output = {};
};

/// Merges part(0) to part(count - 1).
template <int kMost, class Part>
__device__ Partial merge(int count, Part part) {
  Partial parts[kMost];
  float largest = kNoScore, total = 0;
  float2 sum = {};
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i < count) parts[i] = part(i);
  }
#pragma unroll
  for (const Partial& each : parts) largest = fmaxf(largest, each.log_total);
#pragma unroll
  for (const Partial& each : parts) {
    const float weight = power_of_two(each.log_total - largest);
    total += weight;
    sum = {fmaf(weight, each.output.x, sum.x), fmaf(weight, each.output.y, sum.y)};
  }
  return {largest + __log2f(total), {__fdividef(sum.x, total), __fdividef(sum.y, total)}};
}

/// `ways` threads share a pair of columns, and each takes 16 of its splits.
__global__ void __launch_bounds__(kMergeThreads)
    merge_splits(Attention op, Splits splits, int ways) {
  __shared__ Partial shares[kMergeThreads];
  const int head_pairs = op.keys.dim / 2, block_pairs = kMergeThreads / ways;
  const int row = blockIdx.x, way = threadIdx.x / block_pairs;
  const int wanted = blockIdx.y * block_pairs + threadIdx.x % block_pairs;
  const int pair = min(wanted, op.q.cols / 2 - 1);
  const int head = pair / head_pairs, col = pair % head_pairs * 2;
  const int64_t query = int64_t{row} * op.heads() + head;
  const int64_t first = query * splits.capacity + way * kMergedAtOnce;
  const uint32_t* outputs = splits.outputs + first * head_pairs + col / 2;
  const int visible = op.selection.visible_count(op.table.rows[row].position);
  const int count = min(ceil_div(visible, kStepKeys), kMaxSplits);
  float2 gate = {1, 1};
  if (op.gate)
    gate = gate_factors(op.gate.row<uint32_t>(0)[(2 * query + 1) * head_pairs + col / 2]);
  await_inputs();

  Partial sum = merge<kMergedAtOnce>(count - way * kMergedAtOnce, [&](int i) {
    return Partial{splits.log_totals[first + i], unpack_f16(outputs[i * head_pairs])};
  });
  if (count > kMergedAtOnce) {
    shares[threadIdx.x] = sum;
    __syncthreads();
    if (way > 0) return;
    sum = merge<kMaxSplits / kMergedAtOnce>(
        ways, [&](int i) { return shares[i * block_pairs + threadIdx.x]; });
  }
  if (way > 0 || wanted != pair) return;
  reinterpret_cast<uint32_t*>(op.out.row<BFloat16>(row))[pair] =
      pack_bf16(sum.output.x * gate.x, sum.output.y * gate.y);
}

template <int kDim>
void attend(const Attention& op, Launcher& launcher) {
  const int rows = op.table.row_count;
  const int head_tiles = op.keys.heads * ceil_div(op.group(), 16);
  const int capacity = std::min(kMaxSplits, ceil_div(dense_positions(op), kStepKeys));
  const Splits splits(op, capacity, launcher);
  const int spread = splits.spread(op, launcher.queue());
  launcher.start_early();
  launcher.launch(attend_splits<kDim>,
                  {blocks(rows, head_tiles, spread), kThreads, sizeof(Staged<kDim>)}, op, splits,
                  op.group());
  const int ways = std::bit_ceil<unsigned>(ceil_div(capacity, kMergedAtOnce));
  launcher.launch(merge_splits,
                  {blocks(rows, ceil_div(op.q.cols / 2, kMergeThreads / ways)), kMergeThreads}, op,
                  splits, ways);
}

}  // namespace

void attention_decode(const Attention& op, Launcher& launcher) {
  with_head_size(op.keys.dim, [&]<int kDim> { attend<kDim>(op, launcher); });
}

}  // namespace godwit::cuda
