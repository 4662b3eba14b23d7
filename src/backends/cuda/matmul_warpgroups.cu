// Products of many rows in bf16 on Hopper, dense or grouped by expert.
// Mapping:  the product is transposed. Weights are wgmma's A, decoded in registers once per group
//           of tokens, and tokens are B, whose width follows the group in steps of 8. A block stays
//           on its multiprocessor and takes one patch after another: a group by two bands, where a
//           band is 8 strips of one product (or 4 of gate and 4 of up). Each of two warpgroups
//           multiplies a band, two strips to a warp, and decodes while the other has the tensor
//           cores. The third fills a ring in shared memory, 64 columns to a stage, and runs on into
//           the next patch while the copy engine writes this one.
// Sync:     a full and an empty barrier for each stage.
// Bits:     a sum runs over the columns in order, whatever the width, the group or the patch.
// Roofline: a stage of 176 tokens is 5.8 MFLOP, 1,408 cycles of the tensor cores, for 40 KB from L2
//           (Q8_0). A warpgroup takes about 700 cycles to decode, which narrower groups wait for.
#include "backends/cuda/matmul_loaders.cuh"
#include "backends/cuda/matmul_writers.cuh"
#include "backends/cuda/shrunk_tile.cuh"

namespace godwit::cuda {
namespace {

using namespace ring;

constexpr int kThreads = (kBands + 1) * kWarpgroup;

template <class F>
__device__ __forceinline__ void decode_slot(const std::byte* slot, int lane, TileSteps& steps) {
  constexpr int kLast = Packed<F>::kSpanTiles - 1;  // a slot looks like a span's last tile
  shrink_tile<F>(Packed<F>::load(slot - Packed<F>::tile_offset(kLast), kLast, lane), steps);
}

__device__ __forceinline__ void multiply_band(const Job& job, const Band& band, int tokens,
                                              int warp, Cursor& at, BandSums& sums) {
  const Member& member = job.members[uniform(band.member)];
  const int steps = ceil_div(tokens, wgmma::kWidthStep);
  // Slots past the last repeat it, and are not written.
  const int offsets[2] = {
      uniform(band.offset + min(2 * warp, band.slots - 1) * member.slot_bytes),
      uniform(band.offset + min(2 * warp + 1, band.slots - 1) * member.slot_bytes)};
  int lane = lane_id();
  asm volatile("" : "+r"(lane));  // or each turn reads the special register again
  const WeightType type = member.weight.type;
  float growth = 1;
  with_common_format(type, [&]<class Found>(Found found) {
#pragma unroll 1
    for (int col = 0; col < job.x.cols; col += kTileCols, at.advance(job)) {
      at.full().wait(at.lap);
      TileSteps a[2] = {};
      if constexpr (std::is_same_v<Found, Rare>) {
        // One side at a time, or the registers would not do.
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
          for (int step = 0; step < 4; ++step) a[0][step] = a[1][step];
          with_rare_format(type, [&]<class F>(F) {
            decode_slot<F>(at.data(job) + (side ? offsets[1] : offsets[0]), lane, a[1]);
          });
        }
      } else {
        decode_slot<Found>(at.data(job) + offsets[0], lane, a[0]);
        decode_slot<Found>(at.data(job) + offsets[1], lane, a[1]);
      }
      wgmma::multiply_wide(sums, a, wgmma::describe(at.data(job)), steps, col > 0);
      if (lane == 0) at.empty().arrive();
    }
    growth = 1 / kShrink<Found>;
  });
  grow(sums, growth);
}

[[maybe_unused]] __device__ __forceinline__ void multiply_patches(const Job& job, int warp) {
  Cursor at;
  for (int turn = 0;; ++turn) {
    at.full().wait(at.lap);
    const Patch& patch = control().patches[turn % Control::kPatches];
    const Band& band = patch.bands[warp / 4];
    const int tokens = uniform(patch.group.count);
    if (tokens == 0) return await_stored_boxes();
    if (uniform(band.slots) == 0) {
      for (int col = 0; col < job.x.cols; col += kTileCols, at.advance(job)) {
        at.full().wait(at.lap);
        __syncwarp();
        if (lane_id() == 0) at.empty().arrive();
      }
      continue;
    }
    BandSums sums;
    multiply_band(job, band, tokens, warp % 4, at, sums);
    write_band(job, band, {0, uniform(patch.group.first), tokens}, warp, sums);
  }
}

__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (threadIdx.x < job.stages) {
    control().full[threadIdx.x].reset(loader_arrivals(job));
    control().empty[threadIdx.x].reset(kBands * kWarpgroup / kWarp);
  }
  __syncthreads();
  await_inputs();
  const int warp = uniform(warp_id());
  if (warp < 4) {
    wgmma::shed_registers<24>();
    load_patches(job, warp);
  } else {
    wgmma::claim_registers<240>();
    multiply_patches(job, warp - 4);
  }
#endif
}

