#include "emulation.h"
#include "engine/benchmark.h"
#include "engine/card.h"
#include "engine/layer_check.h"
#include "engine/offloading.h"
#include "engine/trained_model.h"

namespace godwit {
namespace {

constexpr bool kMapped = true;

struct Setting {
  int offloaded_layers = 0, cached_experts = 0;
  bool maps_experts = false;
  std::optional<WeightType> quantize;
  bool shares_scratch = false;
};

Setting sharing(int cached_experts) {
  return {.offloaded_layers = 4, .cached_experts = cached_experts, .shares_scratch = true};
}

/// A model and an engine with a cache of a given size, whatever the device has room for. With an
/// odd size, the embedding is on the host too.
struct Rig {
  Rig(Backend& backend, const Checkpoint& checkpoint, Setting setting, PlanOptions options = {})
      : model(load_model(checkpoint, backend,
                         {.quantize = setting.quantize,
                          .draft_head = true,
                          .offloaded_layers = setting.offloaded_layers,
                          .maps_experts = setting.maps_experts,
                          .offloads_embedding = setting.cached_experts % 2 == 1,
                          .threads = 1})),
        engine(backend, model, make_plan(backend, setting, options), "the-model") {}

  MemoryPlan make_plan(const Backend& backend, Setting setting, PlanOptions options) const {
    options.context = options.context.value_or(256);
    options.chunk = options.chunk.value_or(64);
    options.drafts = options.drafts.value_or(2);
    MemoryPlan plan = plan_memory(model, backend, options);
    plan.capacity.offloaded_layers = setting.offloaded_layers;
    plan.capacity.maps_experts = setting.maps_experts;
    plan.capacity.cached_experts = setting.cached_experts;
    plan.capacity.shares_scratch = setting.shares_scratch;
    measure_memory(plan, model, backend);
    return plan;
  }

  const ExpertTraffic& traffic() { return *engine.runner().expert_traffic(); }

