// The values that each sampling setting may take, whether a model's files or its user gives them.
#pragma once

#include <cstdint>

namespace godwit {

/// Both ends are valid.
template <class Number>
struct ValidRange {
  Number least, most;
};

inline constexpr ValidRange<float> kTemperatureRange{0, 100};
inline constexpr ValidRange<int32_t> kTopKRange{0, INT32_MAX};
/// Of top-p and min-p.
inline constexpr ValidRange<float> kProbabilityRange{0, 1};
inline constexpr ValidRange<float> kRepetitionPenaltyRange{0.01f, 100};
/// Of the presence and frequency penalties.
inline constexpr ValidRange<float> kLogitPenaltyRange{-100, 100};

}  // namespace godwit
