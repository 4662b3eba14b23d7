// Linear and FeedForward: which schedule runs them.
#include "backends/cuda/products.cuh"

namespace godwit::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void gate_in_place(Tensor gate, Tensor up) {
  await_inputs();
  const int row = blockIdx.x;
  for (int col = threadIdx.x; col < gate.cols; col += kThreads) {
    gate.store(row, col, silu(gate.load(row, col)) * up.load(row, col));
  }
}

void matmul(const Product& product, Launcher& launcher) {
  (product.x.type == DType::kF32 ? matmul_f32 : matmul_bf16)(product, launcher);
}

}  // namespace

void matmul_feed_forward(const Tensor& x, const SwiGlu<Strips>& weights, const Tensor& out,
                         Grouping grouping, Launcher& launcher) {
  const Tensor hidden = workspace_tensor(launcher, x.type, out.rows, weights.gate.rows);
  if (x.type == DType::kBF16 && weights.gate.type == weights.up.type) {
    matmul_bf16_swiglu({x, weights.gate, hidden, grouping}, weights.up, launcher);
  } else {
    const Tensor up = workspace_tensor(launcher, x.type, hidden.rows, hidden.cols);
    matmul({x, weights.gate, hidden, grouping}, launcher);
    matmul({x, weights.up, up, grouping}, launcher);
    launcher.launch(gate_in_place, {blocks(hidden.rows), kThreads}, hidden, up);
  }
  grouping.source_rows = nullptr;
  matmul({hidden, weights.down, out, grouping}, launcher);
}

void run(const Linear& op, Launcher& launcher) {
  if (takes_matvec(op.arithmetic)) return matvec(op, launcher);
  for (int i = 0; i < op.count(); ++i) {
    matmul({op.x, op.projections[i].weight, op.projections[i].out}, launcher);
  }
}

void run(const FeedForward& op, Launcher& launcher) {
  if (!takes_matvec(op.arithmetic)) {
    return matmul_feed_forward(op.x, strips_of(op.weights), op.out, {}, launcher);
  }
  const Tensor hidden = workspace_tensor(launcher, op.x.type, op.x.rows, op.weights.gate.rows);
  matvec_swiglu(op.x, op.weights, hidden, launcher);
  matvec(Linear{op.arithmetic, hidden, {{op.weights.down, op.out}}}, launcher);
}

}  // namespace godwit::cuda
