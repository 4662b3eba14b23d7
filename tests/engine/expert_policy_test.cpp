// Which experts are cached, with no model and no device.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "engine/offload/expert_cache.h"
#include "engine/offload/skewed_routing.h"

namespace godwit {
namespace {

/// The policy alone, on Qwen3.8-Flash-Next in UD-Q4_K_XL under 24 GiB.
class FullSizePolicy : public testing::Test {
 protected:
  static constexpr int kExperts = 512, kUsed = 10, kCached = 93;

  /// After a warm-up as long as the benchmark's.
  static ExpertTraffic simulate(const std::function<void(int, std::span<int32_t>)>& draw) {
    struct Pool {
      int layers;
      size_t bytes;
      ExpertPolicy policy{layers, kExperts, kCached};
    };
    std::array pools = {Pool{43, 3'072'000}, Pool{4, 3'584'000}, Pool{1, 3'993'600}};
    constexpr int kWarmUp = 1024, kSteps = 2048;
    ExpertTraffic traffic;
    std::array<int32_t, kUsed> ids{};
    for (int step = -kWarmUp; step < kSteps; ++step) {
      if (step == 0) traffic = {};
      for (int layer = 0; auto& [layers, bytes, policy] : pools) {
        for (int member = 0; member < layers; ++member) {
          draw(layer++, ids);
          for (const int32_t id : policy.note(member, ids)) {
            traffic.add(policy.slot_of(member * kExperts + id) != ExpertPolicy::kNoSlot, bytes);
          }
        }
        const size_t moves = policy.end_step().size();
        EXPECT_LE(moves, layers * ExpertPolicy::kStepsPerRound);
        traffic.moved_bytes += moves * bytes;
      }
    }
    fmt::print("{:.1f}% hits; for each token {} MB missed and {} MB moved\n",
               100 * traffic.hit_rate(), traffic.missed_bytes / kSteps / 1'000'000,
               traffic.moved_bytes / kSteps / 1'000'000);
    return traffic;
  }

  static ExpertTraffic simulate_skew(int tokens_per_rank) {
    SkewedRouting routing(48, kExperts, kUsed, kCached, tokens_per_rank);
    return simulate([&](int layer, std::span<int32_t> ids) { routing.draw(layer, ids); });
  }
};

TEST_F(FullSizePolicy, MovesLittleUnderUniformRouting) {
  std::array<int32_t, kExperts> deck{};
  std::iota(deck.begin(), deck.end(), 0);
  uint64_t draws = 0;
  const ExpertTraffic traffic = simulate([&](int /*layer*/, std::span<int32_t> ids) {
    for (size_t i = 0; i < ids.size(); ++i) {
      std::swap(deck[i], deck[i + hash64(1, draws++) % (kExperts - i)]);
      ids[i] = deck[i];
    }
  });
  EXPECT_NEAR(traffic.hit_rate(), 1.0 * kCached / kExperts, 0.005);
  EXPECT_LT(traffic.moved_bytes, traffic.missed_bytes / 25);
}

TEST_F(FullSizePolicy, ComesNearAnIdealCacheUnderADriftingSkew) {
  for (const int tokens_per_rank : {SkewedRouting::kSlowDrift, SkewedRouting::kSlowDrift / 4}) {
    const ExpertTraffic traffic = simulate_skew(tokens_per_rank);
    EXPECT_GT(traffic.hit_rate(), 0.8);
    EXPECT_LT(traffic.hit_rate(), SkewedRouting::kIdealHitRate);
  }
}

TEST(SkewedRouting, GivesTheLikeliestExpertsTheStatedShare) {
  SkewedRouting routing(1, 512, 10, 96, INT32_MAX);
  std::vector<int32_t> ids(size_t{10} * 10000);
  routing.draw(0, ids);
  std::vector<int> counts(512);
  for (const int32_t id : ids) ++counts.at(id);
  std::ranges::sort(counts, std::greater());
  EXPECT_NEAR(std::reduce(counts.begin(), counts.begin() + 96) / 1e5, 0.85, 0.005);
  for (auto row = ids.begin(); row != ids.end(); row += 10) {
    ASSERT_EQ(std::set(row, row + 10).size(), 10);
  }
}

}  // namespace
}  // namespace godwit
