// Attention on tensor cores, with an online softmax over gathered keys.
//
// A query is one head of one row. A block takes queries that share a list of keys, 16 to a warp,
// and streams those keys and their values through shared memory 16 at a time. Three schedules:
//   causal   prefill rows that see everything before them: 8 warps share each key across rows
//   sparse   prefill rows with blocks of their own: one warp per row and cache head
//   split    decode rows: as sparse, but the list is cut by its length alone, then merged
// Roofline: a sparse row gathers 4.2 MB for 50 MFLOP, so it is bound by L2 in prefill and by
//           latency in decoding.
#include "backends/cuda/attention.cuh"
#include "backends/cuda/mma.cuh"

namespace godwit::cuda {
namespace {

constexpr int kTileKeys = 16;
constexpr int kCausalWarps = 8;
constexpr int kMaxSplits = 128;
constexpr int kMinSplitKeys = 32;

__host__ __device__ int keys_per_split(int visible) {
  return max(kMinSplitKeys, round_up(ceil_div(visible, kMaxSplits), kTileKeys));
}

/// Queries are numbered from `row`'s first head of `cache_head`, row after row.
struct Work {
  int row, cache_head;
  int first_query, end_query;
  int first_key, end_key;  ///< in the list of the last query's row
};

template <int kDim>
struct KeyStage {
  SharedTile<Half, kTileKeys, kDim> keys, values;
};

/// One warp's 16 queries. A lane holds parts of two: g and g + 8.
template <int kDim>
struct Queries {
  int row[2], head[2], visible[2];
  bool present[2];
  Fragment q[kDim / 16];
  Square out[kDim / 16] = {};
  float largest[2] = {-1e30f, -1e30f};  // of scores in base 2
  float total[2] = {};                  // this lane's share until finish()

  __device__ Queries(const Attention& op, const Work& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int wanted = work.first_query + warp_id() * 16 + lane_group() + 8 * half;
      const int query = min(wanted, work.end_query - 1);
      present[half] = wanted == query;
      row[half] = work.row + query / op.group();
      head[half] = work.cache_head * op.group() + query % op.group();
      visible[half] =
          min(work.end_key, op.selection.visible_count(op.table.rows[row[half]].position));
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(op.q.row<BFloat16>(row[half]) + head[half] * kDim);
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        q[i / 2][i % 2 * 2 + half] = bf16_to_f16(pairs[4 * i + lane_in_group()]);
      }
    }
  }

  __device__ void attend(const KeyStage<kDim>& stage, int first_key) {
    Square parts[2] = {};  // two chains of dependent products
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d)
      parts[d % 2].add_f16(q[d], stage.keys.transposed_as_b(0, 16 * d));

    Square& weights = parts[0];
    const float scale = 1.44269504f * rsqrtf(kDim);
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float scores[4];
      float top = largest[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float dot =
            parts[0].half[i / 2][2 * half + i % 2] + parts[1].half[i / 2][2 * half + i % 2];
        scores[i] = first_key + i / 2 * 8 + sum_col(i) < visible[half] ? dot * scale : -INFINITY;
        top = fmaxf(top, scores[i]);
      }
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      rescale[half] = exp2f(largest[half] - top);
      largest[half] = top;
      total[half] *= rescale[half];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        total[half] += weights.half[i / 2][2 * half + i % 2] = exp2f(scores[i] - top);
    }
    if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) out[i / 8].half[i / 4 % 2][i % 4] *= rescale[i % 4 / 2];
    }
    const Fragment p = weights.as_a<pack_f16>();
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) out[d].add_f16(p, stage.values.as_b(0, 16 * d));
  }

  /// Calls visit(half, column, two neighbouring elements of the output) for the queries present.
  template <class Visit>
  __device__ void finish(Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total[half] += __shfl_xor_sync(kAllLanes, total[half], 1);
      total[half] += __shfl_xor_sync(kAllLanes, total[half], 2);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!present[half]) continue;
      const float scale = 1 / total[half];
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        const Sums& sums = out[i / 2].half[i % 2];
        visit(half, 8 * i + sum_col(0), float2{sums[2 * half] * scale, sums[2 * half + 1] * scale});
      }
    }
  }

  __device__ void store(const Attention& op) {
    finish([&](int half, int col, float2 value) {
      if (op.gate) {
        const BFloat16* gate = op.gate.row<BFloat16>(row[half]) + (2 * head[half] + 1) * kDim + col;
        const float2 gates = unpack_bf16(*reinterpret_cast<const uint32_t*>(gate));
        value = {value.x * sigmoid(gates.x), value.y * sigmoid(gates.y)};
      }
      BFloat16* to = op.out.row<BFloat16>(row[half]) + head[half] * kDim + col;
      *reinterpret_cast<uint32_t*>(to) = pack_bf16(value.x, value.y);
    });
  }
};

