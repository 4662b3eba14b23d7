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
/// Beside several rows' tokens or a routing, two blocks with larger rings keep other kernels out.
constexpr int kSmallRingBytes = 8704;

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

bool start_together(int64_t blocks, const Queue& queue) {
  return blocks <= int64_t{2} * queue.multiprocessors;
}

/// How long memory takes to deliver a chunk to each of so many blocks, or 0 if they are too many
/// to start together and so need no pacing.
int turn_cycles(int64_t blocks, int chunk_bytes, const Queue& queue) {
  if (!queue.clusters || !start_together(blocks, queue)) return 0;
  return static_cast<int>(static_cast<double>(blocks * chunk_bytes) / bytes_per_cycle());
}

/// Two chunks, or less where that lets another block in.
int buffer_bytes(const BlockPlan& blocks, int part_bytes, const Queue& queue) {
  // A late block asks for nothing until it has routed its row, so others must fill that time.
  if (!start_together(blocks.late_blocks, queue)) return std::min(kChunkBytes, part_bytes);
  int most = max_warp_stride(queue) - Fetching::kBarrierBytes;
  const bool is_crowded = blocks.late_blocks > 0 || (blocks.rows > 1 && part_bytes > most);
  if (is_crowded) most = std::min(most, kSmallRingBytes);
  const int half = static_cast<int>(queue.shared_bytes - kReservedBytes) / 2;
  const int room = (half - blocks.other_shared_bytes) / blocks.warps - Fetching::kBarrierBytes;
  return std::min(room < kChunkBytes ? most : std::min(most, room / 128 * 128), part_bytes);
}

/// Grows a slicing's chunks from one span to what suits the buffer.
void fit_ring(Slicing& slicing, int buffer) {
  const bool fits = slicing.part_bytes <= buffer;
  const int wanted = std::min(kChunkBytes, fits ? buffer : buffer / 2);
  const int spans = slicing.gaps ? 1 : std::max(1, wanted / slicing.chunk_bytes);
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
  const double parts = std::clamp<double>(2 * strip_bytes / fair_bytes, 1, most);
  return std::bit_width(static_cast<unsigned>(parts)) - 1;
}

int max_warp_stride(const Queue& queue) {
  return Fetching::kBarrierBytes + (queue.clusters ? 2 : 1) * kChunkBytes;
}

size_t bytes_to_spread(size_t bytes, int64_t blocks, const Queue& queue) {
  if (!queue.clusters || blocks > queue.multiprocessors) return bytes;
  return std::max(bytes, queue.shared_bytes / 2);
}

Fetching plan_fetching(const BlockPlan& blocks, std::span<Slicing* const> slicings,
                       const Queue& queue) {
  int longest = kSumsBytes;
  int span = 0;
  for (const Slicing* slicing : slicings) {
    longest = std::max(longest, slicing->part_bytes);
    span = std::max(span, slicing->chunk_bytes);
  }
  // With room for one span, fetching and multiplying would take turns.
  const int least = std::min({2 * span, longest, max_warp_stride(queue) - Fetching::kBarrierBytes});
  const int buffer = std::max(buffer_bytes(blocks, longest, queue), least);
  int chunk = 0;
  int ring = kSumsBytes;
  int barriers = 0;
  for (Slicing* slicing : slicings) {
    if (slicing->bytes == 0) continue;
    fit_ring(*slicing, buffer);
    chunk = std::max(chunk, std::min(slicing->chunk_bytes, slicing->part_bytes));
    ring = std::max(ring, std::min(slicing->ring_bytes, slicing->part_bytes));
    barriers = std::max(barriers, slicing->ring_bytes / slicing->chunk_bytes);
  }
  const int stride = Fetching::kBarrierBytes + ring;
  // A launch that has to refill its rings loses more by starting slowly than the one before gains.
  const int haste = longest >= 2 * ring ? 2 : 1;
  return {.warps = blocks.warps,
          .warp_stride = stride,
          .shared_bytes = blocks.warps * stride,
          .turn_cycles = turn_cycles(blocks.early_blocks, chunk, queue) / haste,
          .barriers = barriers,
          .bulk = queue.clusters,
          .read_once = blocks.rows <= kMatvecTokens};
}

}  // namespace godwit::cuda
