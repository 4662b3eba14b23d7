// Routing, and the expert mixture as grouped matrix products.
#include <cub/block/block_scan.cuh>

#include "backends/cuda/products.cuh"

namespace godwit::cuda {
namespace {

constexpr int kRouteWarps = 4;

// A warp holds one row's logits in registers and draws the largest, once per expert used.
template <int kPerLane>
__global__ void route(Route op) {
  await_inputs();
  const int row = blockIdx.x * kRouteWarps + warp_id();
  if (row >= op.logits.rows) return;
  const float* logits = op.logits.row<float>(row);

  uint32_t ranks[kPerLane];  // 0 once taken, and past the last expert
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int id = i * kWarp + lane_id();
    ranks[i] = id < op.logits.cols ? max(ordered_bits(logits[id]), 1u) : 0;
  }
  int chosen = 0;
  for (int slot = 0; slot < op.ids.cols; ++slot) {
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) best = max(best, ranks[i]);
    best = __reduce_max_sync(kAllLanes, best);
    int id = Route::kMaxExperts;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) id = ranks[i] == best ? i * kWarp + lane_id() : id;
    id = __reduce_min_sync(kAllLanes, id);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) ranks[i] = i * kWarp + lane_id() == id ? 0 : ranks[i];
    if (lane_id() == slot) chosen = id;
  }

  const bool has_slot = lane_id() < op.ids.cols;
  const float logit = logits[chosen];
  const float largest = __shfl_sync(kAllLanes, logit, 0);
  const float weight = has_slot ? expf(logit - largest) : 0;
  float total = op.renormalize ? weight : 0;
  if (!op.renormalize) {
    for (int id = lane_id(); id < op.logits.cols; id += kWarp) total += expf(logits[id] - largest);
  }
  total = warp_sum(total);
  if (!has_slot) return;
  op.ids.row<int32_t>(row)[lane_id()] = chosen;
  op.weights.row<float>(row)[lane_id()] = weight / total;
}

/// The step's (row, slot) choices in order of expert. Order within an expert varies from run to
/// run, which changes no result.
struct SortedChoices {
  RowGroup* groups;
  int capacity;
  int32_t* source_rows;  ///< by sorted place
  int32_t* places;       ///< by choice
};

// One block, with a thread per expert.
__global__ void __launch_bounds__(Route::kMaxExperts) sort_choices(Tensor ids, SortedChoices out) {
  using Scan = cub::BlockScan<int, Route::kMaxExperts>;
  __shared__ Scan::TempStorage scan;
  __shared__ int cursors[Route::kMaxExperts];
  const int expert = threadIdx.x;
  const int32_t* choices = ids.row<int32_t>(0);
  const int count = ids.rows * ids.cols;
  cursors[expert] = 0;
  await_inputs();
  __syncthreads();
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(&cursors[choices[i]], 1);
  __syncthreads();

  const int rows = cursors[expert];
  int first_row, group, groups;
  Scan(scan).ExclusiveSum(rows, first_row);
  __syncthreads();
  Scan(scan).ExclusiveSum(ceil_div(rows, RowGroup::kMaxRows), group, groups);
  for (int done = 0; done < rows; done += RowGroup::kMaxRows) {
    out.groups[group++] = {expert, first_row + done, min(RowGroup::kMaxRows, rows - done)};
  }
  for (int i = groups + threadIdx.x; i < out.capacity; i += blockDim.x) out.groups[i] = {};
  cursors[expert] = first_row;
  __syncthreads();

#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int place = atomicAdd(&cursors[choices[i]], 1);
    out.source_rows[place] = i / ids.cols;
    out.places[i] = place;
  }
}

constexpr int kCombineThreads = 128;

// `op.out` holds the shared expert's output on entry.
__global__ void combine(Experts op, Tensor routed, const int32_t* places) {
  await_inputs();
  const int row = blockIdx.x;
  const int col = (blockIdx.y * kCombineThreads + threadIdx.x) * 4;
  if (col >= op.out.cols) return;
  Quad sum = {};
#pragma unroll 5
  for (int slot = 0; slot < op.ids.cols; ++slot) {
    sum.add(op.weights.row<float>(row)[slot],
            load_quad(routed, places[row * op.ids.cols + slot], col));
  }
  sum.add(sigmoid(*op.shared_logit.row<float>(row)), load_quad(op.out, row, col));
  store_quad(op.out, row, col, sum);
}

}  // namespace

void run(const Route& op, Launcher& launcher) {
  constexpr int kMost = Route::kMaxExperts / kWarp;
  launcher.launch(op.logits.cols <= Route::kMaxExperts / 2 ? route<kMost / 2> : route<kMost>,
                  {blocks(ceil_div(op.logits.rows, kRouteWarps)), kRouteWarps * kWarp}, op);
}

void run(const Experts& op, Launcher& launcher) {
  if (takes_matvec(op.arithmetic)) return matvec(op, launcher);

  Arena& workspace = launcher.workspace();
  const int choices = op.ids.rows * op.ids.cols;
  const int capacity = choices / RowGroup::kMaxRows + std::min(choices, op.routed.gate.count);
  const SortedChoices sorted{workspace.take<RowGroup>(capacity), capacity,
                             workspace.take<int32_t>(choices), workspace.take<int32_t>(choices)};
  const Tensor routed = workspace_tensor(launcher, op.x.type, choices, op.out.cols);

  launcher.launch(sort_choices, {blocks(1), Route::kMaxExperts}, op.ids, sorted);
  matmul_feed_forward(op.x, strips_of(op.routed), routed,
                      {sorted.groups, capacity, sorted.source_rows}, launcher);
  matmul_feed_forward(op.x, strips_of(op.shared), op.out, {}, launcher);
  launcher.launch(
      combine, {blocks(op.out.rows, ceil_div(op.out.cols, 4 * kCombineThreads)), kCombineThreads},
      op, routed, sorted.places);
}

}  // namespace godwit::cuda
