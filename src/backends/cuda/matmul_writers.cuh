// How the multiplying warpgroups of matmul_warpgroups.cu write their sums.
#pragma once

#include "backends/cuda/matmul_ring.cuh"

namespace godwit::cuda::ring {

__device__ inline void store_box(const CUtensorMap& map, int row, int col, const void* from) {
  GODWIT_SM90(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(col), "r"(row), "r"(shared_address(from)) : "memory");
}

/// Waits until this thread's boxes have left shared memory.
__device__ inline void await_stored_boxes() {
  GODWIT_SM90("cp.async.bulk.wait_group.read 0;" :: : "memory");
}

/// Writes 64 columns of `group`, and of the rows that pad it.
__device__ inline void store_boxes(const OutputMaps& out, RowGroup group, int col,
                                   const std::byte* from) {
  const int rows = round_up(group.count, RowGroup::kAlignment);
  int row = 0;
#pragma unroll
  for (int i = 0; i < OutputMaps::kHeights; ++i) {
#pragma unroll 1
    for (; row + out.height(i) <= rows; row += out.height(i)) {
      store_box(out.maps[i], group.first + row, col, from + row * kTokenBytes);
    }
  }
  GODWIT_SM90("cp.async.bulk.commit_group;" :: : "memory");
}

/// Turns a band's sums into rows of 64 columns in shared memory, which the copy engine writes while
/// the next patch multiplies. Each warp has `kSides` strips.
template <int kSides>
__device__ __forceinline__ void write_boxes(const Job& job, const OutputMaps& out,
                                            const RowGroup& group, int first_col, int warp,
                                            const BandSums& sums) {
  constexpr int kTokensAtOnce = kSides == 1 ? kWarpgroupRows : kStagedTokens;
  const int band = warp / 4;
  std::byte* staging = Cursor{job.stages}.data(job) + band * job.staging_bytes;
  // A store takes four matrices: the warp's columns of 8 tokens, or with one side, of 16.
  const int matrix = lane_id() / 8;
  const int piece = warp % 4 * 2 * kSides + matrix % (2 * kSides);
  const int lane_token = matrix / (2 * kSides) * 8 + lane_id() % 8;
#pragma unroll
  for (int first = 0; first < kWarpgroupRows; first += kTokensAtOnce) {
    if (first >= group.count) break;
    if (first > 0 && job.stages_whole_bands) {
      staging += kSides * kTokensAtOnce * kTokenBytes;
    } else {
      await_stored_boxes();
      sync_warpgroup(1 + band);
    }
    const int tokens = min(kTokensAtOnce, kWarpgroupRows - first);
    std::byte* to = staging + (piece / 8 * tokens + lane_token) * kTokenBytes +
                    (piece % 8 ^ lane_token % 8) * 16;
#pragma unroll
    for (int token = 0; token < tokens; token += 16 / kSides) {
      const Sums& low = sums[0][(first + token) / 8];
      const Sums& high = sums[kSides - 1][(first + token) / 8 + 2 - kSides];
      store_matrices_transposed(to + token * kTokenBytes,
                                {pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]),
                                 pack_bf16(high[0], high[1]), pack_bf16(high[2], high[3])});
    }
    wgmma::publish_shared();
    sync_warpgroup(1 + band);
    if (const int side = warp % 4; side < kSides && elect_lane()) {
      store_boxes(out, {0, group.first + first, min(tokens, group.count - first)},
                  first_col + side * kTileCols, staging + side * tokens * kTokenBytes);
    }
    __syncwarp();
  }
}

/// For f32, and for rows that do not start on 16 bytes.
template <class T>
__device__ __forceinline__ void write_singly(const Tensor& out, const RowGroup& group,
                                             int first_col, int cols, const BandSums& sums) {
  T* to = out.row<T>(group.first + sum_col(0)) + first_col + sum_row(0);
  const int lane_tokens = group.count - sum_col(0);
  const int lane_cols = cols - sum_row(0);
#pragma unroll
  for (int token = 0; token < wgmma::kMaxWidth; token += 8, to += 8 * out.cols) {
    if (token >= group.count) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (token + i % 2 < lane_tokens && i / 2 * 8 < lane_cols) {
        (to + i % 2 * out.cols)[i / 2 * 8] = T(sums[i / 4][token / 8][i % 4]);
      }
    }
  }
}

__device__ __forceinline__ void write_band(const Job& job, const Band& band, RowGroup group,
                                           int warp, BandSums& sums) {
  const int number = uniform(band.member);
  const Member& member = job.members[number];
  const Tensor& out = member.out;
  const int warp_cols = member.band_strips() * kStripRows / 4;
  const int band_col = uniform(band.index) * 4 * warp_cols;
  if (member.gated()) {
#pragma unroll
    for (int i = 0; i < wgmma::kMaxWidth / 2; ++i) {
      if (i % 16 == 0 && 2 * i >= group.count) break;
      float& gate = sums[0][i / 4][i % 4];
      gate *= quick_sigmoid(gate) * sums[1][i / 4][i % 4];
    }
  }
  if (member.boxed) {
    if (member.gated())
      return write_boxes<1>(job, job.out_maps[number], group, band_col, warp, sums);
    return write_boxes<2>(job, job.out_maps[number], group, band_col, warp, sums);
  }
  const int first_col = band_col + warp % 4 * warp_cols;
  const int cols = min(warp_cols, out.cols - first_col);
  if (cols <= 0) return;
  if (out.type == DType::kF32) return write_singly<float>(out, group, first_col, cols, sums);
  write_singly<BFloat16>(out, group, first_col, cols, sums);
}

}  // namespace godwit::cuda::ring
