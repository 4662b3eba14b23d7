// Decode products.
// Mapping:  a block owns one strip for up to 8 tokens, and its warps share out the columns. Blocks
//           that read the same strip are neighbours, so more tokens cost no more memory traffic.
// Sync:     a barrier once the tokens are staged, and one before the warps' sums are added in
// order. Roofline: every weight is read once, so memory bound: 15 us for the 44 MB of a delta-net
// input.
#include "backends/cuda/matvec.cuh"
#include "backends/cuda/products.cuh"

namespace godwit::cuda {
namespace {

struct Projections {
  Strips weights[Linear::kMaxProjections];
  Tensor outs[Linear::kMaxProjections];
};

/// Stages rows of `x`, multiplies, and leaves every warp's sums for the whole block to read.
__device__ const PartialSums& multiply_rows(const WeightStream& stream, const Tensor& x,
                                            Range rows) {
  __shared__ PartialSums partial;
  const StagedTokens tokens(x.cols, rows.size());
  tokens.fill(x, rows.first, threadIdx.x, kMatvecThreads);
  __syncthreads();
  Sums sums;
  stream.multiply(tokens, sums);
  partial.put(sums);
  __syncthreads();
  return partial;
}

__global__ void __launch_bounds__(kMatvecThreads, 4)
    project(Tensor x, TokenGroups groups, const __grid_constant__ Projections projections) {
  const Range rows = groups[blockIdx.x % groups.count];
  int index = blockIdx.x / groups.count;
  int which = 0;
  while (index >= projections.weights[which].count()) index -= projections.weights[which++].count();
  const Strips& weight = projections.weights[which];
  const Tensor out = projections.outs[which];
  const WeightStream stream(weight, weight.strip(index),
                            Range{0, weight.spans}.share(warp_id(), kMatvecWarps));
  await_inputs();

  const PartialSums& partial = multiply_rows(stream, x, rows);
  const int col = index * kStripRows + finished_row();
  if (finished_token() < rows.size() && col < out.cols) {
    out.store(rows.first + finished_token(), col, partial.total(finished_token(), finished_row()));
  }
}

/// The first half of a dense MLP, and of the routed experts if there are `ids`.
struct Expansion {
  Tensor x;
  TokenGroups groups;
  SwiGlu<Strips> dense;
  Tensor dense_hidden;
  Tensor ids;
  int experts;
  SwiGlu<Strips> routed;
  Tensor routed_hidden;  ///< [rows * used, width]

