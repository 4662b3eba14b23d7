#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/memory_plan.h"
#include "engine/offload/offload.h"

namespace godwit {

/// Owns an engine's device memory, and the compiled steps that run over it.
class StepRunner {
 public:
  static constexpr size_t kMaxCompiledSteps = 64;

  StepRunner(Backend& backend, const Model& model, const MemoryPlan& plan);

  Backend& backend() const { return backend_; }
  const StepMemory& memory() const { return memory_; }
  /// Counts the first two runs of each step, which compile it and so say little about its speed.
  int64_t cold_runs() const { return cold_runs_; }

  /// Null without a cache of experts.
  ExpertTraffic* expert_traffic() const { return offload_ ? &offload_->traffic() : nullptr; }
  /// See Offload::impose_skew. There must be a cache of experts.
  void impose_skew();
  /// Does now what the next decode step would begin with: gives the cache of experts back what
  /// prefill borrowed. No pass may be due over the latest step's rows.
  void refill_experts();

  /// Where the host describes the next step.
  StepInputs inputs(const StepShape& shape) { return {shape, Arena(host_inputs_.data())}; }
  void upload_inputs(const StepShape& shape);
  /// Uploads the inputs and queues the step. Returns where its logits will be.
  Tensor run(const StepShape& shape);
  /// Waits for all that is queued. Returns the first tokens drawn, valid until the next wait.
  std::span<const int32_t> wait(int tokens = 0);

  /// Whether a step can be queued before the host has the tokens of the one before.
  bool can_follow() const { return relayed_ != nullptr; }
  /// As run(), after a step that drew a token for each of this one's rows. Those replace the rows'
  /// own if `takes_drawn`.
  Tensor follow(const StepShape& shape, bool takes_drawn);
  /// Waits for the steps that have been followed since the last call, and returns their tokens.
  std::span<const int32_t> wait_for_followed();

  /// For running a step in parts, or changed.
  Program record(const StepShape& shape) const { return record_step(shape).program; }
  /// For some of the ops of such a program.
  std::unique_ptr<Executable> compile(const Program& program, std::span<const Op> ops) const;

 private:
  struct CompiledStep {
    StepShape shape;
    std::unique_ptr<Executable> executable;
    Tensor logits;
    int64_t runs = 0;
  };

  StepRunner(Backend& backend, const Model& model, const MemoryPlan& plan,
             const std::vector<std::vector<float>>& codec_tables);

  StepProgram record_step(const StepShape& shape) const;
  std::span<std::byte> scratch_of(const Program& program) const;
  CompiledStep& compiled(const StepShape& shape);
  CompiledStep& ready(const StepShape& shape);

  Backend& backend_;
  Pieces lasting_;
  Buffer scratch_, workspace_;
  StepMemory memory_;
  std::unique_ptr<Offload> offload_;
  std::vector<CompiledStep> compiled_;  ///< the most recently used first
  int64_t cold_runs_ = 0;
  std::vector<std::byte> host_inputs_;
  std::vector<int32_t> fetched_;  ///< sampled tokens, then routed experts
  Buffer relayed_;
  int relayed_count_ = 0;
};

}  // namespace godwit
