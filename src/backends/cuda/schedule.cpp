#include "backends/cuda/schedule.h"

#include "backends/cuda/codec_fusions.h"
#include "backends/cuda/kernels.h"

namespace godwit::cuda {
namespace {

template <class T>
const T* op_at(std::span<const Op> ops, size_t index) {
  return index < ops.size() ? std::get_if<T>(&ops[index]) : nullptr;
}

// Each fusion queues some ops from the front and returns how many, or returns 0.

size_t fuse_update_into_read(std::span<const Op> ops, Launcher& launcher) {
  const auto* update = op_at<Accumulate>(ops, 0);
  if (!update) return 0;
  const auto reads_update = [&](const Tensor& residual, const Tensor& out) {
    return residual.data == update->residual.data && out.cols == update->update.cols &&
           out.data != update->update.data;
  };
  if (const auto* norm = op_at<Norm>(ops, 1); norm && reads_update(norm->x, norm->out)) {
    run(*norm, launcher, *update);
    return 2;
  }
  const auto* mix = op_at<MixStreams>(ops, 1);
  if (!mix || !reads_update(mix->residual, mix->out)) return 0;
  if (mix->inject && mix->inject_weights.data == update->weights.data) return 0;
  run(*mix, launcher, *update);
  return 2;
}

size_t fuse_delta_block(std::span<const Op> ops, Launcher& launcher) {
  const auto* conv = op_at<Conv>(ops, 0);
  const auto* delta = op_at<GatedDelta>(ops, 1);
  const auto* norm = op_at<GatedNorm>(ops, 2);
  if (!conv || !delta || !norm) return 0;
  const bool chained = conv->out.data == delta->qkv.data && delta->out.data == norm->x.data &&
                       norm->head_dim == delta->heads.value_dim;
  if (!chained) return 0;
  run_delta_block(*conv, *delta, *norm, launcher);
  return 3;
}

size_t fuse_preparations(std::span<const Op> ops, Launcher& launcher) {
  const auto* attention = op_at<PrepareAttention>(ops, 0);
  const auto* index = op_at<PrepareIndex>(ops, 1);
  const auto* enter = op_at<EnterCodec>(ops, index ? 2 : 1);
  if (attention && enter && !attention->paged && attention->q_out.data == enter->q.data &&
      attention->keys.data == enter->k.data && attention->values.data == enter->v.data) {
    prepare_and_enter(*attention, index ? *index : PrepareIndex{}, *enter, launcher);
    return index ? 3 : 2;
  }
  if (!attention || !index) return 0;
  prepare_heads(*attention, *index, launcher);
  return 2;
}

size_t fuse_leaving_codec(std::span<const Op> ops, Launcher& launcher) {
  const auto* attention = op_at<Attention>(ops, 0);
  const auto* leave = op_at<LeaveCodec>(ops, 1);
  if (!attention || !leave || !attention->keys.format || attention->gate) return 0;
  if (attention->out.data != leave->out.data) return 0;
  attend_and_leave(*attention, *leave, launcher);
  return 2;
}

size_t fuse_routing(std::span<const Op> ops, Launcher& launcher) {
  const auto* route = op_at<Route>(ops, 0);
  const auto* experts = op_at<Experts>(ops, 1);
  if (!route || !experts || experts->arithmetic.phase != Phase::kDecode) return 0;
  const bool chained = route->ids.data == experts->ids.data &&
                       route->weights.data == experts->weights.data &&
                       route->logits.cols == experts->routed.gate.count;
  if (!chained || experts->arithmetic.precision != Precision::kFast) return 0;
  // Each block routes its row again, which pays only while a launch costs more.
  constexpr int kMaxRows = 8;
  if (route->ids.rows > kMaxRows) return 0;
  route_and_mix_experts(*route, *experts, launcher);
  return 2;
}

size_t queue_alone(std::span<const Op> ops, Launcher& launcher) {
  std::visit([&](const auto& op) { run(op, launcher); }, ops.front());
  return 1;
}

}  // namespace

template <>
void queue_op(const Op& op, Launcher& launcher) {
  queue_alone({&op, 1}, launcher);
}

void queue_program(std::span<const Op> ops, Launcher& launcher) {
  while (!ops.empty()) {
    launcher.workspace().rewind(0);
    for (const auto queue : {fuse_update_into_read, fuse_delta_block, fuse_preparations,
                             fuse_leaving_codec, fuse_routing, queue_alone}) {
      if (const size_t taken = queue(ops, launcher)) {
        ops = ops.subspan(taken);
        break;
      }
    }
  }
}

}  // namespace godwit::cuda
