// Attention over a compressed cache, for decode rows and for prefill rows that gather their keys.
//
// Mapping:  the keys that a row sees are cut into tiles of 16: first all their records, and then
//           those that may be exact, each kind hiding the other. Tiles are dealt to the four warps
//           of up to 132 splits, by their number alone; a prefill row is one split. A block works
//           through splits for up to 16 heads that share a cache head. Codes go from memory to
//           registers to the tensor cores, and their scales go into the scores and the weights.
// Sync:     a warp keeps its own softmax and output, and meets the others only at a split's end. It
//           loads its next keys while it uses its values, and its next values while it uses its
//           keys.
// Roofline: 131,072 tokens of 2 heads of 256 in k4v4 are 69 MB, or 23 us. They also take 4.8
//           instructions for an element, or 21 us if every cycle issued one. Most use half-rate
//           units, and registers allow two warps to a scheduler, so about three cycles in five do.
#include "backends/cuda/basis.cuh"
#include "backends/cuda/record_tiles.cuh"
#include "backends/cuda/records.cuh"

namespace godwit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMergeWarps = 12, kMergedAtOnce = 11;
/// Two cache heads then fill an H100, which holds two blocks on each multiprocessor.
constexpr int kMaxSplits = kMergeWarps * kMergedAtOnce;

/// How a row's keys are cut up.
struct Tiles {
  int candidates;  ///< keys that may be exact. They ascend, so those are the first and the last.
  int of_records, count, splits;

  __host__ __device__ Tiles(const Window& window, int keys, int most_splits)
      : candidates(std::min(keys, window.first + window.span)),
        of_records(ceil_div(keys, kTileKeys)),
        count(of_records + ceil_div(candidates, kTileKeys)),
        splits(std::min(ceil_div(count, kWarps), most_splits)) {}
};

/// What turns a key's dot product into a score, and that into a weight.
struct alignas(16) Scalars {
  float key_scale, key_offset;  ///< for scores in base 2
  float log_value_scale;        ///< minus infinity if the key is hidden
  float inverse_value_scale;
};

template <int kDim>
struct Staged {
  SharedQueries<kDim> queries;
  Scalars scalars[kWarps][kTileKeys];
  SharedTile<Half, 16, kDim> outputs[kWarps];
  Quad log_totals[16];  ///< each head's, in each warp
};

/// One warp's attention. A lane holds parts of heads g and g + 8.
///
/// A weight includes its value's scale, and the softmax's reference follows those products, so that
/// f16 holds them however small the values are.
template <int kDim>
struct WarpAttention {
  Sums out[kDim / 8] = {};
  RunningSoftmax softmax;

  __device__ Fragment weigh(Square dots, const Scalars (&scalars)[kTileKeys], float2 query_sums) {
    Scalars own[4];
    float top[2] = {kNoScore, kNoScore};
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      own[key] = scalars[key / 2 * 8 + sum_col(key)];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& score = dots.half[key / 2][2 * half + key % 2];
        const float sum = half == 0 ? query_sums.x : query_sums.y;
        score = fmaf(score, own[key].key_scale,
                     fmaf(sum, own[key].key_offset, own[key].log_value_scale));
        top[half] = fmaxf(top[half], score);
      }
    }
    softmax.follow<kDim>(top, [&](int i) -> Sums& { return out[i]; });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 2 % 2;
      float& weight = dots.half[i / 4][i % 4];
      weight = power_of_two(weight - softmax.reference[half]);
      softmax.total[half] =
          fmaf(weight, own[i / 4 * 2 + i % 2].inverse_value_scale, softmax.total[half]);
    }
    return dots.as_a<pack_f16>();
  }

  __device__ void store(Staged<kDim>& staged) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = sum_row(2 * half);
      const float total = row_reduce(softmax.total[half], Plus{});
      const float scale = total == 0 ? 0 : __fdividef(1, total);
      staged.log_totals[head][warp_id()] =
          total == 0 ? kNoScore : softmax.reference[half] + __log2f(total);
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) {
        const int j = 2 * half + i % 2, first = i / 2 * 8;
        const auto pair = [&](int k) {
          return pack_f16(out[first + k][j] * scale, out[first + k + 1][j] * scale);
        };
        Half* to =
            &staged.outputs[warp_id()].at[head][ValueShare<kDim>::element(sum_col(j), first)];
        *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }
};

