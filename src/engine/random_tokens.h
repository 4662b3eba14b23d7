#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "core/numeric.h"

namespace godwit {

/// Deals token ids like cards: none comes twice until all have come. Every deck deals alike.
class RandomTokens {
 public:
  explicit RandomTokens(int vocabulary) : deck_(vocabulary) {
    std::iota(deck_.begin(), deck_.end(), 0);
  }

  std::vector<int32_t> take(size_t count) {
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) {
      const size_t top = dealt_ % deck_.size();
      std::swap(deck_[top], deck_[top + hash64(0, dealt_++) % (deck_.size() - top)]);
      token = deck_[top];
    }
    return tokens;
  }

 private:
  std::vector<int32_t> deck_;
  size_t dealt_ = 0;
};

}  // namespace godwit
