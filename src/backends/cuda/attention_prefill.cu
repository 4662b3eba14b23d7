// Prefill attention with mma.sync. A query is one head of one row, and a warp keeps 16 queries and
// their outputs in registers while keys and values pass through shared memory 16 at a time.
//
// Mapping:  rows that see everything before them go to `attend_causal`, whose warps share each key.
//           In `attend_gathered` a warp owns one row's heads and fetches that row's keys alone,
//           so its sums do not depend on its neighbours. Rows share what they can through L1.
// Sync:     a gathering warp waits for no other. It refills its keys while its values are in use,
//           and its values while its keys are. Each launch is one wave of blocks, whose rows start
//           together and sweep the cache in step, so that one finds in L2 what another brought.
// Roofline: a sparse row of the hybrid models gathers 4.2 MB for 50 MFLOP, so L2 binds it.
#include "backends/cuda/record_rows.cuh"

namespace godwit::cuda {
namespace {

constexpr int kWarps = 8;

template <int kDim>
struct Stage {
  CacheTile<kDim> keys, values;
};

/// One warp's 16 queries. A lane holds parts of two: g and g + 8.
template <int kDim>
struct Queries {
  int entry[2];  ///< in an array [rows, heads, kDim]; negative if the query is absent
  Fragment q[kDim / 16];
  Square out[kDim / 16] = {};
  RunningSoftmax softmax;

  /// Queries are numbered from `row`'s first head of `cache_head`, row after row.
  __device__ Queries(const Attention& op, int row, int cache_head, int group, int first, int end) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int wanted = first + sum_row(2 * half), query = min(wanted, end - 1);
      const int at = ((row + query / group) * op.keys.heads + cache_head) * group + query % group;
      entry[half] = wanted == query ? at : -1;
      const uint32_t* pairs = own_pairs(op.q, at);
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) q[i / 2][i % 2 * 2 + half] = query_to_f16(pairs[4 * i]);
    }
  }

  // Into and out of the order of record_rows.cuh.
  __device__ void cross_queries() {
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) cross_pairs(q[i / 4][i % 4], q[i / 4 + kDim / 32][i % 4]);
  }
  __device__ void cross_outputs() {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      cross_sums(out[i / 2].half[i % 2], out[i / 2 + kDim / 32].half[i % 2]);
    }
  }

  /// Each half's query sees the first `visible[half]` of these keys.
  __device__ Fragment weigh(Square dots, const int (&visible)[2]) {
    dots.for_each([&](float& dot, int query, int key) {
      dot = key < (query < 8 ? visible[0] : visible[1]) ? dot : -INFINITY;
    });
    Fragment weights[1];
    softmax.weigh<kDim>(dots.half, weights, [&](int i) -> Sums& { return out[i / 2].half[i % 2]; });
    return weights[0];
  }

  __device__ void add(const Fragment& weights, const CacheTile<kDim>& values) {
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) out[d].add_f16(weights, values.as_values(d));
  }

  __device__ void store(const Attention& op) const {
    const float scales[2] = {softmax.scale(0), softmax.scale(1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (entry[half] < 0) continue;
      uint32_t gates[kDim / 8] = {};
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        if (op.gate) gates[i] = own_pairs(op.gate, 2 * entry[half] + 1)[4 * i];
      }
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        const Sums& sums = out[i / 2].half[i % 2];
        const float2 gate = op.gate ? gate_factors(gates[i]) : float2{1, 1};
        own_pairs(op.out, entry[half])[4 * i] = pack_bf16(
            sums[2 * half] * scales[half] * gate.x, sums[2 * half + 1] * scales[half] * gate.y);
      }
    }
  }

 private:
  __device__ static uint32_t* own_pairs(const Tensor& array, int entry) {
    return static_cast<uint32_t*>(array.data) + int64_t{entry} * (kDim / 2) + lane_in_group();
  }
};

constexpr int kCausalStages = 3;

