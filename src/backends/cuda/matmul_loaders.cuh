// The warpgroup of matmul_warpgroups.cu that picks patches and fills the ring. A narrow group waits
// for these loops, so they work out all that they can before they start.
#pragma once

#include "backends/cuda/matmul_ring.cuh"

namespace godwit::cuda::ring {

/// Blocks take patches in turn, or by ticket where their costs differ.
__device__ inline Patch plan_patch(const Job& job, int turn) {
  constexpr int kPanelPatches = 16;  // whose weights stay in L2 while every token passes
  const Grouping& grouping = job.grouping;
  const int across = job.patches_across();
  const int rows = job.members[0].out.rows;
  const int groups = grouping.groups ? grouping.tally->groups : ceil_div(rows, job.group_rows);
  int index = blockIdx.x + turn * gridDim.x;
  if (grouping.groups && turn > 0) {
    // One is drawn after each patch, so the last brings the count back to zero.
    index = gridDim.x + atomicInc(&grouping.tally->tickets, groups * across - 1);
  }
  if (index >= groups * across) return {};

  const int first_across = index / (kPanelPatches * groups) * kPanelPatches;
  const int panel = min(kPanelPatches, across - first_across);
  const int in_panel = index - first_across * groups;
  const int first_row = in_panel / panel * job.group_rows;
  Patch patch{};
  patch.group = grouping.groups ? grouping.groups[in_panel / panel]
                                : RowGroup{0, first_row, min(job.group_rows, rows - first_row)};
  int offset = job.weights_offset;
#pragma unroll
  for (int i = 0; i < kBands; ++i) {
    const int band = (first_across + in_panel % panel) * kBands + i;
    if (band >= job.bands) break;
    const int number = job.member_of(band);
    const Member& member = job.members[number];
    const int slots = member.slots(band - member.first_band);
    patch.bands[i] = {number, band - member.first_band, slots, offset};
    offset += slots * member.slot_bytes;
  }
  return patch;
}

/// A warp copies four slots: two pairs, of neighbouring strips or of gate and up.
class WeightLoader {
 public:
  __device__ WeightLoader(const Job& job, const Patch& patch, int warp) {
    const Band& band = patch.bands[warp / 2];
    const Member& member = job.members[uniform(band.member)];
    const int first_slot = warp % 2 * 4;
    const int strip = band.index * member.band_strips() + (first_slot >> member.gated());
    const auto address = [&](const Strips& matrix, int index) {
      return uniform(reinterpret_cast<uintptr_t>(matrix.strip(index, patch.group.expert)));
    };
    from_[0] = address(member.weight, strip);
    from_[1] = address(member.gated() ? member.up : member.weight, strip + !member.gated());
    pair_stride_ = member.weight.strip_bytes() << !member.gated();
    slots_ = uniform(min(max(band.slots - first_slot, 0), 4));
    offset_ = uniform(band.offset + first_slot * member.slot_bytes);
    tile_bytes_ = member.tile_bytes;
    slot_bytes_ = member.slot_bytes;
    span_tiles_ = member.weight.span_tiles;
  }

  /// Arrives at `full`, expecting `other_bytes` too. The whole warp calls this, for tiles in order.
  __device__ void load(int tile, int other_bytes, std::byte* stage, Barrier& full) {
    const int tiles_left = ~tile & (span_tiles_ - 1);
    const int bytes = tiles_left ? tile_bytes_ : slot_bytes_;
    if (elect_lane()) {
      full.arrive_expecting(slots_ * slot_bytes_ + other_bytes);
      copy_slots(stage, 0, bytes, full);
      if (tiles_left)
        copy_slots(stage + bytes, (tiles_left + 1) * bytes, slot_bytes_ - bytes, full);
    }
    from_[0] += bytes;
    from_[1] += bytes;
  }

 private:
  __device__ void copy_slots(std::byte* stage, int skipped, int bytes, Barrier& full) const {
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) {
      const uintptr_t from = from_[slot % 2] + (slot / 2 * pair_stride_ + skipped);
      if (slot >= slots_) continue;
      copy_bulk(stage + offset_ + slot * slot_bytes_, reinterpret_cast<const void*>(from), bytes,
                full);
    }
  }

