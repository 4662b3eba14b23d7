#include "ops/cost.h"

#include <algorithm>
#include <cmath>

namespace godwit {
namespace {

template <class... Tensors>
Cost moving(const Tensors&... tensors) {
  return {.bytes = static_cast<double>(((tensors ? tensors.bytes() : 0) + ...))};
}

Cost operator+(Cost a, const Cost& b) { return a += b; }

/// `matrices` of one shape are read, and `rows` rows in all are multiplied by one each.
Cost product(const MatrixShape& shape, double rows, double matrices = 1) {
  return {matrices * static_cast<double>(shape.bytes()),
          2 * rows * static_cast<double>(shape.rows * shape.cols)};
}

template <class Matrix>
Cost product(const SwiGlu<Matrix>& weights, double rows, double matrices = 1) {
  return product(weights.gate, rows, matrices) + product(weights.up, rows, matrices) +
         product(weights.down, rows, matrices);
}

double entry_bytes(const CachePlane& plane) {
  return static_cast<double>(plane.entry_bytes()) * plane.heads;
}

struct Costs {
  int depth;

  Cost operator()(const Embed& op) const { return moving(op.out); }
  Cost operator()(const Route& op) const { return moving(op.logits, op.ids, op.weights); }
  Cost operator()(const Norm& op) const { return moving(op.x, op.out); }
  Cost operator()(const GatherRows& op) const { return moving(op.out, op.out); }
  Cost operator()(const NgramEmbed& op) const { return moving(op.out); }
  Cost operator()(const Sample& op) const { return moving(op.logits); }
  // The op that follows reads the residual, and is charged for that.
  Cost operator()(const Accumulate& op) const { return moving(op.update, op.residual); }
  // These two pass their data to and from the delta rule, which is charged for it.
  Cost operator()(const Conv& /*op*/) const { return {}; }
  Cost operator()(const GatedNorm& op) const { return moving(op.gate); }

  Cost operator()(const Linear& op) const {
    Cost cost = moving(op.x);
    for (int i = 0; i < op.count(); ++i) {
      cost += product(op.projections[i].weight, op.x.rows) + moving(op.projections[i].out);
    }
    return cost;
  }

  Cost operator()(const FeedForward& op) const {
    return moving(op.x, op.out) + product(op.weights, op.x.rows);
  }

  Cost operator()(const Experts& op) const {
    const double experts = op.routed.gate.count;
    const double touched = experts * (1 - std::pow(1 - op.ids.cols / experts, op.x.rows));
    return moving(op.x, op.out) + product(op.shared, op.x.rows) +
           product(op.routed, 1.0 * op.x.rows * op.ids.cols, touched);
  }

  Cost operator()(const MixStreams& op) const {
    const int rows = op.out.rows;
    return moving(op.residual, op.out) + product(op.down, rows) + product(op.up, rows) +
           product(op.inject, rows);
  }

  Cost operator()(const GatedDelta& op) const {
    const double state = 1.0 * op.heads.value_heads * op.heads.key_dim * op.heads.value_dim;
    const int passes = op.journal ? 1 : 2;  // with a journal, few steps store the state
    return moving(op.qkv, op.out) + Cost{passes * state * sizeof(float) * op.table.run_count,
                                         6 * state * op.table.row_count};
  }

  Cost operator()(const ReplayDelta& op) const {
    return {2.0 * sizeof(float) * static_cast<double>(op.heads.state_offset(1, 0))};
  }

  Cost operator()(const NgramGate& op) const {
    return moving(op.residual, op.key, op.value, op.gated, op.normed);
  }

  Cost operator()(const PrepareAttention& op) const {
    return moving(op.q_out, op.q_out, op.k, op.v) + Cost{2 * entry_bytes(op.keys) * op.k.rows};
  }

  Cost operator()(const EnterCodec& op) const { return moving(op.q, op.q_out, op.k, op.v); }
  Cost operator()(const LeaveCodec& op) const { return moving(op.out, op.out); }

  Cost operator()(const PrepareIndex& op) const { return moving(op.q, op.k, op.q_out); }

  Cost operator()(const SelectBlocks& op) const {
    double scored = 0;
    int keys = 0;
    for (int position = depth; position < end(op.table); ++position) {
      if (!op.selection.is_sparse(position)) continue;
      keys = op.selection.complete_blocks(position);
      scored += keys;
    }
    const int runs = op.table.run_count;
    return moving(op.q, op.selection.blocks) +
           Cost{entry_bytes(op.block_keys) * keys * runs, 2 * scored * op.q.cols * runs};
  }

  Cost operator()(const Attention& op) const {
    double seen = 0;
    for (int position = depth; position < end(op.table); ++position) {
      seen += op.selection.visible_count(position);
    }
    const double entries = std::min<double>(seen, end(op.table));
    const int runs = op.table.run_count;
    return moving(op.q, op.out) +
           Cost{(entry_bytes(op.keys) + entry_bytes(op.values)) * entries * runs,
                2 * seen * (op.q.cols + op.out.cols) * runs};
  }

  int end(const RowTable& table) const { return depth + table.row_count / table.run_count; }
};

}  // namespace

Cost cost_of(const Op& op, int depth) { return std::visit(Costs{depth}, op); }

}  // namespace godwit
