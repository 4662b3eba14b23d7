#include "backends/vulkan/decoders.h"

#include <vector>

#include "formats/weight_formats.h"

namespace godwit::vulkan {
namespace {

using Codebook = std::vector<std::byte>;

/// A level's code as the shaders hold it: plus 128.
template <class F>
std::byte level(unsigned nibble) {
  return static_cast<std::byte>((nibble < 8 ? F::kLowLevels : F::kHighLevels) >> nibble % 8 * 8) ^
         std::byte{128};
}

template <class F>
Codebook make_codebook() {
  Codebook table;
  if constexpr (requires { F::kGrid; }) {
    for (const uint32_t entry : F::kGrid) {
      for (int j = 0; j < F::kEntryWeights; ++j) {
        table.push_back(level<F>(entry >> (j % 4 * 8 + j / 4 * 4) & 7));
      }
    }
  } else {
    for (unsigned pair = 0; pair < 256; ++pair) {
      table.push_back(level<F>(pair & 15));
      table.push_back(level<F>(pair >> 4));
    }
  }
  return table;
}

}  // namespace

Regrouping regrouping_of(const MatrixShape& shape) {
  if (!is_regrouped(shape.type)) return {};
  const int64_t words = packed_bytes(shape) / 4;
  need(words <= INT32_MAX, "matrices of less than 8 GB in Q8_0, Q4_0 and IQ4_NL");
  return {.words = static_cast<uint>(words),
          .row_words = static_cast<uint>(packed_row_bytes(shape) / 4),
          .row_blocks = static_cast<uint>(shape.cols / block_weights(shape.type)),
          .code_words = shape.type == WeightType::kQ8_0 ? 8u : 4u};
}

CodeGroups code_groups(WeightType type) {
  return with_format(type, []<class F>(F) -> CodeGroups {
    if constexpr (requires { F::kGroup; }) {
      return {F::kGroup, F::kHasMinimum};
    } else {
      return {};
    }
  });
}

Address codebook(WeightType type, Launcher& launcher) {
  return with_format(type, [&]<class F>(F) -> Address {
    if constexpr (requires { F::kLowLevels; }) {
      static const Codebook table = make_codebook<F>();
      return launcher.constant(table);
    } else {
      return nullptr;
    }
  });
}

}  // namespace godwit::vulkan
