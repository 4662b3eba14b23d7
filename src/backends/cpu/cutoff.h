#pragma once

#include <array>
#include <cstdint>

namespace godwit::cpu {

struct Cutoff {
  uint32_t key = 0;
  double weight_above = 0;  ///< of the items with larger keys
};

/// The largest key such that the items at or above it weigh at least `target`, which is positive.
/// Finds it a digit at a time, from a histogram of the items that match the digits so far.
template <class Key, class Weight>
Cutoff find_cutoff(int count, const Key& key_of, const Weight& weight_of, double target) {
  constexpr uint32_t kDigits = 1 << 11;
  Cutoff cutoff;
  uint32_t known = 0;
  for (const int shift : {22, 11, 0}) {
    std::array<double, kDigits> histogram{};
    for (int i = 0; i < count; ++i) {
      const uint32_t key = key_of(i);
      if ((key & known) == cutoff.key) histogram[(key >> shift) % kDigits] += weight_of(i);
    }
    uint32_t digit = kDigits - 1;
    while (digit > 0 && cutoff.weight_above + histogram[digit] < target) {
      cutoff.weight_above += histogram[digit--];
    }
    cutoff.key |= digit << shift;
    known = ~0u << shift;
  }
  return cutoff;
}

}  // namespace godwit::cpu
