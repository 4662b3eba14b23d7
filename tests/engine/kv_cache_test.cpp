// Whole models over each type of compressed cache.
#include <cmath>

#include "engine/calibration.h"
#include "engine/fixture.h"

namespace godwit {
namespace {

using enum KvType;
using testing::HasSubstr;

constexpr std::array kCompressed = {kQ8, kTurbo, kQjl, kK4V4, kK3V2};

class KvCache : public EngineFixture {
 protected:
  std::vector<float> logits_after(const Tokens& prompt, const PlanOptions& options, int slot = 0) {
    Engine engine = make_engine(options);
    prefill(engine, {slot, prompt});
    return decode(engine, slot, 5);
  }
};

GODWIT_ON_EACH_DEVICE(KvCache);

double distance(const std::vector<float>& found, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(found[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

// The limit is the least that the next test lets any compression lose.
TEST_P(KvCache, WithinTheWindowNothingIsLost) {
  const Tokens prompt = deck_.take(127);
  for (const ModelConfig& config : {hybrid_config(), dense_config()}) {
    load(config);
    const auto plain = logits_after(prompt, {.precision = Precision::kF32});
    for (const KvType type : kCompressed) {
      EXPECT_LT(distance(logits_after(prompt, {.precision = Precision::kF32, .kv = {type}}), plain),
                1e-4)
          << name_of(type);
    }
  }
}

// The limits are each type's own error on a vector, which logits pass on in part.
TEST_P(KvCache, LogitsStayNearThoseOfTheExactCache) {
  for (const auto& [config, length] :
       {std::pair{dense_config(), 100}, {hybrid_config(), 100}, {hybrid_config(), 3000}}) {
    load(config);
    const Tokens prompt = deck_.take(length);
    PlanOptions options{.precision = Precision::kF32, .context = length + 1};
    const auto plain = logits_after(prompt, options);
    for (const auto& [type, limit] :
         {std::pair{kQ8, 0.01}, {kK4V4, 0.09}, {kK3V2, 0.32}, {kTurbo, 0.35}, {kQjl, 0.9}}) {
      options.kv = {type, 0};
      const double found = distance(logits_after(prompt, options), plain);
      EXPECT_GT(found, limit / 100) << name_of(type);
      EXPECT_LT(found, limit) << name_of(type) << " at " << length;
    }
  }
}

TEST_P(KvCache, ResultsDependOnNeitherChunksNorSlots) {
  const Tokens prompt = deck_.take(230);
  for (const ModelConfig& config : {hybrid_config(), dense_config()}) {
    load(config);
    for (const KvOptions kv : {KvOptions{kK4V4}, {kK3V2, 20}, {kTurbo, 1}}) {
      EXPECT_EQ(logits_after(prompt, {.slots = 3, .chunk = 64, .drafts = 0, .kv = kv}, 2),
                logits_after(prompt, {.kv = kv}))
          << name_of(kv.type);
    }
  }
}

// Rounding may move a code in a later layer, so the model has one.
TEST_P(KvCache, APrefillReadsTheCacheAsDecodingDoes) {
  ModelConfig config = dense_config();
  config.layers.pop_back();
  load(config);
  const Tokens prompt = deck_.take(200);
  for (const int window : {0, 3, 128}) {
    const PlanOptions options{.precision = Precision::kF32, .kv = {kK3V2, window}};
    Engine at_once = make_engine(options);
    Engine stepwise = make_engine(options);
    prefill(at_once, {0, prompt});
    for (int row = 0; row < std::ssize(prompt); ++row) {
      ASSERT_LT(distance(logits_of(at_once, row), decode(stepwise, 0, prompt[row])), 5e-3) << row;
    }
  }
}

TEST_P(KvCache, ASnapshotBringsBackTheWindow) {
  load(dense_config());
  Engine engine = make_engine({.kv = {kK4V4, 16}});
  prefill(engine, {0, deck_.take(70)});
  const Snapshot saved = engine.snapshot(0);
  const auto logits = decode(engine, 0, 5);
  prefill(engine, {0, deck_.take(70)});
  engine.restore(0, saved);
  EXPECT_EQ(decode(engine, 0, 5), logits);
  EXPECT_EQ(engine.rewind(0, 30), 0);

  Engine windowless = make_engine({.kv = {kK4V4, 0}});
  prefill(windowless, {0, deck_.take(70)});
  EXPECT_EQ(windowless.rewind(0, 30), 30);
}

TEST_P(KvCache, ARefusalNamesTheTypeThatWouldFit) {
  const auto refusal = [&](KvType asked, KvType fitting, size_t short_by = 0) -> std::string {
    PlanOptions options{.context = 1 << 18, .chunk = 64, .drafts = 0, .kv = {fitting}};
    options.memory_limit = plan(options).total() - short_by;
    options.kv.type = asked;
    try {
      plan(options);
    } catch (const Error& error) {
      return error.what();
    }
    return "accepted";
  };
  EXPECT_THAT(refusal(kF16, kQ8), HasSubstr("it would fit with --kv q8"));
  EXPECT_THAT(refusal(kF16, kK4V4), HasSubstr("it would fit with --kv k4v4"));
  EXPECT_THAT(refusal(kK4V4, kK3V2), HasSubstr("it would fit with --kv k3v2"));
  EXPECT_THAT(refusal(kF16, kK3V2, 1), testing::EndsWith("lower --ctx"));
}

TEST_P(KvCache, OddHeadsAreRefusedByName) {
  ModelConfig config = dense_config();
  config.attention.head_dim = 96;
  load(config);
  EXPECT_THAT(
      [&] { plan({.kv = {kK4V4}}); },
      testing::ThrowsMessage<Error>(HasSubstr("--kv k4v4 needs attention heads of 32, 64")));
}

// Saved pages are read through a basis that is fitted anew. A change needs a new version in
// state_format.
TEST_P(KvCache, TheBasisIsPinned) {
  load(dense_config());
  const MemoryPlan exact = plan({.precision = Precision::kF32, .kv = {kK4V4}});
  const std::vector<float> tables = calibrate(*backend_, model_, exact.capacity).at(1);
  EXPECT_THAT(
      (std::array{tables.at(3), tables.at(70), tables.at(128), tables.at(190)}),
      testing::Pointwise(testing::FloatNear(1e-3), {1.00979f, -0.996183f, 1.00393f, 0.367893f}));
}

TEST(KvFormat, NamesTellEveryLayoutApart) {
  EXPECT_EQ(state_format({}), "f16.v1 drafts=0");
  EXPECT_EQ(state_format({.drafts = 3, .draft_head = true, .kv = {kK3V2, 64}}),
            "f16.v1 k3v2 window=64 drafts=3 head");
}

}  // namespace
}  // namespace godwit