Member describe(const Product& product, int first_band) {
  Member member{product, first_band};
  member.boxed = product.out.type == DType::kBF16 && product.out.cols % 8 == 0;
  with_format(product.weight.type, [&]<class F>(F) {
    constexpr int kSpanTiles = Packed<F>::kSpanTiles;
    member.tile_bytes = Packed<F>::tile_offset(1);
    member.slot_bytes = Packed<F>::tile_offset(kSpanTiles) - Packed<F>::tile_offset(kSpanTiles - 1);
  });
  return member;
}

/// The rows of a dense group that leave the busiest block least to do.
int best_group_rows(int rows, int patches_across, int block_count) {
  constexpr int kDecodingCost = 190;  // what decoding a patch adds, in rows
  int best = 0;
  int64_t least = INT64_MAX;
  for (int width = kWarpgroupRows; width >= 32; width -= wgmma::kWidthStep) {
    const int64_t turns = ceil_div(int64_t{ceil_div(rows, width)} * patches_across, block_count);
    const int64_t cost = turns * (width + kDecodingCost);
    if (cost < least) least = cost, best = width;
  }
  return best;
}

/// Shares out shared memory between the ring and the staging of outputs.
void lay_out(Job& job, size_t shared_bytes) {
  constexpr int kEnoughStages = 4;
  const auto band_bytes = [&](int band) {
    const Member& member = job.members[job.member_of(band)];
    return band < job.bands ? member.slots(band - member.first_band) * member.slot_bytes : 0;
  };
  int weight_bytes = 0;
  for (int band = 0; band < job.bands; band += kBands) {
    weight_bytes = std::max(weight_bytes, band_bytes(band) + band_bytes(band + 1));
  }
  job.weights_offset = job.group_rows * kTokenBytes;
  job.stage_bytes = round_up(job.weights_offset + weight_bytes, 1024);

  const auto stage_tokens = [&](int tokens) {
    job.staging_bytes = tokens * 2 * kTokenBytes;
    const size_t left = shared_bytes - sizeof(Control) - kBands * job.staging_bytes;
    job.stages = std::min(kMaxStages, static_cast<int>(left / job.stage_bytes));
  };
  stage_tokens(kWarpgroupRows);
  job.stages_whole_bands = job.stages >= kEnoughStages && !job.members[0].gated();
  if (!job.stages_whole_bands) stage_tokens(kStagedTokens);
}

}  // namespace

void matmul_by_warpgroups(const Tensor& x, std::span<const Product> products,
                          const Grouping& grouping, Launcher& launcher) {
  need(!grouping.source_rows || x.bytes() / sizeof(uint4) <= UINT32_MAX, "fewer rows in a step");
  if (launcher.measuring()) return;

  Job job{.x = x, .grouping = grouping};
  for (const Product& product : products) {
    const int number = job.member_count++;
    const Member& member = job.members[number] = describe(product, job.bands);
    for (int i = 0; member.boxed && i < OutputMaps::kHeights; ++i) {
      job.out_maps[number].maps[i] = map_tensor(product.out, OutputMaps::height(i));
    }
    job.bands += ceil_div(product.weight.count(), member.band_strips());
  }
  const Queue& queue = launcher.queue();
  const int rows = products[0].out.rows;
  const int across = job.patches_across();
  job.group_rows =
      grouping.groups ? kWarpgroupRows : best_group_rows(rows, across, queue.multiprocessors);
  if (!grouping.source_rows) {
    job.box_rows = grouping.groups ? job.group_rows / 2 : job.group_rows;
    job.x_map = map_tensor(x, job.box_rows);
  }
  lay_out(job, queue.shared_bytes);

  const int64_t groups = grouping.groups ? grouping.capacity : ceil_div(rows, job.group_rows);
  const size_t shared_bytes =
      sizeof(Control) + job.stages * job.stage_bytes + kBands * job.staging_bytes;
  launcher.launch(
      multiply,
      {blocks(std::min<int64_t>(groups * across, queue.multiprocessors)), kThreads, shared_bytes},
      job);
}

}  // namespace godwit::cuda
