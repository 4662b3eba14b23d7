#include "backends/observations.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace godwit::test {
namespace {

constexpr double kWorstToTypical = 6;
/// Fewer values than this say little about their typical size or error.
constexpr size_t kFairRow = 32;
constexpr int64_t kFairSample = 512;

std::vector<double> values_of(const std::vector<std::byte>& row, DType type) {
  std::vector<double> values(row.size() / element_bytes(type));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = type == DType::kI32 ? double(reinterpret_cast<const int32_t*>(row.data())[i])
                                    : double(load_element(row.data(), type, int64_t(i)));
  }
  return values;
}

/// Short rows count as size 1, which is what the cases scale their inputs and weights for.
double typical_size(const std::vector<double>& row) {
  if (row.size() < kFairRow) return 1;
  double squares = 0;
  for (const double value : row) squares += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squares / double(row.size()));
}

double relative_error(double found, double expected, double typical) {
  if (found == expected || (std::isnan(found) && std::isnan(expected))) return 0;
  const double error = std::abs(found - expected) / std::max(typical, std::abs(expected));
  return std::isnan(error) ? INFINITY : error;
}

/// The smallest noise may tip a 16-bit result over to its neighbour.
double rounding_noise(DType type) {
  if (type == DType::kBF16) return 0x1p-9;
  return type == DType::kF16 ? 0x1p-12 : 0;
}

std::string compare(const std::string& name, const Observed& found, const Observed& expected,
                    double noise) {
  if (noise > 0) noise = std::hypot(noise, rounding_noise(found.type));
  int64_t count = 0;
  int64_t wrong = 0;
  double squares = 0;
  double worst = 0;
  std::string place;
  for (const auto& [key, expected_row] : expected.rows) {
    const auto found_row = found.rows.find(key);
    if (found_row == found.rows.end()) continue;
    count += std::ssize(expected_row) / element_bytes(expected.type);
    if (memcmp(found_row->second.data(), expected_row.data(), expected_row.size()) == 0) continue;
    const std::vector<double> got = values_of(found_row->second, found.type);
    const std::vector<double> want = values_of(expected_row, expected.type);
    const double typical = typical_size(want);
    for (size_t col = 0; col < want.size(); ++col) {
      const double error = relative_error(got[col], want[col], typical);
      squares += error * error;
      wrong += error > kWorstToTypical * noise;
      if (error <= worst) continue;
      worst = error;
      place = fmt::format("sequence {} position {} column {}: {:.8g} for {:.8g}", key.first,
                          key.second, col, got[col], want[col]);
    }
  }
  if (count == 0) return fmt::format("\n  {}: no rows to compare", name);
  const double rms = std::sqrt(squares / double(count));
  if (wrong == 0 && (count < kFairSample || rms <= noise)) return {};
  return fmt::format("\n  {}: {} of {} wrong, rms error {:.2g} (bound {:.2g}); worst at {}", name,
                     wrong, count, rms, noise, place);
}

}  // namespace

std::string differences(const Observations& found, const Observations& expected,
                        Precision precision) {
  std::string report;
  for (const auto& [name, observed] : expected) {
    const double noise = precision == Precision::kF32 ? observed.noise.f32 : observed.noise.fast;
    report += compare(name, found.at(name), observed, noise);
  }
  return report;
}

std::string exact_differences(const Observations& found, const Observations& expected) {
  std::string report;
  for (const auto& [name, observed] : expected) {
    report += compare(name, found.at(name), observed, 0);
  }
  return report;
}

}  // namespace godwit::test
