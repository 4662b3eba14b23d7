// Chooses attention's kernel, tiles and splits, by the op's shapes and its phase alone.
#include "backends/vulkan/shaders/args/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "backends/vulkan/kernels/records.h"
#include "backends/vulkan/launcher.h"

namespace godwit::vulkan {
namespace {

constexpr int kThreads = 128;
/// How many features of its queries a workgroup has room for, in float32.
constexpr int kTileFeatures = 4096;
/// Narrower heads share the pipeline of this width.
constexpr int kFeatureUnit = 256;
/// A long row is spread over about this many workgroups, which fills the largest GPUs.
constexpr int kGroupsPerRow = 512;

constexpr int kMatrixDim = 256;
/// What the larger tiles on matrices need.
constexpr size_t kRoomySharedBytes = size_t{48} << 10;

/// Only dense prefill rows are sure to share their keys. A tile that spans a move of the exact
/// window's edge walks them twice, which a power of two rows avoids.
int rows_together(const Attention& op, int most) {
  if (op.table.phase == Phase::kDecode || op.selection.blocks) return 1;
  return op.exact.window.span > 0 ? static_cast<int>(std::bit_floor<unsigned>(most)) : most;
}

/// The queries that a workgroup takes.
struct Tiling {
  Tiling(const Attention& op, int most_queries)
      : heads(ceil_div(op.group(), ceil_div(op.group(), most_queries))),
        rows(rows_together(op, most_queries / heads)),
        per_row(op.keys.heads * ceil_div(op.group(), heads)) {}

  int queries(int multiple) const { return round_up(rows * heads, multiple); }

  int heads, rows;
  int per_row;  ///< how many tiles a row's heads fall in
};

int format_constant(RecordFormat format) {
  return 16 * static_cast<int>(format.coding) + format.bits;
}

/// Both shaders start with the constants of lib/attention_tile.glsl.
template <class... Own>
Kernel kernel_for(const Attention& op, std::string_view shader, int threads, Own... own) {
  return {shader,
          threads,
          {op.keys.format ? 0 : static_cast<int>(op.keys.type), op.keys.dim % 8 == 0,
           format_constant(op.keys.format), format_constant(op.values.format), own...}};
}

AttentionArgs attend(const Attention& op, const Kernel& kernel, const Tiling& tiling,
                     const Partials& partials, Launcher& launcher) {
  const AttentionArgs args{
      .table = mirror(op.table),
      .q = mirror(op.q),
      .result = {mirror(op.out), mirror(op.gate)},
      .keys = mirror(op.keys, op.exact.keys),
      .values = mirror(op.values, op.exact.values),
      .blocks = {op.selection.blocks.data, op.selection.blocks.cols, op.selection.block_tokens},
      .partials = partials,
      .window = mirror(op.exact.window),
      .features = op.keys.features(),
      .group = op.group(),
      .tile_rows = tiling.rows,
      .tile_heads = tiling.heads,
      .score_scale = static_cast<float>(std::numbers::log2e / std::sqrt(op.keys.dim))};
  const int64_t tiles = int64_t{ceil_div(op.q.rows, tiling.rows)} * tiling.per_row;
  launcher.dispatch(kernel, tiles * partials.splits, launcher.stash(args));
  return args;
}

bool suits_matrices(const Attention& op, const Traits& traits) {
  const int dim = op.keys.dim;
  const DType exact = op.keys.format ? op.exact.keys.fresh.type : op.keys.type;
  return traits.cooperative_matrices && op.table.phase == Phase::kPrefill && exact == DType::kF16 &&
         op.keys.features() == dim && dim % kSlab == 0 && dim <= kMatrixDim &&
         traits.threads_across(kSlab) <= kMaxThreads;
}

/// Each key is gathered and decoded once for this many queries, which shared memory must hold.
int most_queries_on_matrices(int dim, const Traits& traits) {
  if (traits.shared_bytes < kRoomySharedBytes) return 32;
  return std::min(dim <= 128 ? 64 : 48, traits.threads_across(kSlab));
}

void attend_on_matrices(const Attention& op, Launcher& launcher) {
  const Traits& traits = launcher.traits();
  const Tiling tiling(op, most_queries_on_matrices(op.keys.dim, traits));
  attend(op,
         kernel_for(op, "attention_matrices", traits.threads_across(kSlab), tiling.queries(16),
                    op.keys.dim / kSlab, traits.matrix_side),
         tiling, {.splits = 1, .step_keys = kSlab}, launcher);
}

/// No row sees more keys than this.
int most_keys(const Attention& op) {
  const Selection& selection = op.selection;
  if (!selection.blocks) return op.table.max_context;
  return std::min(op.table.max_context, (selection.blocks.cols + 1) * selection.block_tokens - 1);
}

/// Shorter steps, with more lanes to a set of four keys, give a short row more workgroups.
Partials split_keys(const Attention& op, const Tiling& tiling, Launcher& launcher) {
  const int lanes = std::min(launcher.traits().subgroup_size, op.selection.blocks ? 16 : 8);
  const int step_keys = 4 * kThreads / lanes;
  const int splits = std::min(std::clamp(kGroupsPerRow / tiling.per_row, 1, kMaxThreads),
                              ceil_div(most_keys(op), step_keys));
  const size_t count = size_t{1} * op.q.rows * op.heads() * splits;
  return {launcher.workspace().take<float>(count * round_up(op.keys.dim, 4)),
          launcher.workspace().take<float>(count * 2), splits, step_keys};
}

void attend_in_f32(const Attention& op, Launcher& launcher) {
  const int room = round_up(op.keys.features(), kFeatureUnit);
  // A sparse row is bound by latency, which falls with the work of each thread.
  const bool is_short = op.table.phase == Phase::kDecode && op.selection.blocks;
  const Tiling tiling(op, is_short ? 4 : kTileFeatures / room / 4 * 4);
  const auto kernel_knowing = [&](auto... shape) {
    return kernel_for(op, "attention", kThreads, tiling.queries(4), room / 4, 0, shape...);
  };
  if (op.table.phase == Phase::kPrefill) {
    attend(op, kernel_knowing(), tiling, {.splits = 1, .step_keys = kThreads}, launcher);
    return;
  }

  const Partials partials = split_keys(op, tiling, launcher);
  const Kernel kernel =
      is_short ? kernel_knowing(op.keys.dim, op.keys.features(), op.keys.heads, op.group(),
                                tiling.heads, partials.step_keys, op.selection.block_tokens)
               : kernel_knowing();
  const AttentionArgs args = attend(op, kernel, tiling, partials, launcher);
  launcher.dispatch({"attention_merge", kMaxThreads},
                    int64_t{op.q.rows} * op.heads() * ceil_div(op.keys.dim, kMergedColumns),
                    MergeArgs{args.table, args.result, args.blocks, args.partials, op.keys.dim,
                              args.score_scale});
}

}  // namespace

template <>
void queue_op(const Attention& op, Launcher& launcher) {
  need_head_size(op.keys);
  need(op.q.type == DType::kF32, "f32 queries");
  if (suits_matrices(op, launcher.traits())) {
    attend_on_matrices(op, launcher);
  } else {
    attend_in_f32(op, launcher);
  }
}

}  // namespace godwit::vulkan
