// What a back end produced, and how two such records are compared.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ops/linear_ops.h"

namespace godwit::test {

/// A bound on the root mean square of an output's error, relative to the size of its row. No single
/// element may be off by more than six times the bound.
struct Noise {
  double f32 = 0;
  double fast = 0;
};

inline constexpr Noise kExact;
/// Adding up 10,240 float32 terms one by one leaves 2^-25 sqrt(10,240 / 2) = 2e-6.
inline constexpr Noise kFloat{5e-6, 5e-6};
/// Rounding normal values to int8 in blocks of 32 leaves 2.3 / 127 / sqrt(12) = 0.0053. Rounding
/// both factors to bf16 leaves less than half of that.
inline constexpr Noise kOneProduct{5e-6, 0.008};
/// A gated product passes on 1.5 times its inputs' error, and has tails that make its own rounding
/// 1.6 times as coarse: 0.012 together.
inline constexpr Noise kTwoProducts{1e-5, 0.018};

struct Observed {
  Noise noise;
  DType type = DType::kF32;
  /// By sequence and position. State is filed under sequence -1 and its index.
  std::map<std::pair<int, int>, std::vector<std::byte>> rows;
};

using Observations = std::map<std::string, Observed>;

/// One line for each output that strays further than its noise allows, over the rows that both
/// hold. NaN matches only NaN.
std::string differences(const Observations& found, const Observations& expected,
                        Precision precision);

/// The same, allowing no noise.
std::string exact_differences(const Observations& found, const Observations& expected);

}  // namespace godwit::test
