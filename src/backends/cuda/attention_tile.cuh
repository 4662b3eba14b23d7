// The products and the softmax of Hopper's prefill attention, whatever fills its rings.
//
// Mapping:  a query is one head of one row, and a tile is 128 that share a cache head. Two
//           warpgroups take 64 queries each, whose outputs stay in registers, and 64 keys at a
//           step. A sparse row takes every step too and masks what it did not select, so its sums
//           are grouped by position and do not depend on what its neighbours selected.
// Sync:     two barriers for each buffer of the rings, and none between the warpgroups, so that one
//           multiplies while the other takes its softmax. Each queues a step's scores together
//           with the last step's values, and so waits for the tensor cores once a step.
// Roofline: at 256 columns a step is 2,048 cycles of the tensor cores, which read shared memory in
//           three quarters of them, and 64 KB from L2, which takes about as long.
#pragma once

#include "backends/cuda/attention_ring.cuh"
#include "backends/cuda/record_rows.cuh"

namespace godwit::cuda::tiled_attention {

inline constexpr int kWarpgroupQueries = 64;
inline constexpr int kTileQueries = 2 * kWarpgroupQueries;
inline constexpr int kStepKeys = 64;

/// A bit for each token that a row sees.
struct Masks {
  uint2* bits = nullptr;  ///< [rows, steps]
  int steps = 0;
};

/// Over a compressed cache.
void attend_in_teams(const Attention& op, int end_position, const Masks& masks, Launcher& launcher);

/// A run's share of the tiles into which `Cut` divides a step's queries. A run's are numbered row
/// after row, over the heads of one cache head. It gets more tiles than they fill, so that its
/// first follows from its first row.
template <class Cut>
struct RunTiles {
  const Cut& cut;
  Run run;
  int first_tile, queries;

  /// The run that has tile `index`.
  __device__ RunTiles(const RowTable& table, const Cut& cut, int index, int end_position)
      : cut(cut) {
    int low = 0;
    for (int high = table.run_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (cut.count(table.runs[middle].first_row, middle) <= index ? low : high) = middle;
    }
    run = table.runs[low];
    first_tile = cut.count(run.first_row, low);
    queries = min(run.rows, max(end_position - run.position, 0)) * cut.group;
  }

  /// A tile's first query and its end.
  __device__ int2 range(int index) const {
    const int2 most = cut.queries(run, index - first_tile);
    return {most.x, min(most.y, queries)};
  }

  /// Of `count` tiles from `index` on, or -1 if they have no queries.
  __device__ int last_position(int index, int count) const {
    const int end = range(index + count - 1).y;
    return min(range(index).x, range(index).y) < end ? run.position + (end - 1) / cut.group : -1;
  }
};

/// A block's queries.
struct Tile {
  Run run;
  int group, cache_head;
  int first, end;     ///< queries; none in a spare tile
  int last_position;  ///< of the tiles that take their steps together; -1 if there are none

  template <class Cut>
  __device__ Tile(const RunTiles<Cut>& tiles, int index, int cache_head, int partners = 1)
      : run(tiles.run),
        group(tiles.cut.group),
        cache_head(cache_head),
        first(tiles.range(index).x),
        end(tiles.range(index).y),
        last_position(tiles.last_position(index - index % partners, partners)) {}

  /// The run's row of the tile's query i. Absent queries borrow the last row.
  __device__ int row_of(int i) const { return min(first + i, end - 1) / group; }
  __device__ int steps() const { return (last_position + kStepKeys) / kStepKeys; }

