// Where a step's inputs and the sequences' state lie on the device, and the programs over them.
// Over memory that only counts, the same code measures, which keeps the memory plan true.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/sequence_pool.h"
#include "models/forward.h"

namespace godwit {

/// What a step runs. All but the first take up what the step before left on the device.
enum class Pass : uint8_t {
  kTrunk,
  kLogits,  ///< of some of the trunk's rows, with no sampling
  kFollow,  ///< the draft head over the trunk's rows; without outputs, only into its caches
  kDraft,   ///< the draft head over its own outputs
  kReplay,  ///< no rows: brings the delta rule's state up to date for one run's slot
};

/// All that a compiled step depends on.
struct StepShape {
  Phase phase = Phase::kDecode;
  int rows = 0;
  int runs = 0;
  int outputs = 0;
  Pass pass = Pass::kTrunk;
  bool masked = false;
  bool logprobs = false;

  static StepShape of(Phase phase, std::span<const Feed> feeds);
  bool operator==(const StepShape&) const = default;
};

inline constexpr StepShape kReplayStep{.phase = Phase::kPrefill, .runs = 1, .pass = Pass::kReplay};

/// A step's inputs lie side by side, so that one copy brings them from the host to the device.
struct StepInputs {
  StepInputs(const StepShape& shape, Arena block);

  Row* rows;
  Run* runs;
  int32_t* output_rows;
  Sampler* samplers;
  StatePositions* state_positions;
  size_t bytes;
};

RowTable row_table(const StepShape& shape, const StepInputs& inputs, const int32_t* page_table,
                   int context);

/// How much an engine holds and takes on at once.
struct Capacity {
  static constexpr int kLogitRows = 32;  ///< the most outputs of Pass::kLogits

  Numerics numerics;
  int slots = 0;
  int context = 0;             ///< the longest sequence
  int pages = 0;               ///< shared by all slots
  int chunk = 0;               ///< rows in a prefill step
  int drafts = 0;              ///< the most that a sequence verifies in a step
  bool adapts_drafts = false;  ///< draft fewer, or none, when that is faster
  bool draft_head = false;
  KvOptions kv;
  int offloaded_layers = 0;   ///< see LoadOptions
  bool maps_experts = false;  ///< see LoadOptions
  int cached_experts = 0;     ///< on the device, for each of those layers on average
  bool shares_scratch =
      false;  ///< some of them lie in scratch and workspace that only prefill uses

  bool has_expert_cache() const { return cached_experts > 0 || maps_experts; }
  StateShape state_shape() const { return {slots, pages, numerics.cache, drafts, draft_head, kv}; }
  StepShape largest_step(Phase phase) const;
  /// The largest step of every phase and pass.
  std::vector<StepShape> largest_steps() const;
};

struct StepProgram {
  Program program;
  Tensor logits;  ///< absent without outputs
};

/// The device memory that outlives a step. `model` must outlive this.
class StepMemory {
 public:
  StepMemory(const Model& model, const Capacity& capacity, Pieces& memory);

  StepProgram record(const StepShape& shape, Arena scratch) const;

  std::span<const LayerState> layers() const { return state_; }
  /// See page_ranges.
  ByteRanges page(int page) const { return page_ranges(state_, page); }
  /// The state that cannot be wound back. See slot_ranges.
  ByteRanges recurrent_state(int slot) const { return slot_ranges(model_.config, state_, slot); }
  bool has_recurrent_state() const { return !recurrent_state(0).empty(); }

  int32_t* page_table() const { return page_table_; }
  uint32_t* token_counts(int slot) const;
  int32_t* sampled() const { return sampled_; }
  /// The experts that a decode step chose, [offloaded layer, padded ids]. They follow the sampled
  /// tokens in one block, so that one copy fetches both.
  int32_t* routed() const { return sampled_ + routed_offset_; }
  static size_t padded_ids(size_t ids) {
    return round_up(ids, Arena::kAlignment / sizeof(int32_t));
  }
  uint32_t* masks() const { return masks_; }
  Logprobs* logprobs() const { return logprobs_; }
  std::byte* inputs() const { return inputs_; }
  size_t input_bytes() const { return input_bytes_; }

 private:
  const Model& model_;
  Capacity capacity_;
  std::vector<LayerState> state_;
  int32_t* page_table_;
  uint32_t* token_counts_;
  size_t routed_offset_;
  int32_t* sampled_;
  uint32_t* masks_;
  Logprobs* logprobs_;
  float* kept_;  ///< the residual of the draft head's outputs
  size_t input_bytes_;
  std::byte* inputs_;
};

}  // namespace godwit
