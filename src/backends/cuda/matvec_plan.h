// How a decode product is dealt to blocks and warps, and how they fetch their weights.
#pragma once

#include <algorithm>
#include <span>

#include "backends/cuda/launcher.h"
#include "formats/stored_matrix.h"

namespace godwit::cuda {

inline constexpr int kMatvecTokens = 8;
inline constexpr int kMatvecWarps = 8;

/// Between rows of bf16 in shared memory: whole tiles, and a shift to other banks.
GODWIT_HOST_DEVICE constexpr int token_stride(int cols) { return ((cols + 63) & ~63) + 8; }
constexpr int token_bytes(int cols) { return 2 * token_stride(cols); }

/// How the rows of a step are dealt to blocks.
struct TokenGroups {
  int rows = 0, size = 1, count = 0;
  int shared_bytes = 0;

  TokenGroups() = default;
  /// A group takes at most `room` bytes, unless it is one row.
  TokenGroups(int step_rows, int cols, int room);
  TokenGroups(int step_rows, int cols, const Queue& queue);

  GODWIT_HOST_DEVICE int first(int group) const { return group * size; }
  GODWIT_HOST_DEVICE int tokens(int group) const { return std::min(size, rows - first(group)); }
};

/// A strip, or a run of its columns, in parts that one warp each multiplies.
struct Slicing {
  WeightType type = WeightType::kF32;
  int tiles = 0, bytes = 0;
  int part_tiles = 0, part_bytes = 0;
  int chunk_tiles = 0, chunk_bytes = 0;
  int ring_bytes = 0;  ///< whole chunks, though a lone part's last may be short
  int gaps = 0;        ///< 1 if every tile is followed by as many bytes that are not fetched

  Slicing() = default;
  Slicing(int span_tiles, int span_bytes, int spans, WeightType weight_type, int parts);

  GODWIT_HOST_DEVICE int64_t strip_offset(int strip) const {
    return int64_t{strip} * (bytes << gaps);
  }
};

/// How many warps share a strip, as a power of two: enough for up to two blocks on each
/// multiprocessor if the launch reads `launch_bytes`, since one cannot multiply as fast as memory
/// delivers. The order of sums follows, so rows must not count.
int strip_parts_shift(int strip_bytes, double launch_bytes, int most, const Queue& queue);

/// What a launch's blocks are like.
struct BlockPlan {
  int warps = kMatvecWarps;
  int other_shared_bytes = 0;
  int64_t early_blocks = 0;  ///< those that know their weights before the wait
  int rows = 0;
  int64_t late_blocks = 0;  ///< the others
};

/// How the warps of a launch fetch their weights. None of it changes a result.
struct Fetching {
  static constexpr int kMaxChunks = 16;
  static constexpr int kBarrierBytes = 8 * kMaxChunks;

  int warps = 0;
  int warp_stride = 0, shared_bytes = 0;
  int turn_cycles = 0;  ///< before the wait, between one warp's request and the next one's
  int barriers = 0;     ///< as many as the longest ring has chunks
  bool bulk = false;
  bool read_once = false;
};

/// Shared memory for blocks that need `bytes`, and are to have a multiprocessor each if there are
/// enough. Those that start early would otherwise crowd where the kernel before left room.
size_t bytes_to_spread(size_t bytes, int64_t blocks, const Queue& queue);

/// Fetching::warp_stride is at most this.
int max_warp_stride(const Queue& queue);

/// Also sets the chunks and rings of `slicings`.
Fetching plan_fetching(const BlockPlan& blocks, std::span<Slicing* const> slicings,
                       const Queue& queue);

}  // namespace godwit::cuda
