// Prefill attention on Hopper, for dense rows and for sparse rows that keep much of their context.
// attention_tile.cuh has its mapping. Over an f16 cache a block takes one tile, and its third
// warpgroup copies keys and values into the rings.
#include "backends/cuda/attention_tile.cuh"

namespace godwit::cuda {
namespace {

using namespace tiled_attention;

constexpr int kThreads = 3 * kWarpgroup;

/// For a block per row.
__global__ void mark_visible(RowTable table, Selection selection, int end_position, Masks masks) {
  auto* words = dynamic_shared<uint32_t>();
  const int row = blockIdx.x, position = table.rows[row].position;
  await_inputs();
  if (position >= end_position) return;
  for (int i = threadIdx.x; i < 2 * masks.steps; i += blockDim.x) words[i] = 0;
  __syncthreads();
  const KeyList list(selection, position);
#pragma unroll 4
  for (int key = threadIdx.x; key < list.count; key += blockDim.x) {
    const uint32_t token = list.token(key, list.block(selection, row, key));
    atomicOr(&words[token / 32], 1u << token % 32);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < masks.steps; i += blockDim.x) {
    masks.bits[int64_t{row} * masks.steps + i] = {words[2 * i], words[2 * i + 1]};
  }
}

/// Cuts a run's queries into full tiles, and a last one.
struct FullTiles {
  int group;

  __host__ __device__ int count(int rows, int runs) const {
    return rows * group / kTileQueries + runs;
  }
  __device__ int2 queries(const Run& /*run*/, int tile) const {
    return {tile * kTileQueries, (tile + 1) * kTileQueries};
  }
};

template <int kDim>
__device__ void fetch_entries(const Attention& op, const Tile& tile, Cursor<kDim>& keys,
                              Cursor<kDim>& values) {
  const int last = tile.last_position;
  const auto entry_of = [&](int first) {
    // Later entries may hold NaN, which a weight of zero would not hide.
    const int token = first + warp_id() % 4 * 16 + lane_id() % 16;
    return token > last ? kAbsent : find_entry(op, tile.run.slot, tile.cache_head, token);
  };
  const auto fetch = [](Cursor<kDim>& ring, const CachePlane& plane, uint32_t entry) {
    ring.await_drained();
    ring.buffer().fetch(plane.data, entry);
    ring.filled().arrive_after_copies();
    ring.advance();
  };
  uint32_t entry = entry_of(0);
#pragma unroll 1
  for (int first = 0; first <= last; first += kStepKeys) {
    const uint32_t next = entry_of(first + kStepKeys);
    fetch(keys, op.keys, entry);
    fetch(values, op.values, entry);
    entry = next;
  }
  commit_copies();
  await_copies<0>();
}

/// For a block per tile (x) and cache head (y).
template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    attend_tile(Attention op, FullTiles cut, int end_position, Masks masks) {
  auto& shared = Shared<kDim>::open(kWarpgroup);
  const int index = gridDim.x - 1 - blockIdx.x;  // a run's longest tiles go first
  const Tile tile(RunTiles(op.table, cut, index, end_position), index, blockIdx.y);
  await_inputs();
  if (tile.steps() == 0) return;
  __syncthreads();

  Cursor<kDim> keys(shared, kKeySide), values(shared, kValueSide);
  const int warpgroup = uniform(threadIdx.x / kWarpgroup);
  if (warpgroup == 2) {
    wgmma::shed_registers<40>();
    fetch_entries(op, tile, keys, values);
  } else {
    wgmma::claim_registers<232>();
    attend<false, 1>(op, tile, masks, warpgroup, shared.own[warpgroup], keys, values);
  }
}

}  // namespace

void attention_prefill_wgmma(const Attention& op, int end_position, Launcher& launcher) {
  const RowTable& table = op.table;
  Masks masks;
  if (end_position > dense_positions(op)) {
    masks.steps = ceil_div(end_position, kStepKeys);
    masks.bits = launcher.workspace().take<uint2>(size_t{1} * table.row_count * masks.steps);
    launcher.launch(mark_visible,
                    {blocks(table.row_count), kWarpgroup, masks.steps * sizeof(uint2)}, table,
                    op.selection, end_position, masks);
  }
  if (op.keys.format) return attend_in_teams(op, end_position, masks, launcher);
  const FullTiles cut{op.group()};
  const int tiles = cut.count(table.row_count, table.run_count);
  with_head_size(op.keys.dim, [&]<int kDim> {
    launcher.launch(attend_tile<kDim>,
                    {blocks(tiles, op.keys.heads), kThreads, sizeof(Shared<kDim>)}, op, cut,
                    end_position, masks);
  });
}

}  // namespace godwit::cuda
