// Experts. A choice is one element of `ids`. Each has its own row of every intermediate result, and
// the last stage adds a token's rows in a fixed order.
#include "backends/vulkan/fusions.h"
#include "backends/vulkan/kernels/products.h"
#include "backends/vulkan/kernels/quads.h"

namespace godwit::vulkan {
namespace {

/// The shared expert is a stage ahead of the others, as their sum needs its result. The first stage
/// does not read the choices, so `route` can make them meanwhile.
void decode(const Route* route, const Experts& op, Launcher& launcher) {
  Products products(launcher, op.arithmetic);
  const auto& [gate, up, down] = op.routed;
  const int rows = op.x.rows;
  const int used = op.ids.cols;
  const Tensor hidden = products.scratch(DType::kF32, rows * used, gate.rows);
  const Tensor shared_hidden = products.scratch(DType::kF32, rows, op.shared.gate.rows);
  const Tensor shared = products.scratch(DType::kF32, rows, op.x.cols);

  if (route) {
    queue_op(*route, launcher);
    products.join_stage();
  }
  products.matvec(op.shared.gate, op.shared.up, op.x, shared_hidden);
  products.next_stage();
  products.matvec(gate, up, op.x, hidden, op.ids);
  products.matvec(op.shared.down, {}, shared_hidden, shared);
  products.next_stage();
  const Teams::Share share{.outputs = 4, .octets = 6};
  const Teams teams(launcher.traits(), 1, down.cols, share, used);
  products.dispatch(
      teams.kernel("matvec_experts", down.type, down.type, {used}),
      int64_t{rows} * ceil_div(op.x.cols, share.outputs),
      MatvecExpertsArgs{mirror(down, launcher), mirror_f32(hidden), op.ids.data, op.weights.data,
                        shared.data, op.shared_logit.data, mirror_f32(op.out).data, rows});
}

void prefill(const Experts& op, Launcher& launcher) {
  Products products(launcher, op.arithmetic);
  Arena& workspace = launcher.workspace();
  const auto& [gate, up, down] = op.routed;
  const int rows = op.x.rows;
  const int used = op.ids.cols;
  const DType carried = products.carried();

  // The routed results are an engine's largest workspace, so they overwrite the gates and ups.
  const size_t mark = workspace.used();
  const Tensor routed = products.scratch(carried, rows * used, op.x.cols);
  const size_t end = workspace.used();
  workspace.rewind(mark);
  const Tensor gates = products.scratch(carried, rows * used, gate.rows);
  const Tensor ups = products.scratch(carried, rows * used, up.rows);
  if (workspace.used() < end) workspace.take(end - workspace.used());

  const Tensor shared_gates = products.scratch(carried, rows, op.shared.gate.rows);
  const Tensor shared_ups = products.scratch(carried, rows, op.shared.up.rows);
  const Tensor shared = products.scratch(carried, rows, op.x.cols);

  const Grouping grouping = products.group(op.ids, gate.count);
  const Operands x = products.operands({.x = op.x}, {gate, up, op.shared.gate, op.shared.up});
  products.next_stage();
  products.matmul(op.shared.gate, x, shared_gates);
  products.matmul(op.shared.up, x, shared_ups);
  products.matmul(gate, x, gates, grouping, used);
  products.matmul(up, x, ups, grouping, used);
  products.next_stage();
  const Operands hidden = products.operands({kGated, gates, ups}, {down});
  const Operands shared_hidden =
      products.operands({kGated, shared_gates, shared_ups}, {op.shared.down});
  products.next_stage();
  products.matmul(op.shared.down, shared_hidden, shared);
  products.matmul(down, hidden, routed, grouping);
  products.next_stage();
  products.for_octets("combine_experts", {op.ids.cols, int(routed.type)}, op.out,
                      CombineArgs{mirror(routed), mirror(shared), mirror(op.weights),
                                  mirror(op.out), op.shared_logit.data});
}

}  // namespace

template <>
void queue_op(const Experts& op, Launcher& launcher) {
  if (op.arithmetic.phase == Phase::kDecode) {
    decode(nullptr, op, launcher);
  } else {
    prefill(op, launcher);
  }
}

bool can_fuse(const Route& route, const Experts& experts) {
  return experts.arithmetic.phase == Phase::kDecode && route.ids.data == experts.ids.data &&
         route.weights.data == experts.weights.data;
}

void queue_fused(const Route& route, const Experts& experts, Launcher& launcher) {
  decode(&route, experts, launcher);
}

}  // namespace godwit::vulkan
