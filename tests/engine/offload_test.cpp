#include <numeric>

#include "engine/benchmark.h"
#include "engine/card.h"
#include "engine/layer_check.h"
#include "engine/serving.h"

namespace godwit {
namespace {

constexpr size_t kAmpleHost = size_t{1} << 40;

/// Three layers and a draft head, whose experts have three sizes in the mix "ud-q4_k_xl".
ModelConfig offload_config() {
  ModelConfig config = with_head(hybrid_config());
  config.layers.push_back(TokenMixer::kGatedDelta);
  config.moe->experts = 16;
  return config;
}

std::unique_ptr<Checkpoint> mixed_checkpoint() {
  return make_random_checkpoint(offload_config(), "ud-q4_k_xl");
}

/// A random checkpoint whose experts have bytes behind them, as a file's do.
class StoredExperts final : public Checkpoint {
 public:
  bool is_damaged = false;

  const ModelConfig& config() const override { return random_->config(); }
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t cols) const override {
    return random_->matrix(name, rows, cols);
  }
  std::vector<StoredMatrix> experts(const std::string& name, int count, int64_t rows,
                                    int64_t cols) const override {
    ThreadPool pool(1);
    std::vector<StoredMatrix> matrices = random_->experts(name, count, rows, cols);
    for (StoredMatrix& matrix : matrices) {
      matrix = random_matrix(matrix, random_->recipe(matrix).value(), pool);
      // All ones is a NaN as a scale and as a weight.
      if (is_damaged)
        std::fill_n(const_cast<std::byte*>(matrix.data), matrix.bytes(), std::byte{0xff});
    }
    return matrices;
  }
  std::vector<float> values(const std::string& name, int64_t count) const override {
    return random_->values(name, count);
  }
  std::vector<StoredMatrix> ngram_table() const override { return random_->ngram_table(); }
  std::optional<RandomWeights> recipe(const StoredMatrix& matrix) const override {
    return matrix.data ? std::nullopt : random_->recipe(matrix);
  }

