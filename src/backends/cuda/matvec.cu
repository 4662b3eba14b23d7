// Decode products.
// Mapping:  a block owns one strip for up to 8 tokens, and its warps share out the columns. Blocks
//           that read the same strip are neighbours, so more tokens cost no more memory traffic.
// Sync:     one barrier, after which the warps' sums are added in order.
// Roofline: every weight is read once, so memory bound: 15 us for the 44 MB of a delta-net input.
#include "backends/cuda/matvec.cuh"
#include "backends/cuda/products.cuh"

namespace godwit::cuda {
namespace {

constexpr int kLinearWarps = 8;
constexpr int kSwiGluWarps = 4;

struct Projections {
  Strips weights[Linear::kMaxProjections];
  Tensor outs[Linear::kMaxProjections];
};

__device__ GlobalTokens tokens_of(const Tensor& x, TokenGroup group) {
  return {x.row<BFloat16>(group.first), x.cols, group.count};
}

__global__ void __launch_bounds__(kLinearWarps* kWarp, 3)
    project(Tensor x, const __grid_constant__ Projections projections) {
  __shared__ PartialSums<kLinearWarps> partial;
  const int groups = ceil_div(x.rows, kMatvecTokens);
  const TokenGroup group = TokenGroup::of(blockIdx.x % groups, x.rows);
  int index = blockIdx.x / groups;
  int which = 0;
  while (index >= projections.weights[which].count()) index -= projections.weights[which++].count();
  const Strips& weight = projections.weights[which];
  const std::byte* strip = weight.strip(index);
  prefetch(strip, weight.strip_bytes);
  await_inputs();

  Sums sums = {};
  multiply_strip(weight.type, strip, TileRange{0, weight.tiles()}.share(warp_id(), kLinearWarps),
                 tokens_of(x, group), sums);
  partial.put(sums);
  __syncthreads();
  const int col = index * kStripRows + finished_row();
  if (finished_token() < group.count && col < weight.rows) {
    projections.outs[which].store(group.first + finished_token(), col,
                                  partial.total(finished_token(), finished_row()));
  }
}

/// The first half of a dense MLP, and of the routed experts if there are `ids`.
struct Expansion {
  Tensor x;
  SwiGlu<Strips> dense;
  Tensor dense_hidden;
  Tensor ids;
  SwiGlu<Strips> routed;
  Tensor routed_hidden;  ///< [rows * used, width]

  GODWIT_HOST_DEVICE int groups() const { return ceil_div(x.rows, kMatvecTokens); }
  GODWIT_HOST_DEVICE int dense_blocks() const { return dense.gate.count() * groups(); }
};

// Half the warps take the gate's strip and half the matching one of `up`. Dense blocks come first,
// since they need not wait for the router to ask for their weights.
__global__ void __launch_bounds__(kSwiGluWarps* kWarp, 6)
    expand(const __grid_constant__ Expansion op) {
  constexpr int kHalf = kSwiGluWarps / 2;
  __shared__ PartialSums<kSwiGluWarps> partial;
  const bool is_dense = blockIdx.x < op.dense_blocks();
  const SwiGlu<Strips>& weights = is_dense ? op.dense : op.routed;
  const Tensor& hidden = is_dense ? op.dense_hidden : op.routed_hidden;

  TokenGroup group;
  int index, first_out, expert = 0;
  if (is_dense) {
    group = TokenGroup::of(blockIdx.x % op.groups(), op.x.rows);
    index = blockIdx.x / op.groups();
    first_out = group.first;
  } else {
    first_out = (blockIdx.x - op.dense_blocks()) % hidden.rows;
    index = (blockIdx.x - op.dense_blocks()) / hidden.rows;
    group = {first_out / op.ids.cols, 1};
    await_inputs();
    expert = op.ids.row<int32_t>(0)[first_out];
  }
  const Strips& weight = warp_id() < kHalf ? weights.gate : weights.up;
  const std::byte* strip = weight.strip(index, expert);
  const std::byte* down = weights.down.strip(0, expert);
  prefetch(strip, weight.strip_bytes, threadIdx.x % (kHalf * kWarp), kHalf * kWarp);
  if (is_dense) await_inputs();

  // The next kernel is too short to hide its own reads, so this block asks for a share of them.
  if (op.ids) {
    const TileRange share = TileRange{0, weights.down.count()}.share(index, weight.count());
    prefetch(down + int64_t{share.first} * weights.down.strip_bytes,
             (share.end - share.first) * weights.down.strip_bytes);
  }

  Sums sums = {};
  multiply_strip(weight.type, strip, TileRange{0, weight.tiles()}.share(warp_id() % kHalf, kHalf),
                 tokens_of(op.x, group), sums);
  partial.put(sums);
  __syncthreads();
  const int token = finished_token();
  const int col = index * kStripRows + finished_row();
  if (token < group.count && col < weight.rows) {
    hidden.store(first_out + token, col,
                 silu(partial.total(token, finished_row(), 0, kHalf)) *
                     partial.total(token, finished_row(), kHalf, kHalf));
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
  await_inputs();

  for (int slot = warp_id(); slot <= used; slot += blockDim.x / kWarp) {
    const bool is_shared = slot == used;
    const Strips& down = is_shared ? op.dense.down : op.routed.down;
    const int expert = is_shared ? 0 : op.ids.row<int32_t>(row)[slot];
    const float weight =
        is_shared ? sigmoid(*shared_logit.row<float>(row)) : weights.row<float>(row)[slot];
    const GlobalTokens hidden = is_shared ? tokens_of(op.dense_hidden, {row, 1})
                                          : tokens_of(op.routed_hidden, {row * used + slot, 1});
    Sums sums = {};
    multiply_strip(down.type, down.strip(index, expert), {0, down.tiles()}, hidden, sums);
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
  out.store(row, col, sum);
}

void launch_expand(const Expansion& op, Launcher& launcher) {
  const int64_t count = op.dense_blocks() + int64_t{op.routed_hidden.rows} * op.routed.gate.count();
  launcher.launch(
      expand,
      {blocks(count), kSwiGluWarps * kWarp, GlobalTokens::shared_bytes(kSwiGluWarps, op.x.rows)},
      op);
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
  launcher.launch(project,
                  {blocks(strips * ceil_div(op.x.rows, kMatvecTokens)), kLinearWarps * kWarp,
                   GlobalTokens::shared_bytes(kLinearWarps, op.x.rows)},
                  op.x, projections);
}

void matvec_swiglu(const Tensor& x, const SwiGlu<Weight>& weights, const Tensor& hidden,
                   Launcher& launcher) {
  launch_expand({.x = x, .dense = strips_of(weights), .dense_hidden = hidden}, launcher);
}

void matvec(const Experts& op, Launcher& launcher) {
  const int rows = op.x.rows;
  const Expansion expansion{
      .x = op.x,
      .dense = strips_of(op.shared),
      .dense_hidden = workspace_tensor(launcher, DType::kBF16, rows, op.shared.gate.rows),
      .ids = op.ids,
      .routed = strips_of(op.routed),
      .routed_hidden =
          workspace_tensor(launcher, DType::kBF16, rows * op.ids.cols, op.routed.gate.rows)};
  launch_expand(expansion, launcher);

  const int warps = std::min(op.ids.cols + 1, kMaxMixtureWarps);
  launcher.launch(contract,
                  {blocks(int64_t{rows} * expansion.dense.down.count()), warps * kWarp,
                   GlobalTokens::shared_bytes(warps, 1)},
                  expansion, op.weights, op.shared_logit, op.out);
}

}  // namespace godwit::cuda
