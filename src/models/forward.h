#pragma once

#include <span>

#include "models/state.h"
#include "models/weights.h"

namespace godwit {

/// The forward pass of every supported architecture, recorded into a program. A step is embed(),
/// each layer(), then logits() for the rows that need them.
class Forward {
 public:
  /// A decode step goes through the delta rule's journals, with these `positions`. A prefill needs
  /// its sequences' state to be up to date.
  Forward(Program& program, const Model& model, const RowTable& table,
          const StatePositions* positions);

  void embed();
  void layer(const LayerWeights& weights, const LayerState& state);
  /// embed(), then every layer.
  void trunk(std::span<const LayerState> state);
  /// f32 [count, vocabulary] for the rows whose indices are in device memory at `rows`.
  /// Those rows of the residual go through `kept`, if that is given.
  Tensor logits(const int32_t* rows, int count, const Tensor& kept = {});

  /// Turns to the draft head, whose row at position p holds token p + 1 and predicts token p + 2.
  /// It builds on `earlier`, what it kept at p - 1, or else on the residual that the trunk left.
  void enter_draft_head(const Tensor& earlier = {});
  /// As much of an attention layer as fills its caches.
  void cache_only(const LayerWeights& weights, const LayerState& state);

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
  struct Queries {
    Tensor projected, attention, index;
    ExactCache exact;  ///< with this step's entries, if the cache is compressed
  };
  Queries prepare(const AttentionWeights& weights, const LayerState& state);
  void block(const AttentionWeights& weights, const LayerState& state);
  void block(const SwiGlu<Weight>& weights, const LayerState& state);
  void block(const MoeWeights& weights, const LayerState& state);

  Tensor activation(int64_t cols);
  Tensor f32(int64_t cols);

  Program& program_;
  const Model& model_;
  const ModelConfig& config_;
  RowTable table_;
  const StatePositions* positions_;
  Arithmetic arithmetic_;
  const InputWeights* head_input_;

  // These outlive a block, so that a back end may fuse its end with the next one's start.
  Tensor residual_;
  Tensor block_in_, block_out_;
  Tensor mixer_inject_, mlp_inject_;
  Tensor expert_ids_, expert_weights_;
  Selection selection_;
};

/// Records a ReplayDelta for each layer that has a journal.
void replay_journals(Program& program, const ModelConfig& config, std::span<const LayerState> state,
                     const Run* run, const StatePositions* positions);

}  // namespace godwit