  uintptr_t from_[2];
  int pair_stride_, slots_, offset_, tile_bytes_, slot_bytes_, span_tiles_;
};

/// Eight lanes copy a token. Rows past the group repeat its last, and reach only sums that are not
/// kept. Columns past the row are zeros, since not every format can pad its weights so.
class TokenGatherer {
 public:
  __device__ TokenGatherer(const Job& job, const RowGroup& group) : count_(uniform(group.count)) {
    for (int i = piece(); i < kGathers; i += 8) {
      const int token = min(first_token() + i * kGatheredTokens, count_ - 1);
      const uint32_t row = job.grouping.source_rows[group.first + token];
      control().gathered[first_token()][i] = row * (job.x.cols / 8);
    }
    __syncwarp();
  }

  __device__ void load(const Tensor& x, int tile, std::byte* stage, Barrier& full) const {
    const int place = tile * 8 + piece();
    const uint4* from = static_cast<const uint4*>(x.data) + min(place, x.cols / 8 - 1);
    uint32_t to =
        shared_address(stage) + first_token() * kTokenBytes + (piece() ^ first_token() % 8) * 16;
    asm("" : "+l"(from), "+r"(to));  // or each copy works them out again
    Fragment places;
#pragma unroll
    for (int i = 0; i < kGathers; ++i) {
      if (i % 4 == 0) {
        if (i * kGatheredTokens >= count_) break;
        places = *reinterpret_cast<const Fragment*>(&control().gathered[first_token()][i]);
      }
      asm volatile(
          "{.reg .pred p, past; setp.lt.s32 p, %2, %3; setp.ge.s32 past, %4, %5;"
          "@p cp.async.cg.shared.global [%0], [%1], 16, past;}" ::"r"(to + i * kGatheredTokens *
                                                                               kTokenBytes),
          "l"(from + places[i % 4]), "r"(i * kGatheredTokens), "r"(count_), "r"(place),
          "r"(x.cols / 8)
          : "memory");
    }
    full.arrive_after_copies();
  }

 private:
  __device__ static int first_token() { return threadIdx.x / 8; }
  __device__ static int piece() { return threadIdx.x % 8; }

  int count_;
};

/// What a full barrier waits for: each warp, and each thread that gathers.
__device__ inline int loader_arrivals(const Job& job) {
  return kWarpgroup / kWarp + (job.box_rows > 0 ? 0 : kWarpgroup);
}

__device__ inline void load_patches(const Job& job, int warp) {
  Cursor at{0, 1};
  for (int turn = 0;; ++turn) {
    Patch& patch = control().patches[turn % Control::kPatches];
    if (threadIdx.x == 0) patch = plan_patch(job, turn);
    sync_warpgroup(0);
    if (uniform(patch.group.count) == 0) break;
    WeightLoader weights(job, patch, warp);
    if (job.box_rows == 0) {
      const TokenGatherer tokens(job, patch.group);
#pragma unroll 1
      for (int tile = 0; tile * kTileCols < job.x.cols; ++tile, at.advance(job)) {
        at.empty().wait(at.lap);
        weights.load(tile, 0, at.data(job), at.full());
        tokens.load(job.x, tile, at.data(job), at.full());
      }
      continue;
    }
    // Each warp copies one box of tokens, if the group reaches it.
    const int first_token = warp * job.box_rows;
    const int first_row = uniform(patch.group.first) + first_token;
    const int box_bytes = first_token < uniform(patch.group.count) ? job.box_rows * kTokenBytes : 0;
#pragma unroll 1
    for (int tile = 0; tile * kTileCols < job.x.cols; ++tile, at.advance(job)) {
      at.empty().wait(at.lap);
      weights.load(tile, box_bytes, at.data(job), at.full());
      if (box_bytes > 0 && elect_lane()) {
        copy_box(at.data(job) + first_token * kTokenBytes, &job.x_map, first_row, tile * kTileCols,
                 at.full());
      }
    }
  }
  // A stage with no data announces the empty patch.
  at.empty().wait(at.lap);
  if (job.box_rows == 0) at.full().arrive();
  if (lane_id() == 0) at.full().arrive();
  await_copies<0>();
}

}  // namespace godwit::cuda::ring