  /// For Buffer: where a warpgroup's queries lie in an array [rows, heads, kDim].
  __device__ uint32_t own_entry(const Attention& op, int warpgroup) const {
    const int query = first + warpgroup * kWarpgroupQueries + warp_id() % 4 * 16 + lane_id() % 16;
    if (query >= end) return kAbsent;
    return ((run.first_row + query / group) * op.keys.heads + cache_head) * group + query % group;
  }
};

template <int kCount>
__device__ void pin(Sums (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) wgmma::pin(sums[i / 4][i % 4]);
}

__device__ inline void await_own_rows() {
  commit_copies();
  await_copies<0>();
  __syncwarp();
}

/// One warpgroup's queries. A lane holds parts of two: g and g + 8 of its warp's 16.
template <int kDim>
struct Queries {
  using Scores = Sums[kStepKeys / 8];

  Sums out[kDim / 8] = {};
  RunningSoftmax softmax;

  /// The queries stay in shared memory. Holding them in registers is no faster, and ptxas lets the
  /// weights overwrite a wgmma operand that is carried round the loop.
  template <bool kCrossed>
  __device__ static void fetch(const Attention& op, uint32_t entry, Buffer<kDim>& own) {
    own.fetch(op.q.data, entry);
    await_own_rows();
    constexpr uint32_t kHalfPieces = kDim / 16;
#pragma unroll 2
    for (uint32_t i = lane_id(); i < 16 * kHalfPieces; i += kWarp) {
      const uint32_t row = warp_id() % 4 * 16 + i / kHalfPieces;
      uint4* first = own.at(row, i % kHalfPieces);
      uint4* second = own.at(row, i % kHalfPieces + kHalfPieces);
      auto low = bits_as<Fragment>(*first), high = bits_as<Fragment>(*second);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        low[j] = query_to_f16(low[j]), high[j] = query_to_f16(high[j]);
        if (kCrossed) cross_pairs(low[j], high[j]);
      }
      *first = bits_as<uint4>(low), *second = bits_as<uint4>(high);
    }
    wgmma::publish_shared();
  }

  __device__ static void queue_scores(const Buffer<kDim>& queries, const Buffer<kDim>& keys,
                                      Scores& scores) {
    const uint64_t a = wgmma::describe(&queries), b = wgmma::describe(&keys);
    wgmma::begin();
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      const int offset = d / 4 * kSlabPieces + d % 4 * 2;
      wgmma::multiply_f16(scores, a + offset, b + offset, d > 0);
    }
    wgmma::commit();
  }

  __device__ static void hide(Scores& scores, int half, uint2 visible) {
    const uint32_t own[2] = {visible.x >> sum_col(0), visible.y >> sum_col(0)};
#pragma unroll
    for (int i = 0; i < kStepKeys / 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = own[i / 8] >> (i / 2 % 4 * 8 + i % 2) & 1 ? score : -INFINITY;
    }
  }

  __device__ void weigh(Scores& scores, Fragment (&weights)[kStepKeys / 16]) {
    softmax.weigh<kDim>(scores, weights, [&](int i) -> Sums& { return out[i]; });
#pragma unroll
    for (int i = 0; i < kStepKeys / 4; ++i) wgmma::pin(weights[i / 4][i % 4]);
  }

  __device__ void queue_values(Fragment (&weights)[kStepKeys / 16], Buffer<kDim>& values) {
    const uint64_t first = wgmma::describe(values.slabs);
    pin(out);
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
      if constexpr (kDim == 64) wgmma::multiply_f16(out, weights[i], first + i * 128);
#pragma unroll
      for (int slab = 0; slab + 1 < kDim / 64; slab += 2) {
        wgmma::multiply_f16(out + 8 * slab, weights[i], first + slab * kSlabPieces + i * 128,
                            sizeof(values.slabs[0]));
      }
    }
    wgmma::commit();
  }

  /// The outputs replace their gates in the buffer, from where they leave in whole rows.
  __device__ void store(const Attention& op, Buffer<kDim>& gates, uint32_t entry) {
    const float scales[2] = {softmax.scale(0), softmax.scale(1)};
    const auto replace = [&](auto factors) {
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) {
        const int half = i % 2;
        uint32_t& pair = gates.own_pair(half, i / 2);
        const float2 gate = factors(pair);
        pair = pack_bf16(out[i / 2][2 * half] * scales[half] * gate.x,
                         out[i / 2][2 * half + 1] * scales[half] * gate.y);
      }
    };
    if (op.gate) {
      await_own_rows();
      replace([](uint32_t pair) { return gate_factors(pair); });
    } else {
      replace([](uint32_t /*pair*/) { return float2{1, 1}; });
    }
    __syncwarp();
    gates.for_own_pieces(op.out.data, entry, [](const uint4* here, uint4* there, bool is_present) {
      if (is_present) *there = *here;
    });
    __syncwarp();
  }
};