template <int kDim, int kWarps>
__device__ Queries<kDim> stream_keys(const Attention& op, const Work& work) {
  auto* stages = dynamic_shared<KeyStage<kDim>>();
  const int list_row = work.row + (work.end_query - 1) / op.group();
  const Row token = op.table.rows[list_row];

  // Lane i looks up key i of a tile, a tile before its copy. Keys past the end become zeros.
  const auto locate = [&](int first) {
    const int index = min(first + lane_id() % kTileKeys, work.end_key - 1);
    const int position = op.selection.visible_token(list_row, token.position, index);
    return op.keys.offset(op.table, token.slot, work.cache_head, position);
  };
  const auto request = [&](KeyStage<kDim>& stage, int first, int64_t located) {
    constexpr int kPieces = kDim / 8;
#pragma unroll 4
    for (int base = 0; base < kTileKeys * kPieces; base += kWarps * kWarp) {
      const int i = base + threadIdx.x;
      if (first >= work.end_key || i >= kTileKeys * kPieces) break;
      const int key = i / kPieces, col = i % kPieces * 8;
      const int64_t offset = __shfl_sync(kAllLanes, located, key) + col;
      const bool valid = first + key < work.end_key;
      copy_async(&stage.keys.at[key][col], static_cast<const Half*>(op.keys.data) + offset, valid);
      copy_async(&stage.values.at[key][col], static_cast<const Half*>(op.values.data) + offset,
                 valid);
    }
    commit_copies();
  };

  const int64_t located[2] = {locate(work.first_key), locate(work.first_key + kTileKeys)};
  request(stages[0], work.first_key, located[0]);
  request(stages[1], work.first_key + kTileKeys, located[1]);
  Queries<kDim> queries(op, work);
  for (int first = work.first_key, tile = 0; first < work.end_key; first += kTileKeys, ++tile) {
    const int64_t upcoming = locate(first + 2 * kTileKeys);
    await_copies<1>();
    __syncthreads();
    queries.attend(stages[tile % 2], first);
    __syncthreads();
    request(stages[tile % 2], first + 2 * kTileKeys, upcoming);
  }
  return queries;
}

template <int kDim>
__global__ void __launch_bounds__(kCausalWarps* kWarp)
    attend_causal(Attention op, int dense_positions) {
  const Run run = op.table.runs[blockIdx.z];
  const int queries = min(run.rows, dense_positions - run.position) * op.group();
  const int first = (gridDim.x - 1 - blockIdx.x) * kCausalWarps * 16;  // the longest go first
  const int end = min(first + kCausalWarps * 16, queries);
  await_inputs();
  if (first >= end) return;
  const Work work{
      run.first_row, int(blockIdx.y), first, end, 0, run.position + (end - 1) / op.group() + 1};
  stream_keys<kDim, kCausalWarps>(op, work).store(op);
}

/// For a block per row (x) and per 16 heads of a cache head (y).
__device__ Work one_row(const Attention& op) {
  const int row = blockIdx.x;
  const int tiles = ceil_div(op.group(), 16);
  const int first = blockIdx.y % tiles * 16;
  return {row,   int(blockIdx.y) / tiles,
          first, min(first + 16, op.group()),
          0,     op.selection.visible_count(op.table.rows[row].position)};
}

template <int kDim>
__global__ void __launch_bounds__(kWarp) attend_sparse(Attention op) {
  await_inputs();
  if (!op.selection.is_sparse(op.table.rows[blockIdx.x].position)) return;
  stream_keys<kDim, 1>(op, one_row(op)).store(op);
}

/// Each split's own attention output, and the base-2 logarithm of its softmax's denominator.
struct Splits {
  Tensor outputs;     ///< [rows * heads * capacity, dim]
  Tensor log_totals;  ///< [rows * heads, capacity]
};

