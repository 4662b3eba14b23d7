// The enumerations that the kernels and the engine share.
#pragma once

#include <cstdint>

namespace godwit {

enum class DType : uint8_t { kF32, kF16, kBF16, kI32, kI64, kU8, kBool };

constexpr int element_bytes(DType type) {
  if (type == DType::kF16 || type == DType::kBF16) return 2;
  if (type == DType::kU8 || type == DType::kBool) return 1;
  return type == DType::kI64 ? 8 : 4;
}

/// How weights are stored. Every device reads all of them.
enum class WeightType : uint8_t {
  // With ggml's block layouts.
  kF32,
  kF16,
  kBF16,
  kQ8_0,
  kQ4_0,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIQ4_NL,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ2_0,
  kQ2_K,
  kQ3_K,
  kIQ4_XS,
  kIQ1_S,
  kIQ1_M,
  kIQ2_XXS,
  kIQ2_XS,
  kIQ2_S,
  kIQ3_XXS,
  kIQ3_S,
  kMXFP4,
  // From safetensors checkpoints. Where those keep scales in other tensors, a block joins them.
  kF8_E4M3,  ///< a byte for each weight, with no scale
  kFP8,      ///< 128 weights: an f32 scale, then E4M3 bytes
  kNVFP4,    ///< 128 weights: an f32 scale, an E4M3 scale for each 16, then E2M1 nibbles, low first
};

/// kFast lets a kernel round activations to 16 or 8 bits. kF32 does not.
enum class Precision : uint8_t { kFast, kF32 };

/// Picks an op's schedule. A row's result depends on its phase, never on the other rows of a call,
/// nor on where a prefill was cut as long as its start and cuts fall on multiples of 64 positions.
enum class Phase : uint8_t { kDecode, kPrefill };

}  // namespace godwit
