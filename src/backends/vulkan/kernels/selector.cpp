// The sparse-attention selector: blocks are ranked across the whole GPU, and then a workgroup picks
// each row's winners.
#include "backends/vulkan/shaders/args/selector.h"

#include "backends/vulkan/kernels/quads.h"
#include "ops/block_search.h"

namespace godwit::vulkan {
namespace {

constexpr size_t kMostRankBytes = size_t{160} << 20;
constexpr int kMostDecodeRows = 8;  ///< of one sequence, when no phase is given
constexpr int kDecodeThreads = 128;
constexpr int kMatrixGroupRows = 128;
constexpr int kScorersToFillDevice = 2048;
constexpr int kMostPartsOfGroup = 64;

// A thread of a pick vouches for two winners, and owns one word of the items' bits.
static_assert(Selection::kMaxBlocks <= 2 * kMaxThreads && kPickItems == 32 * kMaxThreads);

uint64_t packed(const Scalar& scalar) {
  if (!scalar.is_known()) return reinterpret_cast<uintptr_t>(scalar.address);
  return uint64_t{static_cast<uint32_t>(scalar.value)} << 32 | 1;
}

Sight sight_of(const BlockSearch& search, int first_row) {
  return {.rows = search.is_paged() ? search.table.rows : nullptr,
          .pos_start = packed(search.pos_start),
          .logical_blocks = packed(search.logical_blocks),
          .capacity = search.most_blocks(),
          .ratio = search.ratio,
          .top_k = search.top_k,
          .first_row = first_row};
}

int narrowed(int64_t stride, int extent) {
  if (extent <= 1) return 0;
  need(stride == static_cast<int>(stride), "strides of fewer than 2^31 elements");
  return static_cast<int>(stride);
}

/// Whether vectors of `dim` that start `strides` apart are contiguous, in whole pieces of 16 bytes.
bool is_in_pieces(const StridedVectors& vectors, int dim, std::initializer_list<int64_t> strides) {
  const auto is_whole = [&](int64_t elements) {
    return elements * element_bytes(vectors.type) % kQuadBytes == 0;
  };
  return vectors.step == 1 && is_whole(dim) && std::ranges::all_of(strides, is_whole) &&
         reinterpret_cast<uintptr_t>(vectors.data) % kQuadBytes == 0;
}

/// How many workgroups share each of `down` rows of `parts`. Rows usually see far fewer blocks than
/// they could, so a workgroup for each part would mostly have nothing to do.
int groups_across(int down, int parts) {
  return std::clamp(ceil_div(kScorersToFillDevice, down), ceil_div(parts, kMostPartsOfGroup),
                    parts);
}

/// A scoring kernel, and what one of its workgroups takes at a time.
struct Scorer {
  Kernel kernel;
  int rows, blocks;
  bool reads_halves = false;  ///< those of halve_queries()
};

bool may_be_long(const BlockSearch& search) { return search.most_blocks() > kPickItems; }

/// Twice as many rows share each load of keys, if that leaves enough workgroups.
int rows_of_matrix_group(const BlockSearch& search) {
  const int64_t tiles = ceil_div(search.most_blocks(), kMatrixTileBlocks);
  const bool has_enough = search.rows / (2 * kMatrixGroupRows) * tiles >= kScorersToFillDevice;
  return has_enough ? 2 * kMatrixGroupRows : kMatrixGroupRows;
}

Scorer scorer_for(const BlockSearch& search, const Traits& traits) {
  const int key_type = static_cast<int>(search.keys.type);
  const bool has_key_pieces = is_in_pieces(search.keys, search.dim, {search.block_stride});
  // Products of 16-bit numbers are exact, and a paged search promises no order of rounding.
  const bool may_reorder = has_key_pieces && search.keys.type != DType::kF32 &&
                           (search.is_paged() || search.q.type == search.keys.type);
  const bool has_few_rows =
      search.is_paged() ? search.table.phase == Phase::kDecode : search.rows <= kMostDecodeRows;

  if (traits.cooperative_matrices && may_reorder && search.heads == kMatrixHeads &&
      search.dim == kMatrixDim && traits.threads_across(kMatrixRowBlocks) <= kMaxThreads &&
      is_in_pieces(search.q, search.dim, {search.row_stride, search.head_stride})) {
    if (has_few_rows) {
      return {{"rank_row_matrices",
               traits.threads_across(kMatrixRowBlocks),
               {search.page_shift, key_type, traits.matrix_side, static_cast<int>(search.q.type)}},
              1,
              kMatrixRowBlocks};
    }
    const int threads = std::max(kMatrixTileBlocks, 4 * traits.subgroup_size);
    const int across = kMatrixTileBlocks / (threads / traits.subgroup_size) / traits.matrix_side;
    const int rows = rows_of_matrix_group(search);
    return {{"rank_blocks_matrices",
             threads,
             {search.page_shift, key_type, traits.matrix_side, across, rows}},
            rows,
            kMatrixTileBlocks,
            true};
  }
  const bool truncates =
      search.tf32 && (search.q.type == DType::kF32 || search.keys.type == DType::kF32);
  const int side = has_few_rows ? 1 : 4;
  const int threads = has_few_rows ? kDecodeThreads : kMaxThreads;
  return {{"rank_blocks",
           threads,
           {search.page_shift, has_key_pieces ? key_type : kAnyKeyLayout, side, may_reorder ? 1 : 0,
            truncates ? 1 : 0, may_be_long(search) ? 1 : 0}},
          side * side,
          threads};
}

Strided strided(const StridedVectors& vectors, int dim) {
  return {vectors.data, static_cast<int>(vectors.type), narrowed(vectors.step, dim)};
}

Strided halve_queries(const BlockSearch& search, Launcher& launcher) {
  const Address halves = launcher.workspace().take<uint16_t>(int64_t{search.rows} * kHalvedRowSize);
  launcher.dispatch({"halve_queries", kMatrixHeads * kMatrixDim / 8}, search.rows,
                    HalveQueriesArgs{strided(search.q, search.dim), halves,
                                     narrowed(search.row_stride, search.rows),
                                     narrowed(search.head_stride, search.heads)});
  return {halves, static_cast<int>(DType::kF16), 1};
}

void rank_blocks(const BlockSearch& search, const Scorer& scorer, const Strided& q,
                 const Sight& sight, int rows, Address ranks, Launcher& launcher) {
  const int down = ceil_div(rows, scorer.rows);
  const int across = groups_across(down, ceil_div(sight.capacity, scorer.blocks));
  launcher.dispatch(scorer.kernel, int64_t{down} * across,
                    RankBlocksArgs{.sight = sight,
                                   .q = q,
                                   .keys = strided(search.keys, search.dim),
                                   .pages = search.table.pages,
                                   .ranks = ranks,
                                   .row_stride = narrowed(search.row_stride, search.rows),
                                   .head_stride = narrowed(search.head_stride, search.heads),
                                   .block_stride = narrowed(search.block_stride, search.capacity),
                                   .heads = search.heads,
                                   .dim = search.dim,
                                   .rows = rows,
                                   .pages_per_slot = search.table.pages_per_slot,
                                   .across = across});
}

size_t words_per_row(int blocks) {
  const size_t stride = round_up<size_t>(std::max(blocks, 1), kRankUnit);
  return stride + stride / 8;
}

void pick_blocks(const BlockSearch& search, const Sight& sight, int rows, Address ranks,
                 Launcher& launcher) {
  const SearchOutputs& out = search.out;
  const int quads = sight.capacity <= 4 * kMaxThreads ? 1 : kPickItems / (4 * kMaxThreads);
  const int mode = out.token_ids ? kListTokens : out.mask ? kMarkTokens : kListBlocks;
  launcher.dispatch({"pick_blocks", kMaxThreads, {quads, mode, may_be_long(search) ? 1 : 0}}, rows,
                    PickBlocksArgs{.sight = sight,
                                   .total_tokens = packed(search.total_tokens),
                                   .ranks = ranks,
                                   .ids = out.token_ids ? out.token_ids : out.block_ids,
                                   .flags = out.token_ids ? out.token_valid
                                            : out.mask    ? out.mask
                                                          : out.block_valid,
                                   .scores = out.adjusted_scores,
                                   .mask_width = out.mask_width});
}

}  // namespace

template <>
void queue_op(const BlockSearch& search, Launcher& launcher) {
  // The workspace follows from the capacity alone. Fewer blocks let more rows share it.
  const size_t longest = words_per_row(search.capacity);
  const size_t words =
      longest * std::clamp<size_t>(kMostRankBytes / sizeof(uint32_t) / longest, 1, search.rows);
  const auto* ranks = launcher.workspace().take<uint32_t>(words);
  auto at_once =
      static_cast<int>(std::min<size_t>(words / words_per_row(search.most_blocks()), search.rows));
  const Scorer scorer = scorer_for(search, launcher.traits());
  if (at_once < search.rows && at_once > scorer.rows) at_once -= at_once % scorer.rows;
  const Strided q =
      scorer.reads_halves ? halve_queries(search, launcher) : strided(search.q, search.dim);

  for (int first = 0, rows = 0; first < search.rows; first += rows) {
    rows = std::min(at_once, search.rows - first);
    const Sight sight = sight_of(search, first);
    rank_blocks(search, scorer, q, sight, rows, ranks, launcher);
    pick_blocks(search, sight, rows, ranks, launcher);
  }
}

template <>
void queue_op(const SelectBlocks& op, Launcher& launcher) {
  const BlockSearch search = as_search(op);
  if (search.capacity > search.top_k) queue_op(search, launcher);
}

}  // namespace godwit::vulkan