template <int kDim>
__global__ void __launch_bounds__(kWarp) attend_split(Attention op, Splits splits) {
  Work work = one_row(op);
  const int split = blockIdx.z;
  const int keys = keys_per_split(work.end_key);
  work.first_key = split * keys;
  work.end_key = min(work.end_key, work.first_key + keys);
  await_inputs();
  if (work.first_key >= work.end_key) return;
  Queries<kDim> queries = stream_keys<kDim, 1>(op, work);
  queries.finish([&](int half, int col, float2 value) {
    const int index = (work.row * op.heads() + queries.head[half]) * splits.log_totals.cols + split;
    *reinterpret_cast<float2*>(splits.outputs.row<float>(index) + col) = value;
    if (col == 0)
      splits.log_totals.row<float>(0)[index] = queries.largest[half] + log2f(queries.total[half]);
  });
}

constexpr int kMergeThreads = 256;

// A block owns 32 columns of one head; each warp adds every eighth split.
__global__ void merge_splits(Attention op, Splits splits) {
  constexpr int kWarps = kMergeThreads / kWarp;
  __shared__ float2 partial[kWarps][kWarp];
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int col = blockIdx.z * kWarp + lane_id();
  const int query = row * op.heads() + head;
  const int visible = op.selection.visible_count(op.table.rows[row].position);
  const int count = ceil_div(visible, keys_per_split(visible));
  const float* log_totals = splits.log_totals.row<float>(query);
  await_inputs();

  float values[kMaxSplits / kWarps];
#pragma unroll
  for (int i = 0; i < kMaxSplits / kWarps; ++i) {
    const int split = i * kWarps + warp_id();
    values[i] =
        split < count ? splits.outputs.row<float>(query * splits.log_totals.cols + split)[col] : 0;
  }
  float largest = -INFINITY;
#pragma unroll
  for (int split = 0; split < kMaxSplits; split += kWarp) {
    largest = fmaxf(largest, log_totals[min(split + lane_id(), count - 1)]);
  }
  largest = warp_reduce(largest, Larger{});
  float2 sum = {};  // of weighted values, and of weights
#pragma unroll
  for (int i = 0; i < kMaxSplits / kWarps; ++i) {
    const int split = i * kWarps + warp_id();
    const float weight = split < count ? exp2f(log_totals[split] - largest) : 0;
    sum = {sum.x + weight * values[i], sum.y + weight};
  }
  partial[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (warp_id() != 0) return;
  for (int warp = 1; warp < kWarps; ++warp) {
    sum = {sum.x + partial[warp][lane_id()].x, sum.y + partial[warp][lane_id()].y};
  }
  store_attended(op, row, head, col, sum.x / sum.y);
}

template <int kDim>
void attend(const Attention& op, Launcher& launcher) {
  constexpr size_t kSharedBytes = 2 * sizeof(KeyStage<kDim>);
  const RowTable& table = op.table;
  const Selection& selection = op.selection;
  const int head_tiles = op.keys.heads * ceil_div(op.group(), 16);
  // No row sees more tokens than this, and rows at lower positions see all of theirs.
  const int dense_positions =
      selection.blocks
          ? std::min(table.max_context, (selection.blocks.cols + 1) * selection.block_tokens - 1)
          : table.max_context;

  if (table.phase == Phase::kDecode) {
    const int capacity = std::min(kMaxSplits, ceil_div(dense_positions, kMinSplitKeys));
    const int queries = table.row_count * op.heads();
    const Splits splits{workspace_tensor(launcher, DType::kF32, queries * capacity, kDim),
                        workspace_tensor(launcher, DType::kF32, queries, capacity)};
    launcher.launch(attend_split<kDim>,
                    {blocks(table.row_count, head_tiles, capacity), kWarp, kSharedBytes}, op,
                    splits);
    launcher.launch(merge_splits,
                    {blocks(table.row_count, op.heads(), kDim / kWarp), kMergeThreads}, op, splits);
    return;
  }
  const int query_tiles =
      ceil_div(std::min(longest_run(table), dense_positions) * op.group(), kCausalWarps * 16);
  launcher.launch(
      attend_causal<kDim>,
      {blocks(query_tiles, op.keys.heads, table.run_count), kCausalWarps * kWarp, kSharedBytes}, op,
      dense_positions);
  if (dense_positions < table.max_context) {
    launcher.launch(attend_sparse<kDim>, {blocks(table.row_count, head_tiles), kWarp, kSharedBytes},
                    op);
  }
}

}  // namespace

void run(const Attention& op, Launcher& launcher) {
  switch (op.q.type == DType::kBF16 && op.keys.type == DType::kF16 ? op.keys.dim : 0) {
    case 64:
      return attend<64>(op, launcher);
    case 128:
      return attend<128>(op, launcher);
    case 256:
      return attend<256>(op, launcher);
    default:
      return attention_f32(op, launcher);
  }
}

}  // namespace godwit::cuda
