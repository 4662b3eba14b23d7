#include "backends/vulkan/random_weights.h"

#include <optional>

#include "backends/vulkan/decoders.h"
#include "backends/vulkan/shaders/args/random_weights.h"
#include "formats/weight_formats.h"

namespace godwit::vulkan {
namespace {

template <class F>
std::optional<RandomWeightsArgs> recipe(float deviation) {
  using Block = typename F::Block;
  RandomWeightsArgs args{.block_size = sizeof(Block) / 2, .float_type = -1, .minimum_place = -1};
  if constexpr (F::kType <= WeightType::kBF16) {
    args.float_type = static_cast<int>(F::kType);
    args.spread = 1.7320508f * deviation;
    return args;
  } else if constexpr (requires(Block block) { block.d.bits; }) {
    constexpr format::UniformBlock kUniform = format::uniform_block(F::kType);
    const float unit = deviation / kUniform.rms;
    args.unit_place = offsetof(Block, d) / 2;
    args.unit = Half(unit).bits;
    if constexpr (F::kHasMinimum) {
      constexpr bool kIsOrigin = requires(Block block) { block.origin; };
      args.minimum_place = args.unit_place + 1;
      args.minimum = Half(unit * (kIsOrigin ? -kUniform.centre : kUniform.centre)).bits;
    }
    return args;
  } else {
    return std::nullopt;
  }
}

}  // namespace

bool draw_weights(const MatrixShape& shape, RandomWeights random, void* to, Launcher& launcher) {
  auto args = with_format(shape.type, [&]<class F>(F) { return recipe<F>(random.deviation); });
  const int64_t size = shape.bytes() / 2;
  if (!args || size > INT32_MAX) return false;
  args->to = to;
  args->seed = random.seed;
  args->regrouping = regrouping_of(shape);
  args->size = is_regrouped(shape.type) ? args->regrouping.words : static_cast<uint>(size);
  launcher.dispatch({"random_weights", kMaxThreads}, ceil_div(int64_t{args->size}, kMaxThreads),
                    *args);
  return true;
}

}  // namespace godwit::vulkan
