#include "ops/reference.h"
#include "ops/reference/vectors.h"

namespace godwit::reference {
namespace {

Vector swiglu(const SwiGlu<Weight>& weights, const Vector& x) {
  const Vector gate = multiply(weights.gate, x);
  Vector hidden = multiply(weights.up, x);
  for (size_t i = 0; i < hidden.size(); ++i) hidden[i] *= silu(gate[i]);
  return multiply(weights.down, hidden);
}

Weight expert(const ExpertWeights& weights, int id) {
  return {{weights.type, weights.rows, weights.cols}, weights.table[id]};
}

}  // namespace

void run(const Embed& op) {
  for (int r = 0; r < op.out.rows; ++r) {
    const Vector row = weight_row(op.weight, op.table.rows[r].token);
    for (int col = 0; col < op.out.cols; col += static_cast<int>(row.size())) {
      write(op.out, r, col, row);
    }
  }
}

void run(const Linear& op) {
  for (int i = 0; i < op.count(); ++i) {
    const auto& [weight, out] = op.projections[i];
    for (int r = 0; r < out.rows; ++r) write(out, r, 0, multiply(weight, read(op.x, r)));
  }
}

void run(const FeedForward& op) {
  for (int r = 0; r < op.x.rows; ++r) write(op.out, r, 0, swiglu(op.weights, read(op.x, r)));
}

void run(const Route& op) {
  for (int r = 0; r < op.logits.rows; ++r) {
    const float* logits = op.logits.row<float>(r);
    std::vector<int32_t> order(op.logits.cols);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [logits](int a, int b) {
      return ordered_bits(logits[a]) > ordered_bits(logits[b]);
    });
    Vector sorted(op.renormalize ? op.ids.cols : op.logits.cols);
    for (size_t i = 0; i < sorted.size(); ++i) sorted[i] = logits[order[i]];
    Vector weights = softmax(sorted);
    weights.resize(op.ids.cols);
    std::copy_n(order.begin(), op.ids.cols, op.ids.row<int32_t>(r));
    write(op.weights, r, 0, weights);
  }
}

void run(const Experts& op) {
  const auto& [gate, up, down] = op.routed;
  for (int r = 0; r < op.x.rows; ++r) {
    const Vector x = read(op.x, r);
    Vector sum(x.size());
    for (int i = 0; i < op.ids.cols; ++i) {
      const int id = op.ids.row<int32_t>(r)[i];
      add_scaled(sum, op.weights.load(r, i),
                 swiglu({expert(gate, id), expert(up, id), expert(down, id)}, x));
    }
    add_scaled(sum, sigmoid(op.shared_logit.load(r, 0)), swiglu(op.shared, x));
    write(op.out, r, 0, sum);
  }
}

}  // namespace godwit::reference
