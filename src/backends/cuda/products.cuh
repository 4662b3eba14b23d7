// The schedules that Linear, FeedForward and Experts are built from.
#pragma once

#include "backends/cuda/packed.cuh"

namespace godwit::cuda {

inline bool takes_matvec(const Arithmetic& arithmetic) {
  return arithmetic.precision == Precision::kFast && arithmetic.phase == Phase::kDecode;
}

template <class Matrix>
SwiGlu<Strips> strips_of(const SwiGlu<Matrix>& weights) {
  return {weights.gate, weights.up, weights.down};
}

void matvec(const Linear& op, Launcher& launcher);
/// hidden = silu(gate x) * up x
void matvec_swiglu(const Tensor& x, const SwiGlu<Weight>& weights, const Tensor& hidden,
                   Launcher& launcher);
void matvec(const Experts& op, Launcher& launcher);

/// Consecutive output rows that one matrix multiplies.
struct RowGroup {
  static constexpr int kMaxRows = 128;

  int expert, first, count;
};

/// Output rows sorted by expert. Without `groups` there is one matrix, and row i reads x[i].
struct Grouping {
  const RowGroup* groups = nullptr;  ///< those not needed are empty
  int capacity = 0;
  const int32_t* source_rows = nullptr;  ///< optional: the row of x behind each output row

  int count(int rows) const { return groups ? capacity : ceil_div(rows, RowGroup::kMaxRows); }

  __device__ RowGroup group(int index, int rows) const {
    const int first = index * RowGroup::kMaxRows;
    return groups ? groups[index] : RowGroup{0, first, min(RowGroup::kMaxRows, rows - first)};
  }
  __device__ int source_row(int row) const { return source_rows ? source_rows[row] : row; }
};

/// out = x weight^T
struct Product {
  Tensor x;
  Strips weight;
  Tensor out;
  Grouping grouping;
};

void matmul_f32(const Product& product, Launcher& launcher);
void matmul_bf16(const Product& product, Launcher& launcher);
/// out = silu(x weight^T) * x up^T, for two matrices of one type.
void matmul_bf16_swiglu(const Product& product, const Strips& up, Launcher& launcher);

/// out = F(x) by matrix products, at x's precision.
void matmul_feed_forward(const Tensor& x, const SwiGlu<Strips>& weights, const Tensor& out,
                         Grouping grouping, Launcher& launcher);

}  // namespace godwit::cuda