/// Finds the keys of one row and cache head. Lane i follows key i of each tile, modulo 16.
class KeyFinder {
 public:
  /// Where a record lies. Nothing waits for the page until it is used.
  struct Record {
    uint32_t page;
    int token;  ///< complemented if the key is hidden

    __device__ uint32_t within() const {
      return (token < 0 ? ~token : token) % (1u << kRecordPageShift);
    }
  };

  __device__ KeyFinder(const Attention& op, int row, int cache_head, int most_splits)
      : op_(op),
        row_(row),
        viewer_(op.exact.window, op.table.runs[op.table.rows[row].run], op.table.rows[row].position,
                cache_head),
        list_(op.selection, viewer_.position),
        tiles_(op.exact.window, list_.count, most_splits) {}

  __device__ const Tiles& tiles() const { return tiles_; }

  __device__ uint32_t first_block(int tile) const {
    return block(tile < tiles_.of_records ? own_key(tile) : candidate(tile));
  }

  __device__ uint32_t record_block(int tile) const { return block(own_key(tile)); }
  __device__ Record record(int tile, uint32_t block) const {
    const uint32_t token = list_.token(own_key(tile), block);
    const bool is_shown = own_key(tile) < list_.count & !viewer_.is_exact(token);
    return {viewer_.page(op_.table, token), int(is_shown ? token : ~token)};
  }

  /// The record's codes, and its tag.
  template <int kDim, int kBits, bool kIsKey>
  __device__ auto place(const Record& record) const {
    constexpr uint32_t kEntries = 1 << kRecordPageShift;
    constexpr uint32_t kCodeBytes = kDim * kBits / 8, kTagBytes = kIsKey ? 4 : 2;
    using Tag = std::conditional_t<kIsKey, uint32_t, uint16_t>;
    struct Place {
      Places codes;
      const Tag* tag;
    };
    const void* data = kIsKey ? op_.keys.data : op_.values.data;
    const uint32_t within = record.within();
    const uint32_t first = (record.page * op_.keys.heads + viewer_.cache_head) *
                           (kEntries * (kCodeBytes + kTagBytes) / 8);
    const std::byte* tags = Places{data, first + kEntries * kCodeBytes / 8}.own();
    return Place{{data, first + within * (kCodeBytes / 8)},
                 reinterpret_cast<const Tag*>(tags) + within};
  }

  __device__ uint32_t exact_block(int tile) const { return block(candidate(tile)); }
  /// Negative if the candidate is not exact.
  __device__ int exact_token(int tile, uint32_t block) const {
    const int key = candidate(tile), token = list_.token(key, block);
    return key < list_.count && viewer_.is_exact(token) ? token : -1;
  }

  template <int kDim>
  __device__ Addresses exact_entry(bool is_key, int token) const {
    if (token < 0) token = viewer_.position;  // any entry that is finite
    return {reinterpret_cast<const std::byte*>(viewer_.exact_entry<kDim>(op_, is_key, token))};
  }

 private:
  __device__ static int own_key(int tile) { return tile * kTileKeys + threadIdx.x % kTileKeys; }
  __device__ int candidate(int tile) const {
    const int i = own_key(tile - tiles_.of_records);
    return i < op_.exact.window.first ? i : i + list_.count - tiles_.candidates;
  }
  __device__ uint32_t block(int key) const { return list_.block(op_.selection, row_, key); }

  const Attention& op_;
  int row_;
  Viewer viewer_;
  KeyList list_;
  Tiles tiles_;
};

/// A tile of records on its way through a warp's registers.
template <int kDim, int kKeyBits, int kValueBits>
struct RecordTile {
  KeyTile<kKeyBits, kDim> keys;
  ValueTile<kValueBits, kDim> values;
  uint32_t key_tag, value_tag;

  __device__ static void prefetch(const KeyFinder& finder, const KeyFinder::Record& record) {
    const auto keys = key(finder, record);
    const auto values = value(finder, record);
    const bool takes_key = lane_id() < kTileKeys;
    prefetch_line(takes_key ? keys.codes.own() : values.codes.own());
    prefetch_line(takes_key ? static_cast<const void*>(keys.tag) : values.tag);
  }

