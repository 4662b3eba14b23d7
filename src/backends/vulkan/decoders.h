// The host's side of shaders/lib/weights.glsl.
#pragma once

#include "backends/vulkan/launcher.h"
#include "backends/vulkan/shaders/args/regrouping.h"
#include "formats/stored_matrix.h"

namespace godwit::vulkan {

/// Whether packing rearranges the format. The others lie on the device as files store them.
constexpr bool is_regrouped(WeightType type) {
  return type == WeightType::kQ8_0 || type == WeightType::kQ4_0 || type == WeightType::kIQ4_NL;
}

/// What the shaders call the format once it is packed.
constexpr int packed_format(WeightType type) {
  return static_cast<int>(type) + (is_regrouped(type) ? kRegrouped : 0);
}

inline int64_t packed_row_bytes(const MatrixShape& shape) {
  const int64_t blocks = shape.cols / block_weights(shape.type);
  const int64_t spare_scales =
      is_regrouped(shape.type) ? round_up(blocks, kGroupBlocks) - blocks : 0;
  return shape.row_bytes() + 2 * spare_scales;
}

inline int64_t packed_bytes(const MatrixShape& shape) {
  return shape.rows * packed_row_bytes(shape);
}

Regrouping regrouping_of(const MatrixShape& shape);

/// How the integer codes of a format are scaled.
struct CodeGroups {
  int weights = 0;  ///< that share a scale; none in a format of floats
  bool has_minimum = false;
};

CodeGroups code_groups(WeightType type);

/// The table that the decoder of `type` looks its codes up in, or null if it has none.
Address codebook(WeightType type, Launcher& launcher);

}  // namespace godwit::vulkan
