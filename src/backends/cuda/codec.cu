// Into and out of a compressed cache's basis. This file is built without fused multiply-adds.
//
// Mapping:  a warp takes one head of one row. For our own codecs in fast precision the head stays
//           in registers, and otherwise it goes through the shared coder, in shared memory.
// Roofline: when decoding, the time is one trellis search, 32 dependent steps. In prefill, a row of
//           the hybrid models moves 29 KB on its way in and 37 KB on its way out.
#include "backends/cuda/attention.cuh"
#include "backends/cuda/encoder.cuh"
#include "ops/codec_tasks.h"

namespace godwit::cuda {
namespace {

constexpr int kWarps = 4;

struct WarpTeam {
  static constexpr int kWidth = 1;

  template <class Visit>
  __device__ void each(int count, const Visit& visit) const {
    __syncwarp();
#pragma unroll 4
    for (int i = lane_id(); i < count; i += kWarp) visit(i);
    __syncwarp();
  }

  template <class Term, class Combine>
  __device__ float reduce(int count, const Term& term, const Combine& combine) const {
    float part = 0;
#pragma unroll 4
    for (int i = lane_id(); i < count; i += kWarp) part = combine(part, term(i));
    return warp_reduce(part, combine);
  }
};

template <class Args>
__global__ void __launch_bounds__(kWarps* kWarp)
    run_tasks(const __grid_constant__ Args op, int basis_bytes) {
  __shared__ kv::Workbench benches[kWarps];
  const int tasks = tasks_per_row(op), index = blockIdx.x * kWarps + warp_id();
  if (blockIdx.x == 0) prefetch(op.codec.basis, basis_bytes);
  await_inputs();
  if (index / tasks >= op.table.row_count) return;
  run_task<WarpTeam>(op, index / tasks, index % tasks, benches[warp_id()]);
}

/// `cols` is the width of a row's keys.
template <class Args>
void launch(const Args& op, int cols, Launcher& launcher) {
  const int64_t warps = int64_t{op.table.row_count} * tasks_per_row(op);
  launcher.launch(run_tasks<Args>, {blocks(ceil_div(warps, kWarps)), kWarps * kWarp}, op,
                  kv::Basis<float>::kRows * cols * int{sizeof(float)});
}

/// For a warp per row (x) and per task of the row (y). The keys and values go first.
template <int kDim>
__global__ void __launch_bounds__(kWarps* kWarp)
    enter_codec(const __grid_constant__ EnterCodec op) {
  __shared__ typename Entrance<kDim>::Workbench benches[kWarps];
  const int r = blockIdx.x, cached = op.keys.heads;
  const int task = blockIdx.y * kWarps + uniform_warp();
  if (task >= 2 * cached + op.q.cols / kDim) return await_inputs();
  const Role role = task < cached ? Role::kKey : task < 2 * cached ? Role::kValue : Role::kQuery;
  const int head = task - (role == Role::kKey ? 0 : role == Role::kValue ? cached : 2 * cached);
  const Tensor& in = role == Role::kQuery ? op.q : role == Role::kKey ? op.k : op.v;
  const Entrance<kDim> entrance(op, r, role, head);
  await_inputs();
  entrance.take(in.row<uint16_t>(r) + head * kDim, benches[warp_id()]);
}

/// For a warp per row (x) and head (y), and one more that keeps the row's entries.
template <int kDim>
__global__ void __launch_bounds__(kWarps* kWarp)
    leave_codec(const __grid_constant__ LeaveCodec op, int heads, int group) {
  const int r = blockIdx.x, head = blockIdx.y * kWarps + warp_id();
  if (head >= heads) {
    const EntryKeeper keeper(op, r);
    await_inputs();
    if (head == heads) keeper.keep(lane_id(), kWarp);
    return;
  }
  Head<kDim> factors = restoring_factors<kDim>(op.codec, head / group);
  await_inputs();
  BFloat16* out = op.out.row<BFloat16>(r) + head * kDim;
  Head<kDim> x(out);
  if (op.gate) factors = gated(factors, op.gate, int64_t{r} * heads + head);
  x.hadamard();
  x.times(factors).store(out);
}

}  // namespace

void run(const EnterCodec& op, Launcher& launcher) {
  if (!suits_entrance(op)) return launch(op, op.k.cols, launcher);
  const Grid grid{blocks(op.table.row_count, ceil_div(tasks_per_row(op), kWarps)), kWarps * kWarp};
  with_head_size(op.keys.dim, [&]<int kDim> { launcher.launch(enter_codec<kDim>, grid, op); });
}

void run(const LeaveCodec& op, Launcher& launcher) {
  const Tensor& fresh = op.exact.keys.fresh;
  if (op.dim < 64 || fresh.type != DType::kF16 || (op.out && op.out.type != DType::kBF16)) {
    return launch(op, fresh.cols, launcher);
  }
  const int heads = op.out.cols / op.dim;
  const Grid grid{blocks(op.table.row_count, ceil_div(heads + 1, kWarps)), kWarps * kWarp};
  with_head_size(op.dim, [&]<int kDim> {
    launcher.launch(leave_codec<kDim>, grid, op, heads, op.out.cols / fresh.cols);
  });
}

}  // namespace godwit::cuda
