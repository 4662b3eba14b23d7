#include <vector>

#include "backends/vulkan/decoders.h"
#include "backends/vulkan/kernels/products.h"
#include "ops/standalone_ops.h"

namespace godwit::vulkan {

template <>
void queue_op(const Embed& op, Launcher& launcher) {
  const auto cols = static_cast<int>(op.weight.cols);
  launcher.dispatch({"embed", kMaxThreads, {packed_format(op.weight.type)}},
                    int64_t{op.out.rows} * ceil_div(cols, kMaxThreads),
                    EmbedArgs{mirror(op.table), mirror(op.weight, launcher), mirror(op.out), cols});
}

template <>
void queue_op(const Pack& op, Launcher& launcher) {
  if (const Regrouping regrouping = regrouping_of(op.shape); regrouping.words > 0) {
    launcher.dispatch({"regroup", kMaxThreads}, ceil_div(int64_t{regrouping.words}, kMaxThreads),
                      RegroupArgs{op.stored, op.packed, regrouping});
    return;
  }
  launcher.dispatch({"pack", kMaxThreads}, ceil_div(op.shape.bytes(), 8 * kMaxThreads),
                    PackArgs{op.stored, op.packed, op.shape.bytes()});
}

template <>
void queue_op(const Linear& op, Launcher& launcher) {
  Products products(launcher, op.arithmetic);
  const std::span projections(op.projections, op.count());
  if (op.arithmetic.phase == Phase::kDecode) {
    for (const auto& [weight, out] : projections) products.matvec(weight, {}, op.x, out);
    return;
  }
  std::vector<Factor> factors;
  for (const auto& projection : projections) factors.emplace_back(projection.weight);
  const Operands x = products.operands({.x = op.x}, factors);
  products.next_stage();
  for (const auto& [weight, out] : projections) products.matmul(weight, x, out);
}

template <>
void queue_op(const FeedForward& op, Launcher& launcher) {
  Products products(launcher, op.arithmetic);
  const auto& [gate, up, down] = op.weights;
  if (op.arithmetic.phase == Phase::kDecode) {
    const Tensor hidden = products.scratch(DType::kF32, op.x.rows, gate.rows);
    products.matvec(gate, up, op.x, hidden);
    products.next_stage();
    products.matvec(down, {}, hidden, op.out);
    return;
  }
  const Tensor gates = products.scratch(products.carried(), op.x.rows, gate.rows);
  const Tensor ups = products.scratch(products.carried(), op.x.rows, up.rows);
  const Operands x = products.operands({.x = op.x}, {gate, up});
  products.next_stage();
  products.matmul(gate, x, gates);
  products.matmul(up, x, ups);
  products.next_stage();
  const Operands hidden = products.operands({kGated, gates, ups}, {down});
  products.next_stage();
  products.matmul(down, hidden, op.out);
}

}  // namespace godwit::vulkan
