#include <fmt/core.h>

#include <cmath>
#include <set>

#include "backends/suite.h"

namespace godwit::test {
namespace {

using Types = SwiGlu<WeightType>;

constexpr const char* kTooSlow = "an emulated GPU runs real widths in f32 alone";

struct Matrix {
  WeightType type;
  int rows;
  bool f32_output = false;
};

Case linear(int cols, const std::vector<Matrix>& matrices, Distribution distribution = normal) {
  return [=](Rig& rig) {
    Linear op{rig.arithmetic(), rig.input(cols, distribution)};
    for (size_t i = 0; const auto& [type, rows, f32_output] : matrices) {
      const std::string name = fmt::format("out {} ({} x {})", i, type_name(type), rows);
      const Tensor out = rig.scratch(f32_output ? DType::kF32 : rig.activation(), rows);
      op.projections[i++] = {rig.weight(type, rows, cols), rig.watch(name, out, kOneProduct)};
    }
    return std::vector<Op>{op};
  };
}

SwiGlu<Weight> swiglu(Rig& rig, Types types, int hidden, int width) {
  return {rig.weight(types.gate, width, hidden), rig.weight(types.up, width, hidden),
          rig.weight(types.down, hidden, width)};
}

Case feed_forward(Types types, int hidden, int width, Distribution distribution = normal) {
  return [=](Rig& rig) {
    return std::vector<Op>{FeedForward{rig.arithmetic(), rig.input(hidden, distribution),
                                       swiglu(rig, types, hidden, width),
                                       rig.output("out", hidden, kTwoProducts)}};
  };
}

Case route(int experts, int used, bool renormalize, Distribution distribution) {
  return [=](Rig& rig) {
    return std::vector<Op>{Route{rig.input(DType::kF32, experts, distribution), renormalize,
                                 rig.watch("ids", rig.scratch(DType::kI32, used), kExact),
                                 rig.f32_output("weights", used, kFloat)}};
  };
}

struct Mixture {
  int hidden, width, shared_width;
  int experts, used;
  int popular = experts;  ///< rows choose among this many
};

Case experts(Mixture shape, Types routed, Types shared) {
  return [=](Rig& rig) {
    const auto [hidden, width, shared_width, count, used, popular] = shape;
    const auto limit = [&](int /*position*/) { return shape.popular; };
    return std::vector<Op>{
        Experts{rig.arithmetic(),
                rig.input(hidden),
                rig.choices(used, limit, false),
                rig.input(DType::kF32, used, [](float x) { return std::exp(x / 2) / 4; }),
                {rig.experts(routed.gate, count, width, hidden),
                 rig.experts(routed.up, count, width, hidden),
                 rig.experts(routed.down, count, hidden, width)},
                swiglu(rig, shared, hidden, shared_width),
                rig.input(DType::kF32, 1),
                rig.output("out", hidden, kTwoProducts)}};
  };
}

/// The same experts, with the ids and weights that a Route before them picks.
Case routed_experts(Mixture shape, bool renormalize, Distribution logits) {
  return [=](Rig& rig) {
    const auto first =
        std::get<Route>(route(shape.experts, shape.used, renormalize, logits)(rig)[0]);
    auto second =
        std::get<Experts>(experts(shape, {kQ4_0, kQ4_0, kQ4_0}, {kQ8_0, kQ8_0, kQ8_0})(rig)[0]);
    second.ids = first.ids;
    second.weights = first.weights;
    return std::vector<Op>{first, second};
  };
}

/// The same, after the product that gives their logits.
Case mixture_block(Mixture shape) {
  return [=](Rig& rig) {
    const std::vector<Op> ops = routed_experts(shape, true, normal)(rig);
    const auto& first = std::get<Route>(ops[0]);
    const auto& second = std::get<Experts>(ops[1]);
    const Linear router{rig.arithmetic(),
                        second.x,
                        {{rig.weight(kF32, shape.experts, shape.hidden), first.logits},
                         {rig.weight(kF32, 1, shape.hidden), second.shared_logit}}};
    return std::vector<Op>{router, first, second};
  };
}

/// The same with logits that no product gives, so that every back end chooses alike.
Case beside_a_router(Mixture shape, Distribution logits) {
  return [=](Rig& rig) {
    std::vector<Op> ops = routed_experts(shape, true, logits)(rig);
    const Linear router{
        rig.arithmetic(),
        std::get<Experts>(ops[1]).x,
        {{rig.weight(kF32, 1, shape.hidden), rig.f32_output("logit", 1, kOneProduct)}}};
    ops.insert(ops.begin(), router);
    return ops;
  };
}

Case embed(WeightType type, int cols, int streams) {
  return [=](Rig& rig) {
    return std::vector<Op>{Embed{rig.table(), rig.weight(type, Rig::kVocabulary, cols),
                                 rig.f32_output("out", streams * cols, kExact)}};
  };
}

std::string named(WeightType type, int cols) {
  return fmt::format("{}, K = {}", type_name(type), cols);
}

}  // namespace

TEST_P(Ops, Embed) {
  for (const WeightType type : formats()) {
    check_rows(named(type, 2560), {15}, embed(type, 2560, 4));
    const int narrow = std::max(block_weights(type), 24);
    check_rows(named(type, narrow), {}, embed(type, narrow, 1));
  }
}

TEST_P(Ops, LinearInEachFormat) {
  for (const WeightType type : formats()) {
    for (const int cols : {8, 32, 72, 256, 320, 640, 2560, 6144}) {
      if (cols % block_weights(type) != 0 || (is_emulated() && cols > 2560)) continue;
      check_rows(named(type, cols),
                 cols < (is_emulated() ? 300 : 1000) ? Rows{83, 12} : Rows{15, 4},
                 linear(cols, {{type, 1, true}, {type, 4}, {type, 48, true}, {type, 37}}));
    }
    check_rows(named(type, 256), {300, 16}, linear(256, {{type, 141}}));
  }
}

TEST_P(Ops, EmbedAndLinearInAllFormats) {
  for (const WeightType type : kWeightTypes) {
    check_rows(named(type, 512) + ", embed", {}, embed(type, 512, 1));
    // Embed has checked the decoder, which a GPU's products share but for these two: a float of
    // one byte, and codes that have both a minimum and short groups.
    if (is_emulated() && type != kF8_E4M3 && type != kQ2_K) continue;
    check_rows(named(type, 512), {15, 6}, linear(512, {{type, 1, true}, {type, 37}}));
  }
}

TEST_P(Ops, RowsThatEndInsideABlock) {
  for (const WeightType type : kWeightTypes) {
    if (block_weights(type) <= 32) continue;
    if (is_emulated() && type != kQ4_K && type != kQ2_K) continue;
    check_rows(named(type, 288), {9, 3}, linear(288, {{type, 37}}));
  }
  check_rows("ds4's experts", {9, 3},
             experts({256, 640, 32, 3, 2}, {kIQ2_XXS, kIQ2_XXS, kQ2_K}, {kQ8_0, kQ8_0, kQ8_0}));
  if (is_emulated()) return;
  check_rows("grids, which have no zero to pad with", {9, 3},
             experts({288, 96, 32, 3, 2}, {kIQ2_XS, kIQ2_XS, kIQ3_S}, {kQ8_0, kQ8_0, kQ8_0}));
}

TEST_P(Ops, LinearWithMixedFormats) {
  check_rows("five", {300, 16},
             linear(512, {{kQ4_K, 130}, {kF32, 3, true}, {kQ6_K, 64}, {kBF16, 17}, {kQ8_0, 1}}));
  check_rows("four", {}, linear(256, {{kQ5_K, 9}, {kIQ4_NL, 33}, {kF16, 5}, {kQ4_0, 16, true}}));
}

TEST_P(Ops, LinearAtRealWidths) {
  if (is_emulated() && GetParam().precision == Precision::kFast) GTEST_SKIP() << kTooSlow;
  check_rows("delta net", costly(2),
             linear(2560, {{kF32, 48, true}, {kBF16, 48, true}, {kQ8_0, 10240}, {kQ4_K, 6144}}));
  check_rows("output", costly(2), linear(6144, {{kQ8_0, 2560}}));
  check_rows("router", costly(5), linear(2560, {{kBF16, 512, true}, {kF32, 1, true}}));
  check_rows("head", {4, 2}, linear(32, {{kQ8_0, 248320, true}}));
}

TEST_P(Ops, LinearOfExtremeInputs) {
  const std::vector<Matrix> matrices = {{kQ8_0, 40}, {kQ4_K, 40}, {kF16, 40}};
  check_rows("zero", {9}, linear(256, matrices, zero));
  check_rows("tiny", {9}, linear(256, matrices, [](float x) { return x * 1e-20f; }));
  check_rows("huge", {9}, linear(256, matrices, [](float x) { return x * 1e20f; }));
  check_rows("NaN in some rows", {},
             linear(256, matrices, [](float x) { return x > 2.9f ? NAN : x; }));
}

TEST_P(Ops, FeedForward) {
  for (const WeightType type : formats()) {
    check_rows(named(type, 256), {15, 8}, feed_forward({type, type, type}, 256, 512));
  }
  check_rows("mixed", {300, 16}, feed_forward({kQ4_K, kBF16, kIQ4_NL}, 256, 96));
  check_rows("odd", {}, feed_forward({kF32, kF16, kBF16}, 72, 40));
  check_rows("past the range of f16", {9},
             feed_forward({kQ8_0, kQ8_0, kQ8_0}, 256, 256, [](float x) { return x * 1000; }));
}

TEST_P(Ops, Route) {
  for (const bool renormalize : {true, false}) {
    for (const auto& [count, used] : {std::pair(512, 10), {1024, 32}, {60, 4}, {7, 7}, {3, 1}}) {
      check_rows(fmt::format("{} of {}, renormalize {}", used, count, renormalize), {},
                 route(count, used, renormalize, [](float x) { return 3 * x; }));
    }
  }
  check_rows("ties", {300}, route(512, 10, true, [](float x) { return std::floor(x + 9); }));
  check_rows("all equal", {9}, route(512, 10, false, zero));
  check_rows("far apart", {9}, route(512, 10, false, [](float x) { return x * 1000; }));
}

TEST_P(Ops, RouteOfNanLogitsPicksDistinctExperts) {
  constexpr int kExperts = 512;
  constexpr int kUsed = 10;
  for (const Distribution distribution : std::initializer_list<Distribution>{
           [](float) { return NAN; }, [](float) { return -INFINITY; },
           [](float) { return bits_as<float>(~0u); }, [](float x) { return x > 2.5f ? NAN : x; }}) {
    const Observations found =
        observe({{GetParam().phase, {{0, 0, 9}}}}, route(kExperts, kUsed, true, distribution));
    for (const auto& [place, row] : found.at("ids").rows) {
      const auto* first = reinterpret_cast<const uint32_t*>(row.data());
      const std::set<uint32_t> ids(first, first + kUsed);
      ASSERT_EQ(ids.size(), kUsed);
      ASSERT_LT(*ids.rbegin(), kExperts);
    }
  }
}

TEST_P(Ops, ExpertsInEachFormat) {
  for (const WeightType type : formats()) {
    const Types types{type, type, type};
    check_rows(named(type, 256), {15, 4}, experts({256, 256, 256, 7, 2}, types, types));
  }
}

TEST_P(Ops, ExpertsWithMixedFormats) {
  // In decoding, each choice is a product of its own.
  const bool is_slow = is_emulated() && GetParam().phase == Phase::kDecode;
  const auto rows = [is_slow](int many) { return Rows{is_slow ? 19 : many, 16}; };
  check_rows("10 of 512", rows(300),
             experts({64, 32, 96, 512, 10}, {kQ4_0, kQ8_0, kIQ4_NL}, {kBF16, kQ8_0, kF16}));
  check_rows("every row on the same experts", rows(300),
             experts({256, 64, 32, 16, 3, 3}, {kQ5_K, kQ6_K, kBF16}, {kQ4_K, kF32, kQ4_0}));
  check_rows("a long prompt", rows(1100),
             experts({32, 32, 32, 6, 2}, {kQ8_0, kQ8_0, kQ4_0}, {kQ8_0, kQ8_0, kQ4_0}));
  check_rows("odd", {}, experts({72, 40, 24, 5, 1}, {kF16, kBF16, kF32}, {kF32, kF16, kBF16}));
}

TEST_P(Ops, RouteThenExperts) {
  check_rows("10 of 512", {83, 12}, routed_experts({64, 32, 96, 512, 10}, true, normal));
  check_rows("32 of 40", {15, 4}, routed_experts({64, 96, 32, 40, 32}, false, normal));
  check_rows("all equal", {15, 4}, routed_experts({32, 32, 32, 300, 3}, true, zero));
}

TEST_P(Ops, LinearThenRouteThenExperts) {
  if (GetParam().phase == Phase::kPrefill) GTEST_SKIP() << "only decoding fuses them";
  GODWIT_EMULATE_ONE_PRECISION();
  constexpr Mixture kMany{64, 32, 96, 512, 10};
  check_rows("10 of 512", {15, 4}, beside_a_router(kMany, normal));
  check_rows("ties", {5}, beside_a_router(kMany, [](float x) { return std::floor(x + 9); }));
  check_rows("32 of 40", {5, 2}, beside_a_router({64, 96, 32, 40, 32}, normal));
  check_rows("real", costly(2), beside_a_router({2560, 640, 640, 512, 10}, normal));
  const Schedule steps = {{Phase::kDecode, {{0, 0, 1}}}, {Phase::kDecode, {{0, 1, 3}}}};
  check_fusion("logits of its own", steps, mixture_block(kMany));
}

TEST_P(Ops, ExpertsAtRealWidths) {
  if (is_emulated() && GetParam().precision == Precision::kFast) GTEST_SKIP() << kTooSlow;
  check_rows("10 of 512", costly(2),
             experts({2560, 640, 640, 512, 10}, {kQ4_K, kQ4_K, kQ4_0}, {kQ8_0, kQ8_0, kQ8_0}));
}

}  // namespace godwit::test