/// The lowest `count` of 64 bits.
__device__ inline uint2 lowest_bits(int count) {
  return {~__funnelshift_lc(0, ~0u, max(count, 0)), ~__funnelshift_lc(0, ~0u, max(count - 32, 0))};
}

/// One of the first two warpgroups takes its half of a tile. With kCrossed, the rings' columns are
/// in the order of record_rows.cuh.
template <bool kCrossed, int kPartners, int kDim>
__device__ void attend(const Attention& op, const Tile& tile, const Masks& masks, int warpgroup,
                       Buffer<kDim>& own, Cursor<kDim>& keys, Cursor<kDim>& values) {
  const auto sync_warpgroup = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroup) : "memory");
  };
  Queries<kDim>::template fetch<kCrossed>(op, tile.own_entry(op, warpgroup), own);
  sync_warpgroup();

  Queries<kDim> queries;
  const int query = warp_id() * 16 + lane_group();
  const int rows[2] = {tile.row_of(query), tile.row_of(query + 8)};
  const bool is_masked = op.selection.is_sparse(tile.last_position);
  const int whole_steps = is_masked ? 0 : (tile.run.position + tile.row_of(0) + 1) / kStepKeys;
  const uint2* bits = masks.bits + int64_t{tile.run.first_row} * masks.steps;
  typename Queries<kDim>::Scores scores;
  Fragment weights[kStepKeys / 16];

  const auto finish_values = [&] {
    wgmma::await<0>();
    pin(queries.out);
  };
  const auto take_step = [&]<bool kAddsValues>(int step) {
    keys.await_filled();
    if (kAddsValues) values.await_filled();
    wgmma::publish_shared();
    uint2 selected[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (is_masked) selected[half] = bits[rows[half] * masks.steps + step];
    }
    // The index is always 0. It keeps ptxas from holding 16 descriptors in registers, and spilling.
    queries.queue_scores((&own)[values.lap() >> 30], keys.buffer(), scores);
    if (kAddsValues) queries.queue_values(weights, values.buffer());
    wgmma::await<kAddsValues ? 1 : 0>();
    pin(scores);
    keys.template release<kPartners>();
    if (kAddsValues) finish_values(), values.template release<kPartners>();
    if (step >= whole_steps) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int seen = tile.run.position + rows[half] + 1 - step * kStepKeys;
        queries.hide(scores, half, is_masked ? selected[half] : lowest_bits(seen));
      }
    }
    queries.weigh(scores, weights);
  };
  take_step.template operator()<false>(0);
#pragma unroll 1
  for (int step = 1; step < tile.steps(); ++step) take_step.template operator()<true>(step);
  values.await_filled();
  wgmma::publish_shared();
  sync_warpgroup();  // which has then done with the queries
  queries.queue_values(weights, values.buffer());
  const uint32_t entry = tile.own_entry(op, warpgroup);
  if (op.gate) own.fetch(op.gate.data, 2 * entry + 1);  // which keeps kAbsent
  finish_values();
  values.template release<kPartners>();

#pragma unroll
  for (int i = 0; kCrossed && i < kDim / 16; ++i) {
    cross_sums(queries.out[i], queries.out[i + kDim / 16]);
  }
  queries.store(op, own, entry);
}

}  // namespace godwit::cuda::tiled_attention
