#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace godwit {

/// Finds positions in an array that is kept elsewhere. Unlike `std::unordered_map` it allocates
/// once and a miss reads one cache line, which is most of what loading and merging do.
class HashIndex {
 public:
  static constexpr int32_t kNone = -1;

  /// At most `capacity` positions may be inserted.
  explicit HashIndex(size_t capacity) : slots_(std::bit_ceil(2 * capacity + 1)) {}

  /// The position that was inserted with `hash` and satisfies `matches`, or kNone.
  template <class Matches>
  int32_t find(uint64_t hash, const Matches& matches) const {
    return slots_[slot_of(hash, matches)].position;
  }

  /// Replaces the position that `find` would return, if there is one.
  template <class Matches>
  void insert(uint64_t hash, const Matches& matches, int32_t position) {
    slots_[slot_of(hash, matches)] = {.tag = tag_of(hash), .position = position};
  }

 private:
  struct Slot {
    uint32_t tag = 0;
    int32_t position = kNone;
  };

  static uint32_t tag_of(uint64_t hash) { return static_cast<uint32_t>(hash >> 32); }

  template <class Matches>
  size_t slot_of(uint64_t hash, const Matches& matches) const {
    for (size_t at = hash;; ++at) {
      at &= slots_.size() - 1;
      const Slot& slot = slots_[at];
      if (slot.position == kNone || (slot.tag == tag_of(hash) && matches(slot.position))) return at;
    }
  }

  std::vector<Slot> slots_;
};

}  // namespace godwit