 private:
  std::unique_ptr<Checkpoint> random_ = mixed_checkpoint();
};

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

/// A batch of long and short prompts, and then one that goes on from the prefix cache.
std::vector<Reply> serve(Engine& engine, int max_tokens) {
  RandomTokens deck(500);
  const Tokens shared = deck.take(70);
  std::vector<Request> requests;
  for (const Tokens& prompt : {shared + deck.take(3), deck.take(4), shared + deck.take(9)}) {
    requests.push_back(
        {.prompt = prompt, .sampler = kSampler, .max_tokens = max_tokens, .logprobs = 2});
  }
  Batcher batcher(engine, {.cache = {.host_bytes = 1 << 26}});
  std::vector<Reply> replies = replies_to(batcher, {requests[0], requests[1]});
  replies.push_back(reply_to(batcher, requests[2]));
  return replies;
}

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

constexpr const char* kTrained = GODWIT_SHARED "/models/tiny-flash-next";

std::vector<Setting> every_cache() {
  std::vector<Setting> settings = {{5, 0, kMapped}, {5, 3, kMapped}};
  for (int cached = 0; cached <= 8; ++cached) settings.push_back({5, cached});
  settings.push_back({.offloaded_layers = 5, .cached_experts = 6, .shares_scratch = true});
  return settings;
}

TEST(Offload, SoDoesItForATrainedModel) {
  if (!std::filesystem::exists(kTrained)) GTEST_SKIP() << kTrained << " is absent";
  Card card;
  EXPECT_GT(expect_resident_replies(card, *open_checkpoint(kTrained), every_cache(), 20), 0);
}

TEST(Offload, SoDoMappedExperts) {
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

TEST_P(OffloadOnDevice, SoDoMappedExperts) {
  expect_resident_replies(*backend_, StoredExperts(), {{4, 5, kMapped}}, 6);
}

TEST_P(OffloadOnDevice, SoDoesALongChunk) {
  if (GetParam() == DeviceKind::kVulkan) GTEST_SKIP() << "its copies aside are plain ones";
  expect_resident_long_replies(*backend_, {{4, 11}, {4, 15}, sharing(15)});
}

TEST_P(OffloadOnDevice, SoDoesATrainedModel) {
  if (GetParam() == DeviceKind::kVulkan) GTEST_SKIP() << "too slow where it is emulated";
  if (!std::filesystem::exists(kTrained)) GTEST_SKIP() << kTrained << " is absent";
  EXPECT_GT(expect_resident_replies(*backend_, *open_checkpoint(kTrained), every_cache(), 20), 0);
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
  run_benchmark(rig.engine, options, [&](const Rates& rates) {
    EXPECT_GT(rates.expert_hit_rate, 0.75);
    EXPECT_EQ(rig.traffic().hits + rig.traffic().misses, 32 * 3 * 3);
    EXPECT_EQ(rates.expert_hit_rate, rig.traffic().hit_rate());
    EXPECT_EQ(rates.link_bytes_per_token, rig.traffic().link_bytes() / 32.0);
  });
  ThreadPool pool(1);
  require_accurate(
      check_layers(card, rig.model, plan_memory(rig.model, card, {.context = 16}), pool));
}

class OffloadPlan : public testing::Test {
 protected:
  static ModelConfig many_experts() {
    ModelConfig config = offload_config();
    config.moe->experts = 64;
    return config;
  }

  /// With that many bytes fewer than the resident model needs.
  MemoryPlan short_by(size_t bytes, size_t free_host_bytes = kAmpleHost) const {
    PlanOptions options{.context = 128, .chunk = 64, .drafts = 2};
    options.memory_limit = plan_memory(outline_, card_, options).total() - bytes;
    options.free_host_bytes = free_host_bytes;
    return plan_memory(outline_, card_, options);
  }

  Card card_;
  std::unique_ptr<Checkpoint> checkpoint_ = make_random_checkpoint(many_experts(), "q8_0");
  Model outline_ = outline_model(*checkpoint_, card_, {.draft_head = true});
  size_t layer_bytes_ = 64 * outline_.experts.front().bytes();
};

TEST_F(OffloadPlan, GivesTheCacheWhatRemainsAndKeepsToTheLimit) {
  EXPECT_EQ(short_by(0).offloaded, 0);
  EXPECT_EQ(short_by(1).capacity.cached_experts, 63);
  const MemoryPlan least = short_by(4 * layer_bytes_ - 16384);
  EXPECT_EQ(least.capacity.cached_experts, 10);
  EXPECT_GT(least.shared_scratch + least.shared_workspace, 9 * outline_.bytes_per_expert(4));
  EXPECT_ERROR(short_by(5 * layer_bytes_), "raise --gpu-memory");

  const MemoryPlan plan = short_by(3 * layer_bytes_);
  EXPECT_EQ(plan.capacity.offloaded_layers, 4);
  EXPECT_EQ(plan.capacity.cached_experts, 10 + 16);  // one in place of the embedding
  const Model model = load_model(
      *checkpoint_, card_,
      {.draft_head = true, .offloaded_layers = 4, .offloads_embedding = true, .threads = 1});
  EXPECT_EQ(card_.device_bytes, plan.weights);
  EXPECT_EQ(card_.pinned_bytes, plan.offloaded + plan.offloaded_embedding);
  // Loading passes experts through memory that the reserve covers.
  EXPECT_LE(card_.peak_device_bytes, plan.available);
  card_.peak_device_bytes = 0;
  Engine engine(card_, model, plan, "the-model");
  EXPECT_EQ(serve(engine, 4).back().error, "");
  EXPECT_EQ(card_.peak_device_bytes, plan.total() - plan.reserve);
  EXPECT_LE(plan.total(), plan.available);
}

TEST_F(OffloadPlan, GivesTheEmbeddingsRoomToExpertsUnlessItIsTheHead) {
  ModelConfig config = many_experts();
  config.vocab_size = 8192;
  outline_ = outline_model(*make_random_checkpoint(config, "q8_0"), card_, {.draft_head = true});
  const MemoryPlan plan = short_by(3 * layer_bytes_);
  EXPECT_EQ(plan.offloaded_embedding, card_.packed_bytes(outline_.embedding));
  EXPECT_EQ(plan.capacity.cached_experts, 29 + 11);
  EXPECT_EQ(short_by(layer_bytes_ / 4).capacity.cached_experts, 63);

  outline_.config.tied_embeddings = true;
  EXPECT_EQ(short_by(3 * layer_bytes_).capacity.cached_experts, 29);
}

TEST_F(OffloadPlan, KeepsLayersOnTheDeviceWhenTheHostIsShortAndThenRefuses) {
  const size_t shortfall = 3 * layer_bytes_ / 2;
  const size_t needed = ceil_div(2 * layer_bytes_, 7) * 8;
  const MemoryPlan plan = short_by(shortfall, needed);
  EXPECT_EQ(plan.capacity.offloaded_layers, 2);
  EXPECT_EQ(plan.capacity.cached_experts, 2 * 10 + 15);
  EXPECT_FALSE(plan.pin_ngram_table);
  EXPECT_EQ(plan.offloaded_embedding, 0);
  EXPECT_ERROR(short_by(shortfall, needed - 8), "given " + format_bytes(needed) + " of free host");
}

TEST_F(OffloadPlan, LeavesExpertsInTheirFilesWhenNothingElseFits) {
  const StoredExperts checkpoint;
  const Model outline = outline_model(checkpoint, card_, {.draft_head = true});
  const size_t all_experts = 16 * outline.bytes_per_expert(4);
  PlanOptions options{.context = 128, .chunk = 64, .drafts = 2, .has_files = true};
  options.memory_limit = plan_memory(outline, card_, options).total() - all_experts / 2;
  options.free_host_bytes = all_experts / 8;
  EXPECT_ERROR(plan_memory(outline, card_, options), "of free host memory");
  options.free_host_bytes = 2 * all_experts;
  EXPECT_FALSE(plan_memory(outline, card_, options).capacity.maps_experts);

  options.free_host_bytes = all_experts / 3;
  const MemoryPlan plan = plan_memory(outline, card_, options);
  ASSERT_TRUE(plan.capacity.maps_experts);
  EXPECT_GT(plan.capacity.cached_experts, 0);
  EXPECT_FALSE(plan.pin_ngram_table);
  const Model model =
      load_model(checkpoint, card_,
                 {.draft_head = true, .offloaded_layers = 4, .maps_experts = true, .threads = 1});
  EXPECT_EQ(card_.pinned_bytes, 0);
  Engine engine(card_, model, plan, "the-model");
  EXPECT_EQ(serve(engine, 4).back().error, "");
  EXPECT_EQ(card_.peak_device_bytes, plan.total() - plan.reserve);
  EXPECT_LE(plan.total(), plan.available);

  MemoryPlan unmapped = plan;
  unmapped.capacity.maps_experts = false;
  unmapped.capacity.cached_experts = 0;
  EXPECT_ERROR(Engine(card_, model, unmapped, "the-model"), "left in their files");
}

TEST_F(OffloadPlan, OffloadsNothingIfTheCacheWouldHoldItAll) {
  const Model model = outline_model(*mixed_checkpoint(), card_, {});
  PlanOptions options{.context = 4096, .chunk = 256, .drafts = 0, .free_host_bytes = kAmpleHost};
  options.memory_limit = plan_memory(model, card_, options).total() + (1 << 16);
  options.chunk.reset();
  const MemoryPlan plan = plan_memory(model, card_, options);
  EXPECT_EQ(plan.offloaded, 0);
  EXPECT_EQ(plan.capacity.chunk, 256);
}

TEST_F(OffloadPlan, PrefersOffloadingToAShortContextButNeverOnTheHost) {
  outline_.config.trained_context = 1 << 20;
  PlanOptions options{.chunk = 64, .drafts = 0, .useful_context = 30000};
  options.memory_limit = plan_memory(outline_, card_, options).total() - layer_bytes_;
  EXPECT_LT(plan_memory(outline_, card_, options).capacity.context, 30000);
  options.free_host_bytes = kAmpleHost;
  EXPECT_EQ(plan_memory(outline_, card_, options).capacity.context, 30000);

  card_.posing_as_gpu_with.reset();
  options.memory_limit = outline_.sizes.device_bytes / 2;
  EXPECT_ERROR(plan_memory(outline_, card_, options), "--gpu-memory allows");
}

TEST_F(OffloadPlan, GivesUpDefaultDraftsBeforeItOffloads) {
  outline_.config.trained_context = 1 << 20;
  PlanOptions options{
      .chunk = 64, .drafts = 3, .useful_context = 30000, .free_host_bytes = kAmpleHost};
  options.memory_limit = plan_memory(outline_, card_, options).total() - layer_bytes_ / 2;
  EXPECT_GT(plan_memory(outline_, card_, options).offloaded, 0);

  options.drafts.reset();
  const MemoryPlan plan = plan_memory(outline_, card_, options);
  EXPECT_EQ(plan.offloaded, 0);
  EXPECT_EQ(plan.capacity.drafts, 0);
  EXPECT_EQ(plan.capacity.context, 30000);
}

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
