// The small vector algebra that the references are written in.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ops/row_table.h"

namespace godwit::reference {

using Vector = std::vector<double>;

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }

inline double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline Vector scaled(Vector x, double factor) {
  for (double& value : x) value *= factor;
  return x;
}

inline void add_scaled(Vector& sum, double factor, const Vector& x) {
  for (size_t i = 0; i < x.size(); ++i) sum[i] += factor * x[i];
}

inline Vector softmax(Vector x) {
  const double largest = *std::max_element(x.begin(), x.end());
  for (double& value : x) value = std::exp(value - largest);
  return scaled(x, 1 / std::accumulate(x.begin(), x.end(), 0.0));
}

inline Vector rms_norm(Vector x, const float* gain, float epsilon) {
  const double factor = 1 / std::sqrt(dot(x, x) / static_cast<double>(x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= factor * gain[i];
  return x;
}

inline Vector read(const Tensor& x, int row, int first, int count) {
  Vector values(count);
  for (int i = 0; i < count; ++i) values[i] = x.load(row, first + i);
  return values;
}

inline Vector read(const Tensor& x, int row) { return read(x, row, 0, x.cols); }

inline void write(const Tensor& out, int row, int first, const Vector& values) {
  for (const double value : values) out.store(row, first++, static_cast<float>(value));
}

inline Vector decoded(const MatrixShape& shape, const std::byte* row) {
  std::vector<float> values(shape.cols);
  decode_weights(shape.type, row, values);
  return {values.begin(), values.end()};
}

inline Vector weight_row(const Weight& weight, int64_t row) {
  return decoded(weight, static_cast<const std::byte*>(weight.data) + row * weight.row_bytes());
}

inline Vector multiply(const Weight& weight, const Vector& x) {
  Vector out(weight.rows);
  for (int64_t row = 0; row < weight.rows; ++row) out[row] = dot(weight_row(weight, row), x);
  return out;
}

/// Leaves each run's last rows of `x` in `history`.
inline void remember(const RowTable& table, const Tensor& x, const History& history) {
  for (int r = 0; r < table.row_count; ++r) {
    float* entry = history.at(table.rows[r].slot, table.rows[r].position);
    for (int col = 0; col < x.cols; ++col) entry[col] = x.load(r, col);
  }
}

}  // namespace godwit::reference
