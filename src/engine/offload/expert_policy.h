#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace godwit {

/// Chooses which experts fill the slots that some layers share. It counts each expert's uses, with
/// decay. A copy crosses the link just as a miss does, so an expert takes another's slot only when
/// its lead is more than that one crossing and more than chance would give it.
///
/// Experts are numbered through the layers: layer * experts + id.
class ExpertPolicy {
 public:
  static constexpr int kNoSlot = -1;
  /// Experts move once in so many steps, and no more of them than one for each layer and step.
  static constexpr int kStepsPerRound = 4;

  struct Move {
    int expert, evicted, slot;
  };

  /// Starts with the first `cached` experts of each layer.
  ExpertPolicy(int layers, int experts, int cached);

  int slot_of(int expert) const { return slots_[expert]; }
  /// By slot.
  std::span<const int> occupants() const { return occupants_; }

  /// Takes note of a layer's choices in one step. Rows that share an expert use it once.
  /// Returns the ids without repeats, valid until the next call.
  std::span<const int32_t> note(int layer, std::span<const int32_t> ids);
  /// The moves to make now, valid until the next call. No expert or slot is in two of them.
  std::span<const Move> end_step();

 private:
  void choose_moves();

  int layers_, experts_;
  std::vector<float> counts_;
  std::vector<int> slots_, occupants_;
  int64_t steps_ = 0;

  std::vector<bool> seen_;
  std::vector<int32_t> used_;
  std::vector<int> risers_, fallers_;
  std::vector<Move> moves_;
};

}  // namespace godwit
