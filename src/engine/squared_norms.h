#pragma once

#include <cmath>
#include <limits>

namespace godwit {

/// Of a result's difference from its reference, and of that reference.
struct SquaredNorms {
  double difference = 0;
  double reference = 0;

  /// Infinite where a value was not finite.
  double relative_error() const {
    if (difference == 0) return 0;
    const double error = std::sqrt(difference / reference);
    return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
  }
};

}  // namespace godwit
