// Prefill attention on Hopper, for dense rows and for sparse rows that keep much of their context.
//
// Mapping:  a query is one head of one row, and a block owns 128 that share a cache head. Two
//           warpgroups take 64 queries each, whose outputs stay in registers, and 64 keys at a
//           step. A third fetches queries, keys, values and gates into a ring. A sparse row takes
//           every step too and masks what it did not select, so its sums are grouped by position
//           and do not depend on what its neighbours selected.
//           A compressed cache takes two warpgroups to unpack. Two blocks whose queries see the
//           same exact window form a cluster, unpack half of the rows each, and exchange them.
// Sync:     two barriers for each buffer of the ring, and none between the warpgroups, so that one
//           multiplies while the other takes its softmax. Each queues a step's scores together
//           with the last step's values, and so waits for the tensor cores once a step.
// Roofline: at 256 columns a step is 2,048 cycles of the tensor cores and 64 KB from L2, which
//           takes about as long. Unpacking half a step adds 900 instructions to the 800 that each
//           scheduler issues anyway, and they do not hide behind the products.
#include "backends/cuda/attention_ring.cuh"
#include "backends/cuda/records.cuh"

namespace godwit::cuda {
namespace {

using namespace attention_ring;

constexpr int kWarpgroupQueries = 64;
constexpr int kTileQueries = 2 * kWarpgroupQueries;
constexpr int kStepKeys = 64;
static_assert(kStepKeys == 1 << kRecordPageShift);

/// A bit for each token that a row sees.
struct Masks {
  uint2* bits = nullptr;  ///< [rows, steps]
  int steps = 0;
};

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

/// A block's queries. A run's are numbered row after row, over the heads of one cache head.
struct Tile {
  Run run;
  int group, cache_head;
  int first, end;  ///< queries; none in a spare tile
  int shared_end;  ///< of the cluster's queries; 0 if it has none

  /// Each run gets more tiles than its rows fill, so its first follows from its first row.
  __host__ __device__ static int count(const Window* window, int rows, int runs, int group) {
    if (window) return WindowTiles<kTileQueries>(*window, group).count(rows, runs);
    return rows * group / kTileQueries + runs;
  }

  /// `window` is that of a compressed cache, or null.
  __device__ Tile(const RowTable& table, const Window* window, int group, int cache_head, int index,
                  int partners, int end_position)
      : group(group), cache_head(cache_head) {
    int low = 0;
    for (int high = table.run_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (count(window, table.runs[middle].first_row, middle, group) <= index ? low : high) = middle;
    }
    run = table.runs[low];
    index -= count(window, run.first_row, low, group);
    const int all = min(run.rows, max(end_position - run.position, 0)) * group;
    const auto range = [&](int i) {
      const int2 most = window ? WindowTiles<kTileQueries>(*window, group).queries(run, i)
                               : int2{i * kTileQueries, (i + 1) * kTileQueries};
      return int2{most.x, min(most.y, all)};
    };
    first = range(index).x;
    end = range(index).y;
    shared_end = range(index | (partners - 1)).y;
    if (range(index & -partners).x >= shared_end) shared_end = 0;
  }

  /// The run's row of the tile's query i. Absent queries borrow the last row.
  __device__ int row_of(int i) const { return min(first + i, end - 1) / group; }
  __device__ int last_position() const { return run.position + (shared_end - 1) / group; }