  Model model;
  Engine engine;
};

/// Returns the bytes that moved into the caches.
size_t expect_resident_replies(Backend& backend, const Checkpoint& checkpoint,
                               const std::vector<Setting>& settings, int max_tokens,
                               const PlanOptions& options = {.slots = 2}) {
  Rig resident(backend, checkpoint, {.quantize = settings.front().quantize}, options);
  const std::vector<Reply> expected = serve(resident.engine, max_tokens);
  size_t moved = 0;
  for (const Setting& setting : settings) {
    SCOPED_TRACE(
        fmt::format("{} layers, {} cached", setting.offloaded_layers, setting.cached_experts));
    Rig rig(backend, checkpoint, setting, options);
    for (size_t i = 0; const Reply& reply : serve(rig.engine, max_tokens)) {
      EXPECT_SAME_REPLY(reply, expected[i++]);
    }
    if (setting.cached_experts > 0) moved += rig.traffic().moved_bytes;
  }
  return moved;
}

TEST(Offload, ACacheOfAnySizeGivesTheResidentModelsReplies) {
  Card card;
  const std::vector<Setting> settings = {{4, 0}, {4, 1}, {4, 5}, {4, 15}, {4, 16}, {2, 3}};
  EXPECT_GT(expect_resident_replies(card, *mixed_checkpoint(), settings, 30), 0);
  EXPECT_EQ(card.device_bytes + card.pinned_bytes, 0);
}

std::vector<Setting> every_cache() {
  std::vector<Setting> settings = {{5, 0, kMapped}, {5, 3, kMapped}};
  for (int cached = 0; cached <= 8; ++cached) settings.push_back({5, cached});
  settings.push_back({.offloaded_layers = 5, .cached_experts = 6, .shares_scratch = true});
  return settings;
}

TEST(Offload, ATrainedModelKeepsItsReplies) {
  const auto trained = trained_model();
  if (!exists(trained)) GTEST_SKIP() << trained << " is absent";
  Card card;
  EXPECT_GT(expect_resident_replies(card, *open_checkpoint(trained), every_cache(), 20), 0);
}

TEST(Offload, MappedExpertsChangeNoReply) {
  Card card;
  const StoredExperts checkpoint;
  const std::vector<Setting> settings = {{4, 0, kMapped}, {4, 5, kMapped}, {4, 16, kMapped}};
  EXPECT_GT(expect_resident_replies(card, checkpoint, settings, 30), 0);
  // They are quantised on their way, and there for the step that fits a cache's codec.
  expect_resident_replies(card, checkpoint, {{4, 2, kMapped, WeightType::kQ4_0}}, 4,
                          {.slots = 2, .kv = {.type = KvType::kK4V4}});
  EXPECT_ERROR(Rig(card, *mixed_checkpoint(), settings.front()), "no file to stay in");
}

TEST(Offload, MappedExpertsAreCheckedWhenTheyAreRead) {
  Card card;
  StoredExperts checkpoint;
  checkpoint.is_damaged = true;
  EXPECT_ERROR(Rig(card, checkpoint, {4, 5, kMapped}), "NaN");
}

/// To two prompts, each of which begins with a chunk that is long enough to stream.
std::vector<Reply> long_replies(Rig& rig) {
  RandomTokens deck(500);
  Batcher batcher(rig.engine, {});
  const auto next = [&] {
    return reply_to(
        batcher, {.prompt = deck.take(400), .sampler = kSampler, .max_tokens = 6, .logprobs = 2});
  };
  return {next(), next()};
}

constexpr PlanOptions kLongChunks{.context = 448, .chunk = 384};

void expect_resident_long_replies(Backend& backend, const std::vector<Setting>& settings) {
  const auto checkpoint = mixed_checkpoint();
  Rig resident(backend, *checkpoint, {}, kLongChunks);
  const std::vector<Reply> expected = long_replies(resident);
  for (const Setting& setting : settings) {
    SCOPED_TRACE(setting.cached_experts);
    Rig rig(backend, *checkpoint, setting, kLongChunks);
    for (size_t i = 0; const Reply& reply : long_replies(rig))
      EXPECT_SAME_REPLY(reply, expected[i++]);
  }
}

TEST(Offload, ALongChunkStreamsIfTwoLayersFit) {
  Card card;
  for (const int cached : {5, 11, 15}) {
    Rig rig(card, *mixed_checkpoint(), {4, cached}, kLongChunks);
    card.traffic = {};
    prefill(rig.engine, {0, RandomTokens(512).take(384)});
    EXPECT_EQ(card.traffic.copies_aside > 0, cached > 5) << cached;
  }
  expect_resident_long_replies(card, {{4, 5}, {4, 11}, {4, 15}});
}

TEST(Offload, ExpertsInScratchMakeWayForPrefill) {
  Card card;
  EXPECT_GT(expect_resident_replies(card, *mixed_checkpoint(), {sharing(1), sharing(9)}, 30), 0);
  expect_resident_long_replies(card, {sharing(3), sharing(15)});
}

TEST(Offload, ExpertsInScratchComeBackForDecoding) {
  Card card;
  Rig rig(card, *mixed_checkpoint(), sharing(16), kLongChunks);
  const MemoryPlan plan = rig.make_plan(card, sharing(16), kLongChunks);
  ASSERT_LT(plan.expert_cache, 12 * rig.model.bytes_per_expert(4));
  // Steps that run in parts borrow as whole ones do.
  const Tokens prompt = RandomTokens(512).take(384);
  const Feed feed{.tokens = prompt};
  Rig resident(card, *mixed_checkpoint(), {}, kLongChunks);
  EXPECT_EQ(rig.engine.trace_experts(Phase::kPrefill, {&feed, 1}),
            resident.engine.trace_experts(Phase::kPrefill, {&feed, 1}));
  EXPECT_GT(card.traffic.far, 0);

  card.traffic = {};
  for (const int32_t token : RandomTokens(512).take(20)) {
    EXPECT_EQ(decode(rig.engine, 0, token), decode(resident.engine, 0, token));
  }
  EXPECT_EQ(card.traffic.far, 0);
}

TEST(Offload, AFailedStreamSpoilsNoLaterReply) {
  Card card;
  const auto checkpoint = mixed_checkpoint();
  Rig resident(card, *checkpoint, {}, kLongChunks);
  Rig rig(card, *checkpoint, {4, 11}, kLongChunks);
  card.copies_before_failure = 1;
  EXPECT_ERROR(prefill(rig.engine, {0, RandomTokens(512).take(384)}), "the copy failed");
  EXPECT_GT(card.traffic.copies_aside, 0);
  rig.engine.rewind(0, 0);
  const std::vector<Reply> expected = long_replies(resident);
  for (size_t i = 0; const Reply& reply : long_replies(rig))
    EXPECT_SAME_REPLY(reply, expected[i++]);
}

TEST(Offload, ItsMemoryComesInPiecesToo) {
  ModelConfig config = offload_config();
  config.moe->experts = 64;
  Card card;
  card.allocation_cap = 2 << 20;
  EXPECT_GT(expect_resident_replies(card, *make_random_checkpoint(config, "q8_0"), {{4, 30}}, 20),
            0);
}

TEST(Offload, AFailedCopySpoilsNoLaterReply) {
  Card card;
  const auto checkpoint = mixed_checkpoint();
  Rig resident(card, *checkpoint, {}, {.slots = 2});
  const std::vector<Reply> expected = serve(resident.engine, 4);
  // Copies vacate slots, stage three layers, end the step, refill the slots, and then make moves.
  for (const int good_copies : {0, 2, 4, 5, 6, 7}) {
    SCOPED_TRACE(good_copies);
    Rig rig(card, *checkpoint, {3, 8}, {.slots = 2});
    const auto read_and_decode = [&] {
      prefill(rig.engine, {0, RandomTokens(512).take(64)});
      for (const int32_t token : RandomTokens(512).take(150)) decode(rig.engine, 0, token % 4);
    };
    card.copies_before_failure = good_copies;
    EXPECT_ERROR(read_and_decode(), "the copy failed");
    rig.engine.rewind(0, 0);
    for (size_t i = 0; const Reply& reply : serve(rig.engine, 4)) {
      EXPECT_SAME_REPLY(reply, expected[i++]);
    }
  }
}

class OffloadOnDevice : public EngineFixture {};

INSTANTIATE_TEST_SUITE_P(On, OffloadOnDevice,
                         testing::Values(DeviceKind::kCuda, DeviceKind::kVulkan),
                         [](const auto& run) { return run.index == 0 ? "cuda" : "vulkan"; });

TEST_P(OffloadOnDevice, GivesTheResidentModelsReplies) {
  const auto checkpoint = make_random_checkpoint(offload_config(), "q8_0");
  EXPECT_GT(expect_resident_replies(*backend_, *checkpoint, {{4, 0}, {4, 5}, sharing(6)}, 12), 0);
}

TEST_P(OffloadOnDevice, MappedExpertsChangeNoReply) {
  expect_resident_replies(*backend_, StoredExperts(), {{4, 5, kMapped}}, 6);
}

TEST_P(OffloadOnDevice, AStreamedChunkChangesNoReply) {
  if (GetParam() == DeviceKind::kVulkan) GTEST_SKIP() << "its copies aside are plain ones";
  expect_resident_long_replies(*backend_, {{4, 11}, {4, 15}, sharing(15)});
}

TEST_P(OffloadOnDevice, ATrainedModelKeepsItsReplies) {
  if (test::names_emulated_gpu(backend_->name())) GTEST_SKIP() << "too slow where it is emulated";
  const auto trained = trained_model();
  if (!exists(trained)) GTEST_SKIP() << trained << " is absent";
  EXPECT_GT(expect_resident_replies(*backend_, *open_checkpoint(trained), every_cache(), 20), 0);
}

TEST(Offload, CountsWhatKernelsFindAndLearnsASkew) {
  Card card;
  Rig rig(card, *mixed_checkpoint(), {3, 5}, {.drafts = 0});
  rig.engine.runner().impose_skew();
  card.traffic = {};
  RandomTokens deck(512);
  for (const int32_t token : deck.take(200)) decode(rig.engine, 0, token);
  EXPECT_EQ(rig.traffic().hits, card.traffic.near);
  EXPECT_EQ(rig.traffic().misses, card.traffic.far);
  EXPECT_GT(rig.traffic().hit_rate(), 0.75);
}

TEST(Offload, MovesRunBesideDecodingAndGiveWayToPrefill) {
  Card card;
  const auto checkpoint = mixed_checkpoint();
  Rig resident(card, *checkpoint, {}, {.drafts = 0});
  Rig rig(card, *checkpoint, {.offloaded_layers = 3, .cached_experts = 4, .shares_scratch = true},
          {.drafts = 0});
  RandomTokens deck(512);
  int interrupted = 0;
  // A prompt comes as soon as a move is chosen, or when its copy has begun.
  for (int step = 0; step < 200; ++step) {
    const size_t moved = rig.traffic().moved_bytes;
    const int32_t token = step / 25;
    ASSERT_EQ(decode(rig.engine, 0, token), decode(resident.engine, 0, token));
    if (rig.traffic().moved_bytes == moved || ++interrupted % 3 == 0) continue;
    const Tokens prompt = deck.take(64);
    for (Engine* engine : {&rig.engine, &resident.engine}) {
      engine->rewind(0, 0);
      if (interrupted % 3 == 1) prefill(*engine, {0, std::span(prompt).first(1)});
      prefill(*engine, {0, prompt});
    }
  }
  EXPECT_GE(interrupted, 3);
  EXPECT_GT(card.traffic.copies_aside, 0);
}

TEST(Offload, TheDraftHeadsExpertsAreCachedToo) {
  Card card;
  Rig rig(card, *mixed_checkpoint(), {4, 5}, {.slots = 2});
  const Tokens tokens = {1, 2};
  const std::array feeds = {Feed{0, {&tokens[0], 1}, true}, Feed{1, {&tokens[1], 1}, true}};
  const Lead lead{0, rig.engine.step(Phase::kDecode, feeds).front()};
  rig.engine.draft({&lead, 1}, 2);
  EXPECT_EQ(rig.traffic().hits, card.traffic.near);
  EXPECT_EQ(rig.traffic().misses, card.traffic.far);
}

TEST(Offload, APrefillBringsEachExpertAcrossOnceAndLeavesTheCacheAsItWas) {
  Card card;
  const auto checkpoint = mixed_checkpoint();
  const auto hits_after = [&](int prompt_tokens) {
    Rig rig(card, *checkpoint, {3, 8}, {.drafts = 0});
    for (const int32_t token : RandomTokens(512).take(40)) decode(rig.engine, 0, token % 4);
    EXPECT_GT(rig.traffic().moved_bytes, 0);
    rig.engine.rewind(0, 0);
    card.traffic = {};
    prefill(rig.engine, {0, RandomTokens(512).take(prompt_tokens)});
    EXPECT_EQ(card.traffic.far, 0);
    const auto crossed_again = [&] {
      return std::ranges::count_if(card.traffic.crossings, [](auto one) { return one.second > 1; });
    };
    EXPECT_LE(crossed_again(), 1);  // the tables
    // Those that lent their slots, which hold one layer of the largest, cross again to return.
    rig.engine.runner().refill_experts();
    const size_t lent = ceil_div(16 * rig.model.experts[2].bytes(), rig.model.experts[0].bytes());
    EXPECT_LE(crossed_again(), LayerExperts::kStacks * lent + 1);

    rig.engine.rewind(0, 0);
    card.traffic = {};
    for (const int32_t token : {0, 1, 2, 3}) decode(rig.engine, 0, token);
    return card.traffic.near;
  };
  EXPECT_EQ(hits_after(64), hits_after(0));
}

TEST(Offload, TheBenchmarkAndItsCheckRun) {
  Card card;
  Rig rig(card, *make_random_checkpoint(offload_config(), "q8_0"), {3, 4}, {.drafts = 0});
  const BenchmarkOptions options{.prefill_tokens = 64, .decode_tokens = 32, .skew = true};
  int reports = 0;
  run_benchmark(rig.engine, options, [&](const Rates& rates) {
    ++reports;
    EXPECT_GT(rates.expert_hit_rate, 0.75);
    EXPECT_EQ(rig.traffic().hits + rig.traffic().misses, 32 * 3 * 3);
    EXPECT_EQ(rates.expert_hit_rate, rig.traffic().hit_rate());
    EXPECT_EQ(rates.link_bytes_per_token, rig.traffic().link_bytes() / 32.0);
  });
  EXPECT_EQ(reports, 1);
  ThreadPool pool(1);
  require_accurate(
      check_layers(card, rig.model, plan_memory(rig.model, card, {.context = 16}), pool));
}

}  // namespace
}  // namespace godwit