  __device__ void load_keys(const KeyFinder& finder, const KeyFinder::Record& record) {
    keys.load(key(finder, record).codes);
    key_tag = *key(finder, record).tag;
    value_tag = *value(finder, record).tag;
  }
  __device__ void load_values(const KeyFinder& finder, const KeyFinder::Record& record) {
    values.load(value(finder, record).codes);
  }

  __device__ Scalars scalars(bool is_shown) const {
    constexpr float kLeast = 0x1p-60f;  // stands in for zero, and vanishes from an f16 output
    const float2 tag = unpack_f16(key_tag);
    const float stored = kv::scalar_of(value_tag, 0) * values.kUnit;
    const float scale = stored == 0 ? kLeast : stored;
    return {tag.x * (keys.kUnit * score_scale(kDim)), tag.y * score_scale(kDim),
            is_shown ? log_base_two(scale) : -INFINITY, __fdividef(1, scale)};
  }

 private:
  __device__ static auto key(const KeyFinder& finder, const KeyFinder::Record& record) {
    return finder.place<kDim, kKeyBits, true>(record);
  }
  __device__ static auto value(const KeyFinder& finder, const KeyFinder::Record& record) {
    return finder.place<kDim, kValueBits, false>(record);
  }
};

/// Eight columns of attention over some of a query's keys.
struct Octet {
  float cols[8] = {};

  __device__ void add(float weight, const Fragment& halves) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_f16(halves[i]);
      cols[2 * i] = fmaf(weight, pair.x, cols[2 * i]);
      cols[2 * i + 1] = fmaf(weight, pair.y, cols[2 * i + 1]);
    }
  }

  template <uint32_t (*kPack)(float, float)>
  __device__ Fragment packed() const {
    return {kPack(cols[0], cols[1]), kPack(cols[2], cols[3]), kPack(cols[4], cols[5]),
            kPack(cols[6], cols[7])};
  }
};

/// Merges the warps' outputs into a split, or without `splits` into the op's output.
template <int kDim>
__device__ void merge_warps(const Attention& op, const Staged<kDim>& staged, const Splits& splits,
                            int64_t first_query, int heads, int split) {
  constexpr int kOctets = kDim / 8;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < heads * kOctets; i += kThreads) {
    const int head = i / kOctets, col = i % kOctets * 8;
    Quad weights = staged.log_totals[head];
    const float largest = fmaxf(fmaxf(weights[0], weights[1]), fmaxf(weights[2], weights[3]));
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      total += weights[warp] = power_of_two(weights[warp] - largest);
    }
    Octet sum;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      sum.add(__fdividef(weights[warp], total),
              *reinterpret_cast<const Fragment*>(&staged.outputs[warp].at[head][col]));
    }
    const int64_t query = first_query + head;
    if (splits.outputs) {
      const int64_t at = query * splits.capacity + split;
      reinterpret_cast<Fragment*>(splits.outputs)[at * kOctets + col / 8] = sum.packed<pack_f16>();
      if (col == 0) splits.log_totals[at] = largest + log_base_two(total);
      continue;
    }
    if (op.gate) {
      const BFloat16* gates = op.gate.row<BFloat16>(0) + (2 * query + 1) * kDim + col;
#pragma unroll
      for (int j = 0; j < 8; ++j) sum.cols[j] *= sigmoid(float(gates[j]));
    }
    op.out.row<Fragment>(0)[query * kOctets + col / 8] = sum.packed<pack_bf16>();
  }
}

