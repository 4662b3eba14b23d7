// Random weights in any format, for benchmarks and tests. Host and device draw the same bytes.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/stored_matrix.h"

namespace godwit {

/// Weights with mean zero and a standard deviation near `deviation`.
struct RandomWeights {
  uint64_t seed = 0;
  float deviation = 1;
};

namespace format {

/// Root mean square of a block's weights when `d` is 1 and its other bytes are uniform.
template <class F>
GODWIT_HOST_DEVICE constexpr float uniform_rms() {
  switch (F::kType) {
    case WeightType::kQ8_0:
      return 73.9f;
    case WeightType::kQ4_0:
      return 4.64f;
    case WeightType::kQ4_K:
      return 258;
    case WeightType::kQ5_K:
      return 527;
    case WeightType::kQ6_K:
      return 1366;
    default:
      return 67.4f;
  }
}

}  // namespace format

template <class F>
GODWIT_HOST_DEVICE typename F::Block random_block(RandomWeights random, uint64_t index) {
  using Block = typename F::Block;
  const uint64_t key = hash64(random.seed, index);
  if constexpr (F::kWeights == 1) {
    const float uniform = float(int32_t(key >> 32)) * 0x1p-31f;
    return Block(uniform * (1.7320508f * random.deviation));
  } else {
    uint64_t words[(sizeof(Block) + 7) / 8];
    for (size_t i = 0; i < sizeof(words) / 8; ++i) words[i] = hash64(key, i);
    Block block;
    memcpy(static_cast<void*>(&block), words, sizeof(Block));
    // A random sign cancels the mean of the codes.
    const float d = (key & 1 ? -random.deviation : random.deviation) / format::uniform_rms<F>();
    block.d = Half(d);
    if constexpr (F::kHasMinimum) {
      block.d_min = Half(d * (F::kType == WeightType::kQ4_K ? 7.5f : 15.5f));
    }
    return block;
  }
}

/// Writes the blocks of `shape` to `out`, block i being random_block(random, i).
void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* out, ThreadPool& pool);

StoredMatrix random_matrix(const MatrixShape& shape, RandomWeights random, ThreadPool& pool);

}  // namespace godwit
