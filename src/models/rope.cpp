// Rope frequencies, rounded step by step as transformers rounds them in float32. At position
// 262,144, one unit in the last place of a frequency moves its angle by up to 0.016 radians.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/config.h"

namespace godwit {
namespace {

/// How far YaRN interpolates each frequency: from 0 for fast ones, which keep their value, to 1.
std::vector<float> yarn_ramp(const RopeConfig& rope) {
  const RopeConfig::Yarn& yarn = *rope.yarn;
  const auto index_that_turns = [&](double turns) {
    const double period = double(yarn.original_context) / (turns * 2 * std::numbers::pi);
    return rope.dims * std::log(period) / (2 * std::log(rope.theta));
  };
  double low = index_that_turns(yarn.beta_fast);
  double high = index_that_turns(yarn.beta_slow);
  if (yarn.truncate) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, rope.dims - 1.0);
  if (low == high) high += 0.001;

  std::vector<float> ramp(rope.dims / 2);
  for (size_t i = 0; i < ramp.size(); ++i) {
    ramp[i] = std::clamp((float(i) - float(low)) / float(high - low), 0.0f, 1.0f);
  }
  return ramp;
}

}  // namespace

RopeFrequencies rope_frequencies(const RopeConfig& rope) {
  RopeFrequencies result;
  const std::vector<float> ramp = rope.yarn ? yarn_ramp(rope) : std::vector<float>();
  for (int i = 0; i < rope.dims / 2; ++i) {
    const double exponent = float(2 * i) / float(rope.dims);
    const auto period = float(std::pow(double(float(rope.theta)), exponent));
    float frequency = 1 / period;
    if (rope.yarn) {
      const float kept = 1 - ramp[i];
      const float interpolated = 1 / (float(rope.yarn->factor) * period) * (1 - kept);
      frequency *= kept;
      frequency += interpolated;
    }
    if (!rope.divisors.empty()) frequency = float(frequency / rope.divisors[i]);
    result.radians_per_position.push_back(frequency);
  }
  if (rope.yarn) {
    result.amplitude =
        float(rope.yarn->attention_factor.value_or(1 + 0.1 * std::log(rope.yarn->factor)));
  }
  return result;
}

}  // namespace godwit