/// For a block per row (x) and per 16 heads (y), which takes the splits z, z + gridDim.z and so on.
template <int kDim, int kKeyBits, int kValueBits>
__global__ void __launch_bounds__(kThreads, 2)
    attend_records(const __grid_constant__ Attention op, Splits splits, int group,
                   int first_position) {
  auto& staged = *dynamic_shared<Staged<kDim>>();
  const int warp = uniform_warp();
  Scalars(&scalars)[kTileKeys] = staged.scalars[warp];
  const int row = blockIdx.x;
  const int cache_head = blockIdx.y % op.keys.heads, skipped = blockIdx.y / op.keys.heads * 16;
  const int heads = min(16, group - skipped);
  const int64_t first_query = int64_t{row} * (op.q.cols / kDim) + cache_head * group + skipped;
  const KeyFinder finder(op, row, cache_head, splits.outputs ? kMaxSplits : 1);
  const Tiles& tiles = finder.tiles();
  const int stride = tiles.splits * kWarps;
  const bool is_wanted = op.table.rows[row].position >= first_position;
  if (splits.outputs && blockIdx.z == 0) prefetch_tables(op, row);
  await_earlier_kernels();
  let_next_kernel_start();  // only now, because the merge reads its gates before it waits
  if (!is_wanted) return;

#pragma unroll 1
  for (int split = blockIdx.z; split < tiles.splits; split += gridDim.z) {
    // The queries and the first block ids share one trip to memory.
    int tile = split * kWarps + warp;
    const typename SharedQueries<kDim>::Part part(op.q.row<BFloat16>(0) + first_query * kDim,
                                                  heads);
    uint32_t block = finder.first_block(tile);
    const uint32_t second_block = finder.record_block(tile + stride);
    const uint32_t third_block = finder.record_block(tile + 2 * stride);
    KeyFinder::Record record = finder.record(tile, block);
    KeyFinder::Record next = finder.record(tile + stride, second_block);
    part.store(staged.queries);
    __syncthreads();

    WarpAttention<kDim> attention;
    if (tile < tiles.of_records) {
      RecordTile<kDim, kKeyBits, kValueBits> records;
      records.load_keys(finder, record);
      records.prefetch(finder, record);
      block = third_block;
      const float2 query_sums = staged.queries.sums();
#pragma unroll 1
      do {
        // Past the end, every key is the row's own.
        tile += stride;
        records.load_values(finder, record);
        records.prefetch(finder, next);
        const KeyFinder::Record later = finder.record(tile + stride, block);
        block = finder.record_block(tile + 2 * stride);
        const Square dots = records.keys.dots(staged.queries);
        __syncwarp();
        scalars[lane_id() % kTileKeys] = records.scalars(record.token >= 0);
        __syncwarp();
        const Fragment weights = attention.weigh(dots, scalars, query_sums);
        // Loads share a scoreboard, so waiting for the values would also wait for these.
        records.load_keys(finder, next);
        records.values.add(weights, attention.out);
        record = next, next = later;
      } while (tile < tiles.of_records);
      block = finder.exact_block(tile);
    }

    // These come last because their weights are larger, and a reference never falls.
#pragma unroll 1
    for (; tile < tiles.count; tile += stride, block = finder.exact_block(tile)) {
      const int token = finder.exact_token(tile, block);
      if (!__any_sync(kAllLanes, token >= 0)) continue;
      KeyTile<16, kDim> keys;
      ValueTile<16, kDim> values;
      const Addresses value = finder.exact_entry<kDim>(false, token);
      keys.load(finder.exact_entry<kDim>(true, token));
      prefetch(value.own, kDim * sizeof(Half), lane_id() / kTileKeys, kWarp / kTileKeys);
      __syncwarp();
      scalars[lane_id() % kTileKeys] = {score_scale(kDim), 0, token < 0 ? -INFINITY : 0, 1};
      __syncwarp();
      const Square dots = keys.dots(staged.queries);
      values.load(value);
      values.add(attention.weigh(dots, scalars, {}), attention.out);
    }

    attention.store(staged);
    __syncthreads();
    merge_warps(op, staged, splits, first_query, heads, split);
  }
}

