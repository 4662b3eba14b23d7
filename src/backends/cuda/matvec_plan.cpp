#include "backends/cuda/matvec_plan.h"

#include <bit>

namespace godwit::cuda {
namespace {

/// Five tiles of Q8_0 or ten of Q4_0. Smaller chunks cost more instructions than they save time.
constexpr int kChunkBytes = 5760;
/// What a warp leaves in its buffer, which is more than a tile of the smallest formats.
constexpr int kSumsBytes = kMatvecTokens * 16 * sizeof(float);
/// What the GPU sets aside for each block.
constexpr int kReservedBytes = 1024;
/// A launch asks for all its weights before the wait if they are this few: memory has that long.
constexpr int kMaxEarlyBytes = 20'000'000;

/// What memory delivers in one cycle of a multiprocessor. It only sets a pace, so the first GPU's
/// figure serves for all.
double bytes_per_cycle() {
  static const double rate = [] {
    constexpr double kAttainable = 0.86;
    const auto attribute = [](cudaDeviceAttr which) {
      int ordinal = 0;
      int value = 0;
      check(cudaGetDevice(&ordinal), "finding the GPU");
      check(cudaDeviceGetAttribute(&value, which, ordinal), "reading the GPU's properties");
      return static_cast<double>(std::max(value, 1));
    };
    const double transfers = 2 * attribute(cudaDevAttrMemoryClockRate);
    return kAttainable * transfers * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 /
           attribute(cudaDevAttrClockRate);
  }();
  return rate;
}

/// Two chunks, or less where that lets a second block in.
int buffer_bytes(const BlockPlan& blocks, const Queue& queue) {
  const int most = max_warp_stride(queue) - Fetching::kBarrierBytes;
  const int half = static_cast<int>(queue.shared_bytes - kReservedBytes) / 2;
  const int room = (half - blocks.other_shared_bytes) / blocks.warps - Fetching::kBarrierBytes;
  return room < kChunkBytes ? most : std::min(most, room / 128 * 128);
}

/// Grows a slicing's chunks from one span to what suits the buffer.
void fit_ring(Slicing& slicing, int buffer) {
  const bool fits = slicing.part_bytes <= buffer;
  const int wanted = std::min(kChunkBytes, fits ? buffer : buffer / 2);
  const int spans = std::max(1, wanted / slicing.chunk_bytes);
  slicing.chunk_tiles *= spans;
  slicing.chunk_bytes *= spans;
  const int chunks =
      fits ? ceil_div(slicing.part_bytes, slicing.chunk_bytes) : buffer / slicing.chunk_bytes;
  slicing.ring_bytes = chunks * slicing.chunk_bytes;
}

}  // namespace

TokenGroups::TokenGroups(int step_rows, int cols, int room)
    : rows(step_rows),
      size(std::clamp(room / token_bytes(cols), 1, std::min(rows, kMatvecTokens))),
      count(ceil_div(rows, size)),
      shared_bytes(size * token_bytes(cols)) {}

TokenGroups::TokenGroups(int step_rows, int cols, const Queue& queue)
    : TokenGroups(step_rows, cols, static_cast<int>(queue.shared_bytes * 4 / 9)) {}

Slicing::Slicing(int span_tiles, int span_bytes, int spans, WeightType weight_type, int parts)
    : type(weight_type),
      tiles(spans * span_tiles),
      bytes(spans * span_bytes),
      part_tiles(ceil_div(spans, parts) * span_tiles),
      part_bytes(ceil_div(spans, parts) * span_bytes),
      chunk_tiles(span_tiles),
      chunk_bytes(span_bytes) {}

int strip_parts_shift(int strip_bytes, double launch_bytes, int most, const Queue& queue) {
  const double fair_bytes = launch_bytes / (queue.multiprocessors * kMatvecWarps);
  constexpr int kMostPercent = 130;
  const double parts = std::clamp<double>(kMostPercent * strip_bytes / (100 * fair_bytes), 1, most);
  return std::bit_width(static_cast<unsigned>(parts)) - 1;
}

int max_warp_stride(const Queue& queue) {
  return Fetching::kBarrierBytes + (queue.clusters ? 2 : 1) * kChunkBytes;
}

int turn_cycles(int64_t blocks, int chunk_bytes, const Queue& queue) {
  if (!queue.clusters || blocks > 2 * queue.multiprocessors) return 0;
  return static_cast<int>(static_cast<double>(blocks * chunk_bytes) / bytes_per_cycle());
}

Fetching plan_fetching(const BlockPlan& blocks, std::span<Slicing* const> slicings,
                       const Queue& queue) {
  int longest = kSumsBytes;
  for (const Slicing* slicing : slicings) longest = std::max(longest, slicing->part_bytes);
  const int buffer = std::min(buffer_bytes(blocks, queue), longest);
  int chunk = 0;
  for (Slicing* slicing : slicings) {
    if (slicing->bytes == 0) continue;
    fit_ring(*slicing, buffer);
    chunk = std::max(chunk, std::min(slicing->chunk_bytes, slicing->part_bytes));
  }
  const int stride = Fetching::kBarrierBytes + buffer;
  const int turn = turn_cycles(blocks.early_blocks, chunk, queue);
  return {.warps = blocks.warps,
          .warp_stride = stride,
          .shared_bytes = blocks.warps * stride,
          .turn_cycles = turn,
          .bulk = queue.clusters,
          .all_early = turn > 0 && blocks.early_blocks * blocks.warps * longest < kMaxEarlyBytes,
          .read_once = blocks.rows <= kMatvecTokens};
}

}  // namespace godwit::cuda
