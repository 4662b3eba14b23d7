#include "backends/vulkan/fusions.h"
#include "backends/vulkan/kernels/cache.h"
#include "backends/vulkan/kernels/history.h"
#include "backends/vulkan/shaders/args/prepare.h"

namespace godwit::vulkan {
namespace {

constexpr int kThreads = 128;

Rotation rotation(const Rope& rope) { return {rope.frequencies, rope.pairs, rope.amplitude}; }

void prepare_index(const PrepareIndex& op, Launcher& launcher, Order order) {
  need_head_size(op.block_keys);
  const PrepareIndexArgs args{.table = mirror(op.table),
                              .queries = {mirror(op.q), mirror(op.q_out), op.q_gain},
                              .k = mirror(op.k),
                              .block_keys = mirror(op.block_keys),
                              .pending = mirror(op.pending),
                              .k_gain = op.k_gain,
                              .rope = rotation(op.rope),
                              .epsilon = op.epsilon,
                              .block_tokens = op.block_tokens};
  const int64_t heads = op.q.cols / op.k.cols + 1;
  launcher.dispatch({"prepare_index", kThreads}, op.q.rows * heads, launcher.stash(args), order);
}

}  // namespace

template <>
void queue_op(const PrepareAttention& op, Launcher& launcher) {
  need_head_size(op.keys);
  const PrepareAttentionArgs args{.table = mirror(op.table),
                                  .queries = {mirror(op.q), mirror(op.q_out), op.q_gain},
                                  .k = mirror(op.k),
                                  .v = mirror(op.v),
                                  .keys = mirror(op.keys),
                                  .values = mirror(op.values),
                                  .k_gain = op.k_gain,
                                  .rope = rotation(op.rope),
                                  .epsilon = op.epsilon,
                                  .is_paged = op.paged};
  const int64_t heads = op.q_out.cols / op.keys.dim + op.keys.heads;
  launcher.dispatch({"prepare_attention", kThreads}, op.q.rows * heads, launcher.stash(args));
}

template <>
void queue_op(const PrepareIndex& op, Launcher& launcher) {
  prepare_index(op, launcher, Order::kAfter);
}

bool can_fuse(const PrepareAttention& attention, const PrepareIndex& index) {
  const auto reads = [](const auto& op, const Tensor& tensor) {
    return op.q.data == tensor.data || op.k.data == tensor.data;
  };
  return !reads(index, attention.q_out) && !reads(attention, index.q_out) &&
         attention.v.data != index.q_out.data;
}

void queue_fused(const PrepareAttention& attention, const PrepareIndex& index, Launcher& launcher) {
  queue_op(attention, launcher);
  prepare_index(index, launcher, Order::kAlongside);
}

}  // namespace godwit::vulkan
