#include "engine/offload/expert_policy.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace godwit {
namespace {

/// In simulations a longer memory gains nothing on a steady skew, and loses on one that drifts.
constexpr float kHalfLifeSteps = 64;
/// A decayed count's variance is half its mean. This many standard deviations are not chance.
constexpr float kDeviations = 1.5;

bool pays_to_replace(float count, float rival) {
  return rival - count > 1 + kDeviations * std::sqrt((rival + count) / 2);
}

}  // namespace

ExpertPolicy::ExpertPolicy(int layers, int experts, int cached)
    : layers_(layers),
      experts_(experts),
      counts_(size_t{1} * layers * experts),
      slots_(counts_.size(), kNoSlot) {
  for (int slot = 0; slot < layers * cached; ++slot) {
    slots_[occupants_.emplace_back(slot % layers * experts + slot / layers)] = slot;
  }
}

std::span<const int32_t> ExpertPolicy::note(int layer, std::span<const int32_t> ids) {
  used_.clear();
  seen_.assign(experts_, false);
  for (const int32_t id : ids) {
    if (seen_.at(id)) continue;
    seen_[id] = true;
    used_.push_back(id);
    ++counts_[layer * experts_ + id];
  }
  return used_;
}

std::span<const ExpertPolicy::Move> ExpertPolicy::end_step() {
  moves_.clear();
  if (++steps_ % kStepsPerRound != 0 || occupants_.empty()) return {};
  choose_moves();
  // The floor keeps unused counts from becoming denormal, which is slow.
  const float decay = std::exp2(-kStepsPerRound / kHalfLifeSteps);
  for (float& count : counts_) count = std::max(count * decay, 1e-6f);
  return moves_;
}

void ExpertPolicy::choose_moves() {
  const auto count_of = [&](int expert) { return counts_[expert]; };
  const size_t most = std::min<size_t>(layers_ * kStepsPerRound, occupants_.size());
  fallers_.resize(most);
  std::ranges::partial_sort_copy(occupants_, fallers_, {}, count_of, count_of);

  risers_.clear();
  const float least = count_of(fallers_.front());
  for (int expert = 0; expert < std::ssize(counts_); ++expert) {
    const bool has_a_chance = slots_[expert] == kNoSlot && pays_to_replace(least, counts_[expert]);
    if (has_a_chance) risers_.push_back(expert);
  }
  std::ranges::stable_sort(risers_, std::greater(), count_of);

  for (size_t i = 0; i < std::min(most, risers_.size()); ++i) {
    const Move move{risers_[i], fallers_[i], slots_[fallers_[i]]};
    if (!pays_to_replace(count_of(move.evicted), count_of(move.expert))) break;
    slots_[move.expert] = std::exchange(slots_[move.evicted], kNoSlot);
    occupants_[move.slot] = move.expert;
    moves_.push_back(move);
  }
}

}  // namespace godwit
