#pragma once

#include <span>

#include "models/state.h"
#include "models/weights.h"

namespace godwit {

/// The forward pass of every supported architecture, recorded into a program. A step is embed(),
/// each layer(), then logits() for the rows that need them.
class Forward {
 public:
  Forward(Program& program, const Model& model, const RowTable& table);

  void embed();
  void layer(const LayerWeights& weights, const LayerState& state);
  /// embed(), then every layer.
  void trunk(std::span<const LayerState> state);
  /// f32 [count, vocabulary] for the rows whose indices are in device memory at `rows`.
  Tensor logits(const int32_t* rows, int count);

  /// f32 [rows, streams * hidden]
  const Tensor& residual() const { return residual_; }
  /// What the latest layer chose; absent in a model that has no such choice.
  const Tensor& chosen_experts() const { return expert_ids_; }
  const Tensor& chosen_blocks() const { return selection_.blocks; }

 private:
  void read_streams(const InputWeights& weights, Arithmetic arithmetic, const Tensor& residual,
                    const Tensor& out, const Tensor& inject_weights);
  void ple(const PleWeights& weights, const LayerState& state);
  void block(const GatedDeltaWeights& weights, const LayerState& state);
  void block(const AttentionWeights& weights, const LayerState& state);
  void block(const SwiGlu<Weight>& weights, const LayerState& state);
  void block(const MoeWeights& weights, const LayerState& state);

  Tensor activation(int64_t cols);
  Tensor f32(int64_t cols);

  Program& program_;
  const Model& model_;
  const ModelConfig& config_;
  RowTable table_;
  Arithmetic arithmetic_;

  // These outlive a block, so that a back end may fuse its end with the next one's start.
  Tensor residual_;
  Tensor block_in_, block_out_;
  Tensor mixer_inject_, mlp_inject_;
  Tensor expert_ids_, expert_weights_;
  Selection selection_;
};

}  // namespace godwit