/// For a block per 128 queries (x) of a cache head (y) and a run (z).
template <int kDim, bool kCompressed>
__global__ void __launch_bounds__(kWarps* kWarp)
    attend_causal(Attention op, int group, int end_position) {
  auto* stages = dynamic_shared<Stage<kDim>>();
  const Run run = op.table.runs[blockIdx.z];
  const int index = gridDim.x - 1 - blockIdx.x;  // the longest go first
  const int2 range = kCompressed
                         ? WindowTiles<kWarps * 16>(op.exact.window, group).queries(run, index)
                         : int2{index * kWarps * 16, (index + 1) * kWarps * 16};
  const int first = range.x;
  const int end = min(range.y, min(run.rows, end_position - run.position) * group);
  await_inputs();
  if (first >= end) return;

  const int keys = run.position + (end - 1) / group + 1;
  const Viewer viewer(op.exact.window, run, keys - 1, blockIdx.y);
  // A tile's page if the cache is compressed, and otherwise this lane's entry.
  const auto locate = [&](int tile) {
    const int token = min(tile * kTileKeys + lane_id() % kTileKeys, keys - 1);
    return kCompressed ? viewer.page(op.table, token) : find_entry(op, run.slot, blockIdx.y, token);
  };
  // Four warps share a tile's keys, and four its values.
  const bool takes_keys = warp_id() < 4;
  const auto own_tile = [&](int tile) -> CacheTile<kDim>& {
    Stage<kDim>& stage = stages[tile % kCausalStages];
    return takes_keys ? stage.keys : stage.values;
  };
  using Share = RowShare<kDim>;
  const ChunkReader<kDim> reader(op, takes_keys);
  const int row = warp_id() % 4 * Share::kPassRows + Share::row();
  typename ChunkReader<kDim>::Chunk chunk;
  const auto fetch = [&](int tile, uint32_t entry) {
    if constexpr (!kCompressed) {
      own_tile(tile).template fetch_quarter<Reuse::kL2>(takes_keys ? op.keys : op.values, entry,
                                                        keys - tile * kTileKeys, warp_id() % 4);
    } else if (warp_id() % 4 < Share::kPasses) {
      if (tile > 0) {
        const ChunkPieces made = reader.unpack(viewer, chunk, (tile - 1) * kTileKeys + row);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          *own_tile(tile - 1).piece(row, Share::piece(i)) = made.pieces[i];
      }
      chunk = reader.load(viewer, entry, tile * kTileKeys + row);
    }
    commit_copies();
  };
  fetch(0, locate(0));
  fetch(1, locate(1));
  uint32_t entry = locate(2);

  const int own = first + warp_id() * 16;
  Queries<kDim> queries(op, run.first_row, blockIdx.y, group, own, end);
  if (kCompressed) queries.cross_queries();
  int visible[2] = {run.position + (own + sum_row(0)) / group + 1,
                    run.position + (own + sum_row(2)) / group + 1};
  for (int tile = 0; tile * kTileKeys < keys; ++tile) {
    await_copies<1>();
    __syncthreads();
    fetch(tile + 2, entry);
    entry = locate(tile + 3);
    const Stage<kDim>& stage = stages[tile % kCausalStages];
    queries.add(queries.weigh(stage.keys.dots(queries.q), visible), stage.values);
    for (int& count : visible) count -= kTileKeys;
  }
  await_copies<0>();
  if (kCompressed) queries.cross_outputs();
  queries.store(op);
}

/// Whether most of a sample of the row's blocks are its neighbour's too. Fetching through L1 gains
/// if they are, and loses as much if not. The answer changes no result.
__device__ bool agrees_with_neighbour(const Tensor& blocks, int row) {
  if ((row ^ 1) >= blocks.rows) return false;
  const int32_t wanted = blocks.row<int32_t>(row)[lane_id() * blocks.cols / kWarp];
  const int32_t* theirs = blocks.row<int32_t>(row ^ 1);
  int low = 0;
  for (int high = blocks.cols; high - low > 1;) {
    const int middle = (low + high) / 2;
    (theirs[middle] <= wanted ? low : high) = middle;
  }
  return __popc(__ballot_sync(kAllLanes, theirs[low] == wanted)) >= kWarp * 5 / 8;
}