  /// For Buffer: where a warpgroup's queries lie in an array [rows, heads, kDim].
  __device__ uint32_t own_entry(const Attention& op, int warpgroup) const {
    const int query = first + warpgroup * kWarpgroupQueries + warp_id() % 4 * 16 + lane_id() % 16;
    if (query >= end) return kAbsent;
    return ((run.first_row + query / group) * op.keys.heads + cache_head) * group + query % group;
  }
};

template <int kDim>
__device__ void fetch_queries(const Attention& op, const Tile& tile, int warpgroup,
                              Cursor<kDim>& ring) {
  ring.fill([&] { ring.buffer().fetch(op.q.data, tile.own_entry(op, warpgroup)); });
}

template <int kDim>
__device__ void fetch_gates(const Attention& op, const Tile& tile, int warpgroup,
                            Cursor<kDim>& ring) {
  const uint32_t entry = tile.own_entry(op, warpgroup);
  ring.fill([&] {
    if (op.gate) ring.buffer().fetch(op.gate.data, 2 * entry + 1);  // which keeps kAbsent
  });
}

/// One warpgroup fills both sides, in the ring's order.
template <int kDim>
__device__ void produce(const Attention& op, const Tile& tile, Shared<kDim>& shared) {
  Cursor<kDim> keys{shared, kKeySide}, values{shared, kValueSide};
  const int last = tile.last_position();
  const auto entry_of = [&](int first) {
    // Later entries may hold NaN, which a weight of zero would not hide.
    const int token = first + warp_id() % 4 * 16 + lane_id() % 16;
    return token > last ? kAbsent : find_entry(op, tile.run.slot, tile.cache_head, token);
  };
  const auto fetch = [](Cursor<kDim>& ring, const CachePlane& plane, uint32_t entry) {
    ring.fill([&] { ring.buffer().fetch(plane.data, entry); });
  };
  uint32_t entry = entry_of(0);
  fetch_queries(op, tile, 0, values);
  fetch(keys, op.keys, entry);
  fetch_queries(op, tile, 1, values);
#pragma unroll 1
  for (int first = kStepKeys; first <= last; first += kStepKeys) {
    const uint32_t next = entry_of(first);
    fetch(keys, op.keys, next);
    fetch(values, op.values, entry);
    entry = next;
  }
  fetch_gates(op, tile, 0, keys);
  fetch(values, op.values, entry);
  fetch_gates(op, tile, 1, keys);
}

/// The parts in which a warp unpacks its 16 rows of a step. Each is a whole number of passes.
constexpr int parts_of(int dim) { return dim > 64 ? 2 : 1; }

/// A block unpacks all the parts, or with a partner every other one.
template <int kDim, int kPartners, int kBits>
__device__ void unpack_entries(const Attention& op, const Tile& tile, bool is_key,
                               Cursor<kDim>& ring) {
  constexpr uint32_t kParts = parts_of(kDim), kRows = 16 / kParts;
  const int last = tile.last_position(), rank = blockIdx.x % kPartners;
  const int own = __shfl_sync(kAllLanes, warp_id() % 4 * 16, 0);  // which shows that it is uniform
  const Viewer viewer(op.exact.window, tile.run, last, tile.cache_head);
  const auto row_of = [&](uint32_t part) -> int { return own + part % kParts * kRows; };
  const auto step_of = [](uint32_t part) -> int { return part / kParts * kStepKeys; };
  // All lanes find the same page. A compiler that knew it would wait for the load at once, to move
  // the page to a uniform register.
  const auto page_of = [&](uint32_t part) {
    return viewer.page(op.table, min(step_of(part) + lane_id(), last));
  };

  RecordReader<kDim, kDim / 64 / kParts> ahead(is_key, kBits);
  ahead.load(op, viewer, page_of(rank), row_of(rank));
  uint32_t page = page_of(rank + kPartners);
#pragma unroll 1
  for (uint32_t part = rank; step_of(part) <= last; part += kPartners) {
    const auto records = ahead;
    ahead.load(op, viewer, page, row_of(part + kPartners));
    page = page_of(part + 2 * kPartners);

    ring.await_drained();
    const Rows<kDim, kRows> rows{ring.buffer(), row_of(part)};
    const int first = step_of(part) + rows.first;
    if (kPartners > 1 && !viewer.sees_exact(first)) {
      const Partner partner(1 - rank, ring.filled());
      const auto put = [&](uint32_t row, uint32_t index, uint4 piece) {
        partner.store(rows.piece(row, index), piece);
        store_shared_if(true, rows.piece(row, index), piece);
      };
      records.for_each(records.decode(viewer, first), put);
    } else {
      records.unpack(viewer, first, rows);
      if (records.copy(op, viewer, first, rows)) commit_copies(), await_copies<0>();
      if constexpr (kPartners > 1) rows.send(1 - rank, ring.filled());
    }
    if (step_of(part + kPartners) == step_of(part)) continue;
    kPartners > 1 ? ring.filled().arrive_expecting(sizeof(Buffer<kDim>) / 2 / kWarpgroup)
                  : ring.filled().arrive();
    ring.advance();
  }
}

/// For a compressed cache, a warpgroup fills one side.
template <int kDim, int kPartners>
__device__ void produce_side(const Attention& op, const Tile& tile, Shared<kDim>& shared,
                             Side side) {
  Cursor<kDim> ring{shared, side};
  const bool is_key = side == kKeySide;
#pragma unroll 1
  for (int i = 0; !is_key && i < 2; ++i) fetch_queries(op, tile, i, ring);
  const int bits = is_key ? op.keys.format.bits : op.values.format.bits;
  if (bits == 8) unpack_entries<kDim, kPartners, 8>(op, tile, is_key, ring);
  if (bits == 4) unpack_entries<kDim, kPartners, 4>(op, tile, is_key, ring);
  if (bits == 3) unpack_entries<kDim, kPartners, 3>(op, tile, true, ring);
  if (bits == 2) unpack_entries<kDim, kPartners, 2>(op, tile, false, ring);
#pragma unroll 1
  for (int i = 0; is_key && i < 2; ++i) fetch_gates(op, tile, i, ring);
}

template <int kCount>
__device__ void pin(Sums (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) wgmma::pin(sums[i / 4][i % 4]);
}

/// One warpgroup's queries. A lane holds parts of two: g and g + 8 of its warp's 16.
template <int kDim>
struct Queries {
  using Scores = Sums[kStepKeys / 8];

  Sums out[kDim / 8] = {};
  RunningSoftmax softmax;