/// For a block per row (x) and head (y). Warps take turns at the splits, and the first ends the
/// work. With `leave`, it does that op too, and one more block for each row keeps its exact
/// entries.
template <int kDim>
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_splits(const __grid_constant__ Attention op, Splits splits,
                 const __grid_constant__ LeaveCodec leave, int heads, int group) {
  __shared__ __align__(16) float sums[kMergeWarps][kDim];
  __shared__ float2 shares[kMergeWarps];  // a reference, and the total at that reference
  const int row = blockIdx.x, head = blockIdx.y, warp = warp_id();
  if (head == heads) {
    const EntryKeeper keeper(leave, row);
    await_inputs();
    return keeper.keep(threadIdx.x, blockDim.x);
  }
  const int64_t query = int64_t{row} * heads + head;
  const int visible = op.selection.visible_count(op.table.rows[row].position);
  const int count = Tiles(op.exact.window, visible, kMaxSplits).splits;
  const Tensor& gate = leave.out ? leave.gate : op.gate;
  Head<kDim> factors(1);
  if (warp == 0 && leave.out) factors = restoring_factors<kDim>(leave.codec, head / group);
  if (warp == 0 && gate) factors = gated(factors, gate, query);
  await_inputs();

  float log_totals[kMergedAtOnce], largest = kNoScore, total = 0;
  Fragment outputs[kMergedAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kMergedAtOnce; ++i) {
    const int split = i * kMergeWarps + warp;
    const int64_t at = query * splits.capacity + split;
    log_totals[i] = -INFINITY;
    if (split >= count) continue;
    log_totals[i] = splits.log_totals[at];
    outputs[i] =
        reinterpret_cast<const Fragment*>(splits.outputs)[at * (kDim / 8) + lane_id() % (kDim / 8)];
  }
#pragma unroll
  for (const float each : log_totals) largest = fmaxf(largest, each);
  Octet sum;
#pragma unroll
  for (int i = 0; i < kMergedAtOnce; ++i) {
    if (i * kMergeWarps >= count) break;
    const float weight = power_of_two(log_totals[i] - largest);
    total += weight;
    sum.add(weight, outputs[i]);
  }
  if (lane_id() < kDim / 8) {
    Quad* to = reinterpret_cast<Quad*>(sums[warp]) + 2 * lane_id();
    to[0] = {sum.cols[0], sum.cols[1], sum.cols[2], sum.cols[3]};
    to[1] = {sum.cols[4], sum.cols[5], sum.cols[6], sum.cols[7]};
  }
  if (lane_id() == 0) shares[warp] = {largest, total};
  __syncthreads();
  if (warp > 0) return;

  Head<kDim> out(0);
  total = 0;
#pragma unroll
  for (const float2& share : shares) largest = fmaxf(largest, share.x);
#pragma unroll
  for (int i = 0; i < kMergeWarps; ++i) {
    const float weight = power_of_two(shares[i].x - largest);
    total = fmaf(weight, shares[i].y, total);
    out.for_each([&](float& x, int col) { x = fmaf(weight, sums[i][col], x); });
  }
  out.for_each([&](float& x, int) { x = __fdividef(x, total); });
  if (leave.out) {
    out.for_each([](float& x, int) { x = float(BFloat16(x)); });  // as between two ops
    out.hadamard();
  }
  out.times(factors).store(op.out.row<BFloat16>(0) + query * kDim);
}

template <int kDim>
void attend(const Attention& op, const Splits& splits, int spread, int first_position,
            Launcher& launcher) {
  const int head_tiles = op.keys.heads * ceil_div(op.group(), 16);
  const int bits = op.keys.format.bits;
  const auto kernel = bits == 8   ? attend_records<kDim, 8, 8>
                      : bits == 4 ? attend_records<kDim, 4, 4>
                                  : attend_records<kDim, 3, 2>;
  launcher.launch(kernel,
                  {blocks(op.table.row_count, head_tiles, spread), kThreads, sizeof(Staged<kDim>)},
                  op, splits, op.group(), first_position);
}

}  // namespace

void attention_decode_records(const Attention& op, const LeaveCodec& leave, Launcher& launcher) {
  const int rows = op.table.row_count;
  const int capacity = Tiles(op.exact.window, dense_positions(op), kMaxSplits).splits;
  const Splits splits(op, capacity, launcher);
  with_head_size(op.keys.dim, [&]<int kDim> {
    attend<kDim>(op, splits, splits.spread(op, launcher.queue()), 0, launcher);
    launcher.launch(merge_splits<kDim>,
                    {blocks(rows, op.heads() + (leave.out ? 1 : 0)), kMergeWarps * kWarp}, op,
                    splits, leave, op.heads(), op.group());
  });
}

void attention_prefill_records(const Attention& op, int first_position, Launcher& launcher) {
  with_head_size(op.keys.dim, [&]<int kDim> { attend<kDim>(op, {}, 1, first_position, launcher); });
}

}  // namespace godwit::cuda
