#pragma once

#include <cmath>
#include <cstdint>

#include "ops/row_table.h"

namespace godwit {

/// Marks, in a token's count, that the prompt holds it. The other bits count generated copies.
inline constexpr uint32_t kInPrompt = 1u << 31;

struct Sampler {
  uint64_t seed = 0;
  float temperature = 0;  ///< 0 takes the largest logit, and the lowest id among equals
  int32_t top_k = 0;      ///< 0 is off
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  ///< on prompt and generated tokens
  float presence_penalty = 0;    ///< on generated tokens
  float frequency_penalty = 0;   ///< per generated copy

  GODWIT_HOST_DEVICE bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }

  GODWIT_HOST_DEVICE float penalize(float logit, uint32_t count) const {
    if (count == 0) return logit;
    logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    const uint32_t generated = count & ~kInPrompt;
    return generated ? logit - presence_penalty - float(generated) * frequency_penalty : logit;
  }

  /// Standard Gumbel noise. The largest of logit / temperature + noise is a draw from the softmax,
  /// and depends on no order of summation.
  GODWIT_HOST_DEVICE float noise(int position, int token) const {
    const auto bits = static_cast<uint32_t>(hash64(hash64(seed, position), token) >> 32);
    const float uniform = fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    return -logf(-log1pf(-uniform));
  }
};

/// Draws the token that follows each output row: penalties, temperature, top-k, top-p, then min-p.
/// Tokens that tie at a cutoff all stay. A row with a NaN or infinite logit gives kBadLogits.
struct Sample {
  static constexpr int32_t kBadLogits = -1;

  RowTable table;
  const int32_t* rows = nullptr;      ///< [outputs], indices into `table`
  const Sampler* samplers = nullptr;  ///< [outputs]
  Tensor logits;                      ///< f32 [outputs, vocabulary]
  /// [slots, vocabulary]. Read, and updated with the draw, only for samplers with penalties, which
  /// may have one output per slot.
  uint32_t* counts = nullptr;
  int32_t* tokens = nullptr;  ///< [outputs]
};

}  // namespace godwit
