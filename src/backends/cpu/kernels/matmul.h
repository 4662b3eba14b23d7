// Products of packed weights and activations, one panel and one tile of rows at a time.
#pragma once

#include "backends/cpu/kernels/panel.h"

GODWIT_BEGIN_KERNELS

/// Enough rows to hide the cost of unpacking weights, and few enough to stay in the L2 cache.
inline constexpr int kTileRows = 64;

/// A slice of a row, as `scale * codes`.
struct Int8Slice {
  int8_t codes[kSliceCols];
  float scale;
  float sum;           ///< of the rounded values
  float half_sums[2];  ///< the same, for each half
};

/// A product's input. Quantised weights use `slices` if there are any, and others use `values`.
struct Activations {
  float* values = nullptr;      ///< [rows, cols]
  Int8Slice* slices = nullptr;  ///< within each tile, [cols / kSliceCols, rows]
  int rows = 0;
  int cols = 0;

  /// Slices must be written and read through the same tiles.
  Activations tile(int first, int count) const {
    const int64_t offset = int64_t{first} * cols;
    return {values ? values + offset : nullptr, slices ? slices + offset / kSliceCols : nullptr,
            count, cols};
  }

  /// Sets `count` columns of a tile's row, starting at a multiple of kSliceCols.
  void set(int row, int col, const float* from, int count) const;
};

/// out[row] = the panel's 16 outputs for that row of `tile`.
void multiply(const Weight& weight, int panel, const Activations& tile, float (*out)[kPanelRows]);

/// Decodes one row of a packed matrix.
void unpack_row(const Weight& weight, int row, float* out);

GODWIT_END_KERNELS
