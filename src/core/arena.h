#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/numeric.h"

namespace godwit {

/// Hands out addresses from a block of host or device memory without touching it. An arena with no
/// block only counts: laying something out in one first tells how much to allocate.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  Arena() = default;
  explicit Arena(void* block) : base_(reinterpret_cast<uintptr_t>(block)) {}

  template <class T = std::byte>
  T* take(size_t count) {
    const uintptr_t address = base_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    peak_ = std::max(peak_, used_);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  size_t used() const { return used_; }
  size_t peak() const { return peak_; }

  /// Takes back everything handed out since used() returned `mark`.
  void rewind(size_t mark) { used_ = mark; }

 private:
  uintptr_t base_ = kAlignment;  // not null, which marks an absent tensor
  size_t used_ = 0;
  size_t peak_ = 0;
};

}  // namespace godwit
