// The float32 matrix product that weights and attention share.
// Mapping:  the lanes are a panel's 16 columns. A few rows of sums stay in registers while the
//           panel streams past, and each input is broadcast.
// Roofline: multiply-adds from about four rows up; below that, reading the panel.
#pragma once

#include "backends/cpu/packing.h"
#include "backends/cpu/simd/simd.h"

GODWIT_BEGIN_KERNELS

inline constexpr int kPanelVectors = kPanelRows / kLanes;

/// Rows of 16 elements, `stride` apart.
template <class T>
struct Panel {
  T* data;
  int64_t stride = kPanelRows;
};

/// Element (row, k) is data[row * row_stride + k * step].
struct Factors {
  const float* data;
  int rows, depth;
  int64_t row_stride;
  int64_t step = 1;
};

template <int kRows, class T>
GODWIT_INLINE void add_rows(Panel<float> out, const Factors& x, int first, Panel<const T> panel) {
  Floats sums[kRows][kPanelVectors] = {};
  const float* inputs = x.data + first * x.row_stride;
  for (int k = 0; k < x.depth; ++k, inputs += x.step, panel.data += panel.stride) {
    Floats weights[kPanelVectors];
    GODWIT_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) weights[v] = load(panel.data + v * kLanes);
    GODWIT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats input = splat(inputs[r * x.row_stride]);
      GODWIT_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = fma(weights[v], input, sums[r][v]);
    }
  }
  GODWIT_UNROLL
  for (int i = 0; i < kRows * kPanelVectors; ++i) {
    float* at = out.data + (first + i / kPanelVectors) * out.stride + i % kPanelVectors * kLanes;
    store(at, load(at) + sums[i / kPanelVectors][i % kPanelVectors]);
  }
}

/// out[row] += sum over k of x(row, k) * panel[k]
template <class T>
void add_product(Panel<float> out, const Factors& x, Panel<const T> panel) {
  constexpr int kMostRows = kAccumulators / kPanelVectors;
  int row = 0;
  for (; row + kMostRows <= x.rows; row += kMostRows) add_rows<kMostRows>(out, x, row, panel);
  if constexpr (kMostRows > 4) {
    for (; row + 4 <= x.rows; row += 4) add_rows<4>(out, x, row, panel);
  }
  for (; row + 2 <= x.rows; row += 2) add_rows<2>(out, x, row, panel);
  if (row < x.rows) add_rows<1>(out, x, row, panel);
}

GODWIT_END_KERNELS
