#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/draft_head.h"
#include "engine/draft_policy.h"
#include "engine/step_runner.h"
#include "engine/trail.h"

namespace godwit {

/// A sequence's length, and its recurrent state at that length.
struct Snapshot {
  int length = 0;
  std::vector<std::byte> state;
};

/// Runs steps over the sequences in its slots. Which sequence goes in which slot, and what a step
/// holds, is up to the caller. All device memory is taken at the start.
class Engine {
 public:
  /// `backend` and `model` must outlive the engine. `name` is the model's, for errors.
  Engine(Backend& backend, const Model& model, const MemoryPlan& plan, std::string name);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const ModelConfig& config() const { return model_.config; }
  const Capacity& capacity() const { return capacity_; }
  const SequencePool& sequences() const { return sequences_; }
  /// Call settle() before changing it.
  SequencePool& sequences() { return sequences_; }
  StepRunner& runner() { return runner_; }
  /// What drafting has cost and gained so far.
  DraftPolicy& draft_policy() { return draft_policy_; }

  void require_in_vocabulary(std::span<const int32_t> tokens) const;

  /// Slots start out greedy. Penalties start afresh, from the tokens of `prompt` and `reply`.
  void set_sampler(int slot, const Sampler& sampler, std::span<const int32_t> prompt = {},
                   std::span<const int32_t> reply = {});

  /// Appends each feed to its sequence, less the drafts that were wrong, and waits for the device.
  /// Returns the tokens drawn, feed by feed, valid until the next step: one for a feed that
  /// samples, and one more for each draft that stayed. If a sequence's logits are not finite, the
  /// step empties it and throws.
  std::span<const int32_t> step(Phase phase, std::span<const Feed> feeds);
  /// The same, but such a sequence draws one Sample::kBadLogits and the others are none the worse.
  /// `meanwhile` runs while the device works, and must leave the engine alone.
  std::span<const int32_t> try_step(Phase phase, std::span<const Feed> feeds,
                                    const std::function<void()>& meanwhile = {});
  /// For each token that the latest step returned, if any of its feeds asked.
  std::span<const Logprobs> logprobs() const { return logprobs_; }
  std::string bad_logits_message() const;
  const StepShape& latest_step() const { return latest_; }

  /// Whether draft() may be called: there is a draft head, and the last thing run was a decode
  /// step.
  bool can_draft() const { return head_ && head_->can_draft(); }
  bool can_draft(int slot) const { return head_ && head_->can_draft(slot); }
  /// Tells the draft head the token that a sequence will be fed next, if not the one that it drew.
  void expect(const Lead& lead);
  /// See DraftHead::draft. Each lead's sequence must have been in the latest step.
  std::span<const int32_t> draft(std::span<const Lead> leads, int depth,
                                 std::span<float> logits = {});

  /// Fills `out` with the logits of the latest step's rows from `first_row` on. A step whose feed
  /// named its next token may have none.
  void logits(int first_row, std::span<float> out);

  /// A step that samples nothing, and returns the experts it chose: [layers, rows, used].
  std::vector<int32_t> trace_experts(Phase phase, std::span<const Feed> feeds);

  /// Keeps a sequence's first `length` tokens, or none if that would take winding recurrent state
  /// back further than the drafts of its latest step. Returns how many were kept.
  int rewind(int slot, int length);

  /// Does the work that the latest step left for later. Until the next step, pages and state may
  /// then be read, and free pages and the state of empty slots written.
  void settle();
  /// Brings a sequence's recurrent state up to date, and returns where it is. Its drafts can then
  /// no longer be taken back.
  ByteRanges state(int slot);

  Snapshot snapshot(int slot);
  /// The slot must still hold the tokens that it held at the snapshot.
  void restore(int slot, const Snapshot& snapshot);

 private:
  /// A plain step that was queued before it was asked for. Its token is not part of the
  /// sequence, and it writes over nothing that the sequence needs, so to forget it takes it back.
  struct StepAhead {
    Lead lead;
    int length = 0;  ///< of the sequence before it
  };

  void start(const StepShape& shape, std::span<const Feed> feeds);
  bool can_look_ahead(const StepShape& shape, const Feed& feed) const;
  std::span<const int32_t> look_ahead(const Feed& feed);
  StepShape checked_shape(Phase phase, std::span<const Feed> feeds) const;
  void describe(const StepShape& shape, std::span<const Feed> feeds);
  void advance_trails(std::span<const Feed> feeds, const StepInputs& inputs);
  void replay_journal(int slot);
  void upload_masks(std::span<const Feed> feeds);
  void keep_right_drafts(const Feed& feed, std::span<const int32_t> drawn);
  void count_for_penalties(int slot, int32_t token);

  const Model& model_;
  std::string name_;
  Capacity capacity_;
  StepRunner runner_;
  SequencePool sequences_;
  std::optional<DraftHead> head_;
  DraftPolicy draft_policy_;

  std::vector<Sampler> samplers_;
  std::vector<std::vector<uint32_t>>
      token_counts_;  ///< as on the device, where there are penalties
  std::vector<Trail> trails_;
  std::optional<StepAhead> ahead_;
  std::vector<int32_t> kept_;
  std::vector<Logprobs> logprobs_;
  std::vector<uint32_t> masks_;
  StepShape latest_;  ///< of the rows whose logits can be had
};

}  // namespace godwit
