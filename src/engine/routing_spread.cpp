#include "engine/routing_spread.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "engine/prefill.h"
#include "engine/random_tokens.h"

namespace godwit {
namespace {

struct RoutingBound {
  int rows;
  int fewest;
};
/// Uniform choices of 10 from 512 touch 38.8, 239.7 and 512.
constexpr std::array<RoutingBound, 3> kRoutingBounds = {{{4, 35}, {32, 215}, {kRoutingRows, 500}}};

/// The mean number of distinct ids in consecutive groups of `group_size`.
double mean_distinct(std::span<const int32_t> ids, size_t group_size, int experts) {
  const size_t groups = ids.size() / group_size;
  std::vector<size_t> latest_group(experts, groups);
  double distinct = 0;
  for (size_t i = 0; i < groups * group_size; ++i) {
    if (std::exchange(latest_group.at(ids[i]), i / group_size) != i / group_size) ++distinct;
  }
  return distinct / static_cast<double>(groups);
}

/// Each layer's choices for one sequence of random tokens.
std::vector<std::vector<int32_t>> trace_sequence(Engine& engine, size_t length) {
  const std::vector<int32_t> tokens = RandomTokens(engine.config().vocab_size).take(length);
  std::vector<std::vector<int32_t>> layers(engine.config().layers.size());
  engine.rewind(0, 0);
  for (size_t done = 0; done < length;) {
    const auto [phase, rows] = next_chunk(engine.capacity(), done, length - done);
    const Feed feed{.tokens = std::span(tokens).subspan(done, rows)};
    const std::vector<int32_t> ids = engine.trace_experts(phase, {&feed, 1});
    const auto each = std::ssize(ids) / std::ssize(layers);
    for (auto from = ids.begin(); std::vector<int32_t>& layer : layers) {
      layer.insert(layer.end(), from, from + each);
      from += each;
    }
    done += rows;
  }
  engine.rewind(0, 0);
  return layers;
}

}  // namespace

std::vector<ExpertsTouched> measure_routing(Engine& engine) {
  const std::optional<MoeConfig>& moe = engine.config().moe;
  if (!moe) return {};
  const int length = std::min(kRoutingRows, engine.capacity().context);
  const std::vector<std::vector<int32_t>> layers = trace_sequence(engine, length);

  std::vector<ExpertsTouched> touched;
  for (const RoutingBound& bound : kRoutingBounds) {
    if (bound.rows > length) break;
    ExpertsTouched fewest{bound.rows, moe->experts + 1.0};
    for (int layer = 0; layer < std::ssize(layers); ++layer) {
      const double experts =
          mean_distinct(layers[layer], size_t{1} * bound.rows * moe->experts_used, moe->experts);
      if (experts < fewest.experts) fewest = {bound.rows, experts, layer};
    }
    touched.push_back(fewest);
  }
  return touched;
}

bool has_routing_bounds(const ModelConfig& config) {
  return config.moe && config.moe->experts == 512 && config.moe->experts_used == 10;
}

void require_spread_routing(const ModelConfig& config, const std::vector<ExpertsTouched>& touched) {
  if (!has_routing_bounds(config)) return;
  for (const auto& [rows, experts, layer] : touched) {
    for (const RoutingBound& bound : kRoutingBounds) {
      require(rows != bound.rows || experts >= bound.fewest,
              "routing has collapsed: in layer {}, {} rows touch {:.1f} experts, fewer than {}",
              layer, rows, experts, bound.fewest);
    }
  }
}

}  // namespace godwit