  /// The queries stay in shared memory. Holding them in registers is no faster, and ptxas lets the
  /// weights overwrite a wgmma operand that is carried round the loop.
  __device__ static void convert(Buffer<kDim>& given, Buffer<kDim>& kept) {
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      const Fragment square = given.own_square(d);
#pragma unroll
      for (int j = 0; j < 4; ++j) kept.own_pair(j % 2, 2 * d + j / 2) = query_to_f16(square[j]);
    }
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
      replace([](uint32_t pair) { return gate_factors(pair); });
    } else {
      replace([](uint32_t /*pair*/) { return float2{1, 1}; });
    }
    __syncwarp();
    gates.for_own_pieces(op.out.data, entry, [](const uint4* here, uint4* there, bool is_present) {
      if (is_present) *there = *here;
    });
  }
};

/// The lowest `count` of 64 bits.
__device__ uint2 lowest_bits(int count) {
  return {~__funnelshift_lc(0, ~0u, max(count, 0)), ~__funnelshift_lc(0, ~0u, max(count - 32, 0))};
}

template <int kDim, int kPartners>
__device__ void consume(const Attention& op, const Tile& tile, const Masks& masks,
                        Shared<kDim>& shared, int warpgroup) {
  Cursor<kDim> keys{shared, kKeySide}, values{shared, kValueSide};
  Queries<kDim> queries;
  Buffer<kDim>& kept = shared.queries[warpgroup];
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    values.await_filled();
    if (i == warpgroup) queries.convert(values.buffer(), kept);
    values.template release<kPartners>();
  }
  wgmma::publish_shared();
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroup) : "memory");

  const int query = warp_id() * 16 + lane_group();
  const int rows[2] = {tile.row_of(query), tile.row_of(query + 8)};
  const int steps = tile.last_position() / kStepKeys + 1;
  const bool is_masked = op.selection.is_sparse(tile.last_position());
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
    queries.queue_scores((&kept)[values.lap >> 30], keys.buffer(), scores);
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
  for (int step = 1; step < steps; ++step) take_step.template operator()<true>(step);
  values.await_filled();
  wgmma::publish_shared();
  queries.queue_values(weights, values.buffer());
  finish_values();

  if (warpgroup == 1) keys.advance();
  keys.await_filled();
  queries.store(op, keys.buffer(), tile.own_entry(op, warpgroup));
}

/// For a block per tile (x) and cache head (y), in clusters of kPartners. That is a constant
/// because a kernel without clusters must not hold a copy between blocks, even one that it skips.
template <int kDim, bool kCompressed, int kPartners>
__global__ void __launch_bounds__((kCompressed ? 4 : 3) * kWarpgroup, 1)
    attend_tile(Attention op, int group, int end_position, Masks masks) {
  extern __shared__ __align__(1024) unsigned char aligned_bytes[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(aligned_bytes);
  if (threadIdx.x < kBuffers) {
    shared.filled[threadIdx.x].reset(kWarpgroup);
    shared.drained[threadIdx.x].reset(kPartners * 2 * kWarpgroup / kWarp);
  }
  const int index = gridDim.x - 1 - blockIdx.x;  // a run's longest tiles go first
  const Window window = op.exact.window;
  const Tile tile(op.table, kCompressed ? &window : nullptr, group, blockIdx.y, index, kPartners,
                  end_position);
  await_inputs();
  if (tile.shared_end == 0) return;
  kPartners > 1 ? cluster_sync() : __syncthreads();

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup >= 2) {
    wgmma::shed_registers<kCompressed ? 48 : 40>();
    if constexpr (kCompressed) {
      produce_side<kDim, kPartners>(op, tile, shared, Side(warpgroup - 2));
    } else {
      produce(op, tile, shared);
    }
    commit_copies();
    await_copies<0>();
  } else {
    wgmma::claim_registers<kCompressed ? 208 : 232>();
    consume<kDim, kPartners>(op, tile, masks, shared, warpgroup);
  }
  if (kPartners > 1) {  // neither block may end while the other can still reach it
    cluster_arrive_relaxed();
    cluster_wait();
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
  const int tiles = Tile::count(op.keys.format ? &op.exact.window : nullptr, table.row_count,
                                table.run_count, op.group());
  with_cache(op, [&]<int kDim, bool kCompressed> {
    const auto launch = [&]<int kPartners> {
      launcher.launch(attend_tile<kDim, kCompressed, kPartners>,
                      {blocks(tiles, op.keys.heads), (kCompressed ? 4 : 3) * kWarpgroup,
                       sizeof(Shared<kDim>), kPartners},
                      op, op.group(), end_position, masks);
    };
    if constexpr (kCompressed && parts_of(kDim) == 2) {
      // Two tiles can share their keys if the exact window has the same edge in both.
      if (WindowTiles<kTileQueries>(op.exact.window, op.group()).per_stretch % 2 == 0) {
        return launch.template operator()<2>();
      }
    }
    launch.template operator()<1>();
  });
}

}  // namespace godwit::cuda