/// For a warp per job. Jobs count through the rows, and then through the heads, 16 at a time.
template <int kDim>
__global__ void __launch_bounds__(kWarps* kWarp)
    attend_gathered(Attention op, int group, int first_position, int first_job, int end_job) {
  Stage<kDim>& stage = dynamic_shared<Stage<kDim>>()[warp_id()];
  const int job = first_job + blockIdx.x * (blockDim.x / kWarp) + warp_id();
  const int row = job % op.table.row_count, head_tile = job / op.table.row_count;
  await_inputs();
  if (job >= end_job) return;
  const int position = op.table.rows[row].position, slot = op.table.rows[row].slot;
  if (position < first_position) return;
  const int cache_head = head_tile % op.keys.heads, skipped = head_tile / op.keys.heads * 16;

  // Lane i follows key i of each tile: to its block two tiles ahead, and to its entry one ahead.
  const KeyList list(op.selection, position);
  int key = lane_id() % kTileKeys;
  uint32_t block = list.block(op.selection, row, key);
  const auto next_entry = [&] {
    const int token = list.token(key, block);
    key += kTileKeys;
    block = list.block(op.selection, row, key);
    return find_entry(op, slot, cache_head, token);
  };
  const bool is_shared = agrees_with_neighbour(op.selection.blocks, row);
  const auto fetch = [&](const CachePlane& plane, CacheTile<kDim>& tile, uint32_t entry,
                         int count) {
    is_shared ? tile.template fetch<Reuse::kL1>(plane, entry, count)
              : tile.template fetch<Reuse::kL2>(plane, entry, count);
    commit_copies();
  };
  uint32_t entry = next_entry();
  fetch(op.keys, stage.keys, entry, list.count);
  fetch(op.values, stage.values, entry, list.count);

  Queries<kDim> queries(op, row, cache_head, group, skipped, group);
  for (int left = list.count; left > 0; left -= kTileKeys) {
    entry = next_entry();
    await_copies<1>();
    __syncwarp();
    const Square dots = stage.keys.dots(queries.q);
    __syncwarp();
    fetch(op.keys, stage.keys, entry, left - kTileKeys);

    const Fragment weights = queries.weigh(dots, {left, left});
    await_copies<1>();
    __syncwarp();
    queries.add(weights, stage.values);
    __syncwarp();
    fetch(op.values, stage.values, entry, left - kTileKeys);
  }
  await_copies<0>();
  queries.store(op);
}

/// Calls visit.operator()<dim, whether the cache is compressed>().
template <class Visit>
void with_cache(const Attention& op, Visit visit) {
  with_head_size(op.keys.dim, [&]<int kDim> {
    if (op.keys.format) return visit.template operator()<kDim, true>();
    visit.template operator()<kDim, false>();
  });
}

}  // namespace

void attention_prefill_causal(const Attention& op, int end_position, Launcher& launcher) {
  const int rows = std::min(longest_run(op.table), end_position);
  const int tiles = op.keys.format
                        ? WindowTiles<kWarps * 16>(op.exact.window, op.group()).count(rows, 1)
                        : ceil_div(rows * op.group(), kWarps * 16);
  with_cache(op, [&]<int kDim, bool kCompressed> {
    launcher.launch(attend_causal<kDim, kCompressed>,
                    {blocks(tiles, op.keys.heads, op.table.run_count), kWarps * kWarp,
                     kCausalStages * sizeof(Stage<kDim>)},
                    op, op.group(), end_position);
  });
}

void attention_prefill_gathered(const Attention& op, int first_position, Launcher& launcher) {
  const int jobs = op.table.row_count * op.keys.heads * ceil_div(op.group(), 16);
  const Queue& queue = launcher.queue();
  with_head_size(op.keys.dim, [&]<int kDim> {
    const int most_warps = std::min<int>(kWarps, queue.shared_bytes / sizeof(Stage<kDim>));
    const int wave = ceil_div(jobs, ceil_div(jobs, most_warps * queue.multiprocessors));
    const int warps = ceil_div(wave, queue.multiprocessors);
    for (int first = 0; first < jobs; first += wave) {
      launcher.launch(attend_gathered<kDim>,
                      {blocks(ceil_div(wave, warps)), warps * kWarp, warps * sizeof(Stage<kDim>)},
                      op, op.group(), first_position, first, std::min(first + wave, jobs));
    }
  });
}

}  // namespace godwit::cuda