  GODWIT_HOST_DEVICE int dense_blocks() const { return dense.gate.count() * groups.count; }
};

// Half the warps take the gate's strip and half the matching one of `up`. Dense blocks come first,
// since they need not wait for the router to ask for their weights.
__global__ void __launch_bounds__(kMatvecThreads, 4) expand(const __grid_constant__ Expansion op) {
  constexpr int kHalf = kMatvecWarps / 2;
  const bool is_dense = blockIdx.x < op.dense_blocks();
  const SwiGlu<Strips>& weights = is_dense ? op.dense : op.routed;
  const Tensor hidden = is_dense ? op.dense_hidden : op.routed_hidden;
  const Strips weight = warp_id() < kHalf ? weights.gate : weights.up;
  const Strips down = weights.down;

  Range rows;
  int index, first_out, expert = 0;
  if (is_dense) {
    rows = op.groups[blockIdx.x % op.groups.count];
    index = blockIdx.x / op.groups.count;
    first_out = rows.first;
  } else {
    first_out = (blockIdx.x - op.dense_blocks()) % hidden.rows;
    index = (blockIdx.x - op.dense_blocks()) / hidden.rows;
    rows = {first_out / op.ids.cols, first_out / op.ids.cols + 1};
    prefetch(weight.table, op.experts * sizeof(void*), lane_id(), kWarp);
    prefetch(down.table, op.experts * sizeof(void*));
    await_earlier_kernels();
    expert = op.ids.row<int32_t>(0)[first_out];
  }
  const Range later = Range{0, down.count()}.share(index, weight.count());
  const std::byte* later_strips = down.strip(later.first, expert);
  const WeightStream stream(weight, weight.strip(index, expert),
                            Range{0, weight.spans}.share(warp_id() % kHalf, kHalf));
  // The experts' second kernel is too short to hide its own reads: each block asks for a share.
  if (op.ids) prefetch(later_strips, later.size() * down.strip_bytes());
  await_earlier_kernels();
  let_next_kernel_start();  // only now, so that `contract` may read the routing before it waits

  const PartialSums& partial = multiply_rows(stream, op.x, rows);
  const int token = finished_token();
  const int col = index * kStripRows + finished_row();
  if (token < rows.size() && col < hidden.cols) {
    hidden.row<BFloat16>(first_out + token)[col] =
        BFloat16(silu(partial.total(token, finished_row(), {0, kHalf})) *
                 partial.total(token, finished_row(), {kHalf, kMatvecWarps}));
  }
}

constexpr int kMaxMixtureWarps = 12;

// A block owns one strip of one row's output, and a warp takes an expert, the shared one last.
__global__ void __launch_bounds__(kMaxMixtureWarps* kWarp, 2)
    contract(const __grid_constant__ Expansion op, Tensor weights, Tensor shared_logit,
             Tensor out) {
  __shared__ float weighted[Route::kMaxUsed + 1][kStripRows];
  const int row = blockIdx.x % out.rows;
  const int index = blockIdx.x / out.rows;
  const int used = op.ids.cols;
  const int stride = StagedTokens::stride_for(max(op.dense_hidden.cols, op.routed_hidden.cols));

#pragma unroll 1
  for (int slot = warp_id(); slot <= used; slot += blockDim.x / kWarp) {
    const bool is_shared = slot == used;
    const Strips& down = is_shared ? op.dense.down : op.routed.down;
    const int expert = __ldcg(op.ids.row<int32_t>(row) + min(slot, used - 1));
    const float given =
        __ldcg(is_shared ? shared_logit.row<float>(row) : weights.row<float>(row) + slot);
    const WeightStream stream(down, down.strip(index, expert), {0, down.spans});
    const StagedTokens hidden(down.cols, 1, warp_id() * stride);
    await_inputs();
    hidden.fill(is_shared ? op.dense_hidden : op.routed_hidden, is_shared ? row : row * used + slot,
                lane_id(), kWarp);
    const float weight = is_shared ? sigmoid(given) : given;
    Sums sums;
    stream.multiply(hidden, sums);
    if (lane_in_group() == 0) {
      weighted[slot][sum_row(0)] = weight * sums[0];
      weighted[slot][sum_row(2)] = weight * sums[2];
    }
  }
  __syncthreads();
  const int col = index * kStripRows + threadIdx.x;
  if (threadIdx.x >= kStripRows || col >= out.cols) return;
  float sum = 0;
  for (int slot = 0; slot <= used; ++slot) sum += weighted[slot][threadIdx.x];
  out.row<BFloat16>(row)[col] = BFloat16(sum);
}

void launch_expand(const Expansion& op, Launcher& launcher) {
  const int64_t count = op.dense_blocks() + int64_t{op.routed_hidden.rows} * op.routed.gate.count();
  launcher.launch(expand, {blocks(count), kMatvecThreads, op.groups.shared_bytes}, op);
}

}  // namespace

void matvec(const Linear& op, Launcher& launcher) {
  Projections projections;
  int64_t strips = 0;
  for (int i = 0; i < op.count(); ++i) {
    projections.weights[i] = op.projections[i].weight;
    projections.outs[i] = op.projections[i].out;
    strips += projections.weights[i].count();
  }
  const TokenGroups groups(op.x.rows, op.x.cols);
  launcher.launch(project, {blocks(strips * groups.count), kMatvecThreads, groups.shared_bytes},
                  op.x, groups, projections);
}

void matvec_swiglu(const Tensor& x, const SwiGlu<Weight>& weights, const Tensor& hidden,
                   Launcher& launcher) {
  launch_expand({x, {x.rows, x.cols}, strips_of(weights), hidden}, launcher);
}

void matvec(const Experts& op, Launcher& launcher) {
  const int rows = op.x.rows;
  const Expansion expansion{
      .x = op.x,
      .groups = {rows, op.x.cols},
      .dense = strips_of(op.shared),
      .dense_hidden = workspace_tensor(launcher, DType::kBF16, rows, op.shared.gate.rows),
      .ids = op.ids,
      .experts = op.routed.gate.count,
      .routed = strips_of(op.routed),
      .routed_hidden =
          workspace_tensor(launcher, DType::kBF16, rows * op.ids.cols, op.routed.gate.rows)};
  launch_expand(expansion, launcher);

  const int widest = std::max(expansion.dense_hidden.cols, expansion.routed_hidden.cols);
  const size_t warp_bytes = kBufferBytes + StagedTokens::stride_for(widest) * sizeof(BFloat16);
  const int warps = std::clamp<int>((kPortableSharedBytes - 4096) / warp_bytes, 1,
                                    std::min(op.ids.cols + 1, kMaxMixtureWarps));
  launcher.launch(
      contract,
      {blocks(int64_t{rows} * expansion.dense.down.count()), warps * kWarp, warps * warp_bytes},
      expansion, op.weights, op.shared_logit, op.out);
}

}  // namespace godwit::cuda
